"""Lookups by the resolvers that people use. Each run has its own network namespace, /etc and stub name server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.host import cannot_run

PROGRAMS = Path(__file__).with_name("programs")
ONE, TWO, SIX = "198.41.200.1", "198.41.200.2", "2a00:1:2::1"
ZONE = {
    "api.test": [ONE, SIX],
    "other.test": [TWO],
    "moved.test@127.0.0.54": [TWO],
    "many.test": [f"198.41.200.{number}" for number in range(1, 101)],
}
API = "net=ALLOW|tcp|api.test|7000|OUT"
# With any rule for UDP the program has real datagram sockets. Without one it has stand-ins.
SOCKETS = {"stand-ins": API, "real": f"{API}\nnet=ALLOW|udp|@loopback|*|OUT"}
QUERIES = """
    import select
    SERVER = ("127.0.0.53", 53)
    def query(name, identity=7, kind=1):
        labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        return struct.pack("!6H", identity, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)
    def ask(name, server=SERVER, **how):
        client = udp(server[0])
        client.sendto(query(name, **how), server)
        reply, sender = client.recvfrom(512)
        assert sender[:2] == server
        return reply
    def resolve(name, **how):
        any(ask(name, **how)[6:8]) or fail(errno.ENOENT)
"""


class Network:
    def __init__(self, box, loopback_only):
        self.etc, self._log = box.root / "etc", box.root / "network.log"
        self.etc.mkdir()
        for name in ("ld.so.cache", "passwd", "group"):
            shutil.copy(f"/etc/{name}", self.etc)
        self.replace("resolv.conf", "nameserver 127.0.0.53\n")
        self.replace("hosts", "127.0.0.1 localhost\n")
        self.replace("nsswitch.conf", "hosts: files dns\n")
        stub = [sys.executable, "-I", PROGRAMS / "stub_network.py", self._log, json.dumps(ZONE)]
        box.wrap = lambda command: loopback_only([*stub, *command], addresses=[ONE, SIX], files={"/etc": self.etc})

    def replace(self, name, text):
        (self.etc / "new").write_text(text)
        os.replace(self.etc / "new", self.etc / name)

    def seen(self):
        """The names that the name server was asked for, and the addresses that were reached."""
        return set(self._log.read_text().split())


@pytest.fixture
def network(box, loopback_only):
    return Network(box, loopback_only)


@pytest.fixture
def one_network(one_box, loopback_only):
    return Network(one_box, loopback_only)


def only(*hosts):
    return pytest.mark.parametrize("box", hosts, indirect=True)


def denials(log):
    events = map(json.loads, log.read_text().splitlines())
    return [(event["action"], event["target"]) for event in events if event["action"] in ("lookup", "connect")]


@only("abi1_unshare", "docker")
@pytest.mark.parametrize("sockets", SOCKETS)
def test_queries_over_udp_end_at_the_supervisor(box, network, sockets):
    def nothing_else_was_asked():
        assert network.seen() == {"api.test", "many.test"}

    box.check(
        f"{SOCKETS[sockets]}\nnet=ALLOW|tcp|many.test|7000|OUT\nnet=DENY|udp|127.0.0.54|*|OUT",
        setup=QUERIES,
        refused=[
            "resolve('other.test')",
            "resolve('api.test', server=('127.0.0.54', 53))",
            "udp().sendmsg([query('other.test')], [], 0, ('127.0.0.54', 53))",
            "udp().connect(('127.0.0.54', 53))",
            "udp().bind(('127.0.0.1', 5300))",
            "c = udp(); c.connect(SERVER); os.write(c.fileno(), query('other.test')); c.recv(512)[7] or fail(2)",
            # Under another descriptor number the filter does not see a stand-in's sends.
            "c = udp().dup(); c.settimeout(0.2); c.sendto(query('other.test'), ('127.0.0.54', 53))\n"
            "select.select([c], [], [], 0.1)[0] or fail(errno.ETIMEDOUT)",
        ],
        allowed=[
            f"assert ask('api.test').endswith(socket.inet_aton('{ONE}'))",
            "resolve('api.test', server=('::ffff:127.0.0.53', 53), kind=28)",
            "assert ask('api.test', kind=16)[3] & 15 == 4",  # TXT is not implemented, which is not "there is none".
            "assert ask('not a name')[3] & 15 == 1",
            "reply = ask('many.test'); assert reply[2] & 2 and reply[7] == 30",  # Truncated.
            "c = udp(); c.connect(SERVER); assert len(c.getsockname()) == 2\n"
            "c.send(query('api.test')); data, _, flags, sender = c.recvmsg(12)\n"
            "assert (len(data), flags, sender) == (12, socket.MSG_TRUNC, SERVER)",
            "c = udp(); poller = select.epoll(); poller.register(c, select.EPOLLIN)\n"
            "c.sendto(query('api.test'), SERVER); assert poller.poll(30)",
            "c = udp(); [c.sendto(query('api.test', n), SERVER) for n in range(20)]\n"
            "assert {c.recvfrom(512)[0][1] for n in range(20)} == set(range(20))",
            "[resolve('api.test') for _ in range(100)]",
        ],
        then=nothing_else_was_asked,
    )


def test_pipelined_queries_are_all_answered(one_box, one_network):
    one_box.check(
        API,
        setup=QUERIES,
        allowed=[
            "c = connect(*SERVER); queries = [query('api.test', n) for n in range(200)]\n"
            "c.sendall(b''.join(len(each).to_bytes(2) + each for each in queries)); c.shutdown(socket.SHUT_WR)\n"
            "replies = c.makefile('rb'); read_one = lambda: replies.read(int.from_bytes(replies.read(2)))\n"
            "assert {(reply[1], reply[7]) for reply in iter(read_one, b'')} == {(n, 1) for n in range(200)}"
        ],
    )


def test_only_a_rule_for_its_port_opens_the_name_server(one_box, one_network):
    one_box.check("net=ALLOW|udp|127.0.0.53|53|OUT", setup=QUERIES, allowed=["resolve('other.test')"])
    assert one_network.seen() == {"other.test"}


@only("landlock", "unshare", "bwrap")
@pytest.mark.parametrize("rules", ["names", "addresses"])
def test_lookups_go_on_when_the_host_replaces_its_files(box, network, rules):
    names = "net=ALLOW|tcp|*.test|7000|OUT" if rules == "names" else "net=ALLOW|tcp|127.0.0.1|7000|OUT"
    program = box.launch(
        """
        import socket, sys
        for line in sys.stdin:
            try:
                print(open(line.strip()).read().split()[-1] if "/" in line else socket.gethostbyname(line.strip()))
            except OSError as error:
                print(error)
            sys.stdout.flush()
        """,
        names,
    )

    def ask(text):
        print(text, file=program.stdin, flush=True)
        return program.stdout.readline().strip()

    assert ask("localhost") == "127.0.0.1"
    for address in (ONE, TWO):
        network.replace("hosts", f"127.0.0.1 localhost\n{address} listed.test\n")
        network.replace("resolv.conf", "nameserver 127.0.0.54\n")
        assert ask("localhost") == "127.0.0.1"
        assert ask("listed.test") == address
        if rules == "names":
            assert ask("moved.test") == TWO
            assert (ask("/etc/resolv.conf"), ask("/etc/hosts")) == ("127.0.0.54", "listed.test")
    assert box.finish(program).returncode == 0
    assert network.seen() == ({"moved.test"} if rules == "names" else set())


def test_an_address_stays_valid_while_a_client_caches_it(one_box, one_network):
    """libcurl keeps its first answer for a minute, though the name has moved and others have looked it up."""
    code = """
        import pycurl, socket, time
        curl = pycurl.Curl()
        curl.setopt(curl.URL, "http://api.test:7000")
        curl.setopt(curl.CONNECT_ONLY, True)
        curl.setopt(curl.IPRESOLVE, curl.IPRESOLVE_V4)
        curl.perform()
        with socket.create_connection((curl.getinfo(curl.PRIMARY_IP), 7000)) as client:
            client.sendall(b"api.test 198.41.200.2")
            client.recv(99)
        print(socket.gethostbyname("api.test"))
        time.sleep(1.2)
        curl.perform()
        print(curl.getinfo(curl.PRIMARY_IP))
    """
    assert one_box.run(code, API).output.split() == [TWO, ONE]


@pytest.mark.slow
@only("unshare", "docker")
@pytest.mark.parametrize("sockets", SOCKETS)
def test_python_resolvers(box, network, sockets):
    shutil.copy(PROGRAMS / "resolvers/lookup.py", box.folder)
    result = box.execute(box.confined("lookup.py", SOCKETS[sockets], "api.test", "other.test"))
    assert result.output.split() == [ONE, "-"] * 5
    assert network.seen() == {"api.test"}


def test_a_learned_policy_opens_only_the_names_that_were_used(one_box, one_network):
    box = one_box
    shutil.copy(PROGRAMS / "resolvers/lookup.py", box.folder)
    assert box.execute(box.wrap([*box.command, "learn", "lookup.py", "api.test"])).output.split() == [ONE] * 5
    learned = (box / ".py-sandboxes").read_text()
    assert [line.split()[0] for line in learned.splitlines() if line.startswith("net=")] == [
        "net=ALLOW|tcp|api.test|0|OUT"
    ]
    log = box.root / "audit.log"
    replay = box.execute(box.wrap([*box.command, "run", "--audit-log", log, "lookup.py", "api.test", "other.test"]))
    assert replay.output.split() == [ONE, "-"] * 5
    assert one_network.seen() == {"api.test"}
    assert set(denials(log)) == {("lookup", "other.test")}


def tool(name):
    return shutil.which(name) or cannot_run(f"{name} is not installed")


@pytest.fixture(scope="module", params=["glibc", "musl", "go", "node"])
def lookup(request, tmp_path_factory):
    """The command of a program that looks up its arguments."""
    folder, sources = tmp_path_factory.mktemp("lookup"), PROGRAMS / "resolvers"
    if request.param == "node":
        return [os.path.realpath(tool("node")), shutil.copy(sources / "lookup.js", folder)]
    build = {
        "glibc": ["gcc", "-o", "lookup", sources / "lookup.c"],
        "musl": ["musl-gcc", "-static", "-o", "lookup", sources / "lookup.c"],
        "go": ["go", "build", "-o", "lookup", sources / "lookup.go"],
    }[request.param]
    variables = {**os.environ, "CGO_ENABLED": "0", "GOCACHE": str(folder / "cache")}
    subprocess.run([tool(build[0]), *build[1:]], cwd=folder, env=variables, check=True, timeout=300)
    return [str(folder / "lookup")]


@pytest.mark.slow
@only("unshare", "abi1", "docker")
@pytest.mark.parametrize("sockets", SOCKETS)
def test_native_resolvers(box, network, lookup, sockets):
    network.replace("resolv.conf", "nameserver 127.0.0.53\nnameserver 127.0.0.54\nsearch cluster.test\n")
    command = [*lookup, "api.test", "other.test"]
    assert box.execute(box.wrap(command)).output.split() == [ONE, TWO]
    network.replace("resolv.conf", "nameserver 127.0.0.53\nsearch cluster.test\noptions ndots:5\n")
    script = box.write("../main.py", "import os, sys; os.execve(sys.argv[1], sys.argv[1:], {})")
    policy = f"{SOCKETS[sockets]}\nexec={lookup[0]}\nexpose-ro={os.path.dirname(lookup[-1])}"
    confined = box.confined(script, policy, *command)
    confined.insert(confined.index("--policy"), f"--audit-log={box.root / 'audit.log'}")
    assert box.execute(confined).output.split() == [ONE, "-"]
    assert network.seen() <= {"api.test", "api.test.cluster.test"}  # The second is the host's own search.
    assert {target.removesuffix(".cluster.test") for _, target in denials(box.root / "audit.log")} == {"other.test"}
