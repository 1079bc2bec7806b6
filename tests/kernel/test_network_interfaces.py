"""The list of interfaces is open, and the rest of netlink is not. Each run has its own network namespace."""

import json
import socket
import struct

import pytest

from pinfold._os.supervisor.network import interfaces
from support.manual import blocks

ADDRESS = "198.41.200.1"
SETUP = """
    GET_LINK, NEW_ADDRESS, GET_ADDRESS, GET_ROUTE, GET_NEIGHBOUR, DUMP, LINK_EVENTS = 18, 20, 22, 26, 30, 0x300, 1
    def route_socket():
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    def ask(kind, flags=DUMP, body=bytes(16), sock=None):
        sock = sock or route_socket()
        sock.send(struct.pack("IHHII", 16 + len(body), kind, flags | 1, 1, 0) + body)
        reply = sock.recv(65536)
        if reply[4] == 2:
            fail(-struct.unpack_from("i", reply, 16)[0])
        return reply
"""


@pytest.mark.parametrize(("box", "protocol"), [("bwrap", "tcp"), ("abi1", "udp"), ("docker", "udp")], indirect=["box"])
def test_interfaces_can_be_listed_and_nothing_else_of_netlink_works(box, loopback_only, protocol):
    box.wrap = lambda command: loopback_only(command, addresses=[ADDRESS])
    box.check(
        f"net=ALLOW|{protocol}|127.0.0.1|0|IN",
        setup=SETUP,
        refused=[
            "ask(GET_ROUTE)",
            "ask(GET_ROUTE, sock=route_socket().dup())",
            "ask(GET_NEIGHBOUR)",
            "ask(GET_LINK, 0, struct.pack('4xi8x', 1))",
            "len(ask(GET_LINK)) > 400 or fail(errno.EPERM)",  # Counters and settings.
            "route_socket().bind((0, LINK_EVENTS))",
            "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 4)",  # NETLINK_SOCK_DIAG
        ],
        unproven=["ask(NEW_ADDRESS, 0x404, struct.pack('4BiHH4B', 2, 32, 0, 0, 1, 8, 2, 10, 9, 9, 9))"],
        allowed=[
            f"assert socket.inet_aton('{ADDRESS}') in ask(GET_ADDRESS)",
            "assert (1, 'lo') in socket.if_nameindex()",
        ],
    )


def test_psutil_and_zeromq(project, loopback_only):
    code = """
        import psutil, zmq
        print(sorted(psutil.net_if_addrs().items()))
        server, client = zmq.Context().socket(zmq.PAIR), zmq.Context().socket(zmq.PAIR)
        server.bind("tcp://127.0.0.1:*")
        client.connect(server.last_endpoint.decode())
        client.send(b"hello")
        print(server.recv())
    """
    project.prepare(code, None)

    def output(*command):
        return project.execute(loopback_only(command, addresses=[ADDRESS])).output

    plain = output("python", "main.py")
    assert ADDRESS in plain
    assert output(*project.command, "learn", "main.py") == plain
    assert output(*project.command, "run", "main.py") == plain


def test_a_provider_that_hides_shows_only_loopback_without_a_net_rule():
    """On the answer itself, since a test's namespace has no other interface to hide."""

    def names(only_loopback):
        request = struct.pack("IHHII4x", 20, 18, 0x301, 1, 0)
        answer = b"".join(interfaces.answer(request, 1, only_loopback=only_loopback))
        return {name for _, name in socket.if_nameindex() if f"\3\0{name}\0".encode() in answer}

    assert names(only_loopback=True) == {"lo"}
    assert names(only_loopback=False) == {name for _, name in socket.if_nameindex()}


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["landlock", "unshare"], indirect=True)
def test_a_jupyter_kernel_runs_a_notebook(project, loopback_only, provider):
    """The client is outside, as a notebook server is. The kernel's command is all that changes."""
    client = """
        import pathlib, sys, nbclient, nbformat
        spec = pathlib.Path("../jupyter/kernels/confined/kernel.json")
        spec.parent.mkdir(parents=True, exist_ok=True)
        spec.write_text(sys.argv[2])
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sys.argv[1].split(";"))])
        nbclient.execute(notebook, kernel_name="confined", allow_errors=True, timeout=50)
        for cell in notebook.cells:
            for out in cell.outputs:
                print(out.get("text", "").strip() or out.get("ename") or out.data["text/plain"])
    """
    project.write("../client.py", client)
    project.write("../secret.txt", "secret")
    [rules] = blocks("docs/network.md", "ini", "preset=agent")
    policy = project.write("../kernel.policy", f"os-sandbox={provider}\n{rules}")
    [text] = blocks("docs/network.md", "json")
    kernel = json.loads(text.replace("/etc/pinfold/kernel.policy", str(policy)))
    kernel["argv"][:1] = map(str, project.command)
    cells = "x = 6 * 7;print('hello');x;!echo shell;open('../secret.txt').read()"
    refusal = "RuleFileNotFoundError" if provider == "unshare" else "RulePermissionError"
    line = loopback_only(["python", "../client.py", cells, json.dumps(kernel)])
    output = project.execute(line, env={"JUPYTER_PATH": str(project.root / "jupyter")}).output
    assert output.splitlines()[-4:] == ["hello", "42", "shell", refusal]
