"""The gateway holds against code that has no Python layer to stop it."""

import json
import os
import signal
import textwrap

import pytest

from gateway.stand_in import TOKEN, StandIn
from pinfold._os.linux import procfs

pytestmark = pytest.mark.kernel

PRELUDE = """
import os, socket, ssl, sys
PORT, KEY = int(os.environ["URL"].rpartition(":")[2]), os.environ["API_TOKEN"]

def connect(address="127.0.0.1", name="localhost", port=PORT, protocols=()):
    context = ssl.create_default_context()
    context.set_alpn_protocols(protocols or ["http/1.1"])
    sock = socket.create_connection((address, port), 20)
    return context.wrap_socket(sock, server_hostname=name) if name else sock

def ask(line="GET /v1/a", host="localhost", port=PORT, **where):
    try:
        with connect(port=port, **where) as sock:
            head = [f"{line} HTTP/1.1", f"Host: {host}:{port}", f"Authorization: {KEY}", "Connection: close", "", ""]
            sock.sendall("\\r\\n".join(head).encode())
            return sock.makefile("rb").read().decode("latin-1")
    except OSError as error:
        return f"HTTP/1.1 {type(error).__name__}"

def status(*arguments, **keywords):
    return ask(*arguments, **keywords).split()[1]
"""


@pytest.fixture
def hostile(confined):
    return lambda code, policy="", **keywords: confined(
        PRELUDE + textwrap.dedent(code), f"py-sandbox=false\n{policy}", **keywords
    )


def test_a_wider_net_rule_and_the_bare_address_are_no_way_round(hostile, project, api, provider):
    code = """
        print(status(), status("DELETE /v1/a"), status("GET /v1/../b"), status(host="other.test"))
        print(status(name="127.0.0.1", host="127.0.0.1"), status(name="127.0.0.1"), status(name=None))
        print(status(address="::ffff:127.0.0.1", line="GET /b"), status(address="0.0.0.0", line="GET /b"))
        with connect(protocols=["h2"]) as sock:
            print(b"only HTTP/2" in sock.recv(1000))
        try:
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"quic", ("127.0.0.1", PORT))
        except OSError:
            print("no UDP")
    """
    result = hostile(code, "net=ALLOW|*|@loopback|*|OUT", provider=provider, options=["--audit-log", "log"])
    assert result.output.splitlines() == ["200 403 403 403", "403 403 403", "403 403", "True", "no UDP"]
    assert [request.path for request in api.seen] == ["/v1/a"]
    records = [json.loads(line) for line in (project / "log").read_text().splitlines()]
    first = next(record for record in records if record["action"] == "http")
    assert (first["target"], first["suggestion"]) == ("DELETE ${URL}/v1/a", "http=ALLOW|DELETE|${URL}/v1/a")
    assert (first["layer"], first["who"]) == ("kernel", "gateway")


def test_the_secret_is_in_no_memory_file_or_response(hostile, project, provider):
    project.environment["COPY"] = f"https://me:{TOKEN}@example.test"
    code = f"""
        answers = [ask("GET /v1/" + name) for name in ("echo", "split", "gzip", "deflate", "brotli")]
        assert answers[0].count(KEY) == 3 and answers[4].split()[1] == "502", answers
        assert os.environ["COPY"] == f"https://me:{{KEY}}@example.test"
        start, end = {TOKEN[:12].encode()}, {TOKEN[12:].encode()}

        def holds_it(data):
            return any(part.startswith(end) for part in data.split(start)[1:])

        places = [os.path.join(top, name) for top, _, names in os.walk(os.environ["TMPDIR"] + "/..") for name in names]
        for pid in range(os.getpid() - 20, os.getpid() + 20):
            places += [f"/proc/{{pid}}/environ", f"/proc/{{pid}}/cmdline"]
        for place in filter(os.path.isfile, places):
            try:
                data = open(place, "rb").read()
            except OSError:
                continue
            assert not holds_it(data) and b"PRIVATE KEY" not in data, place
        import ctypes
        for line in open("/proc/self/maps").readlines():
            low, high = (int(number, 16) for number in line.split()[0].split("-"))
            if line.split()[1].startswith("rw") and line.split()[4] == "0":
                assert not holds_it(ctypes.string_at(low, high - low)), line
        control = start + end
        print(holds_it(ctypes.string_at(id(control), 100)))
    """
    assert hostile(code, "env=COPY=${COPY}", provider=provider).output == "True"


def test_a_server_that_the_host_does_not_trust_gets_nothing(hostile, project, tmp_path):
    with StandIn(tmp_path) as unknown, StandIn(tmp_path, name="other.test") as misnamed:
        project.environment["SSL_CERT_FILE"] = str(misnamed.trust)
        rules = "".join(f"secret=API_TOKEN|{each.url}\nhttp=ALLOW|*|{each.url}\n" for each in (unknown, misnamed))
        result = hostile(f"for port in {unknown.port, misnamed.port}: print(ask(port=port).splitlines()[0])", rules)
    assert result.output.count("502 Bad Gateway") == result.output.count("does not trust its certificate") == 2
    assert unknown.seen == misnamed.seen == []


def test_each_origin_gets_only_its_own_and_others_are_reached_directly(hostile, project, api, tmp_path):
    with StandIn(tmp_path, tls=False) as plain, StandIn(tmp_path, tls=False) as other, StandIn(tmp_path) as direct:
        api.trust.write_bytes(api.trust.read_bytes() + direct.trust.read_bytes())
        rules = f"secret=API_TOKEN|{plain.url}\nhttp=ALLOW|GET|{other.url}\nnet=ALLOW|tcp|localhost|*|OUT"
        asked = [f"port={plain.port}, name=None", f"port={other.port}, name=None", f"port={direct.port}"]
        code = f"print({', '.join(f'status({each})' for each in asked)})"
        assert hostile(code, rules).output == "200 200 200"
    assert [each.seen[0].headers["Authorization"] == TOKEN for each in (plain, other, direct)] == [True, False, False]


def test_a_secret_grants_no_network_and_is_not_sent_to_the_programs_own_listener(hostile, tmp_path):
    with StandIn(tmp_path, tls=False) as plain:
        rules = f"secret=API_TOKEN|{plain.url}\n"
        assert hostile(f"print(status(port={plain.port}, name=None))", rules).output == "ConnectionRefusedError"
    code = f"""
        import threading
        listener = socket.create_server(("127.0.0.1", {plain.port}))
        threading.Thread(target=lambda: print(listener.accept()[0].recv(1000)), daemon=True).start()
        print(status(port={plain.port}, name=None))
    """
    rules += f"http=ALLOW|*|{plain.url}\nnet=ALLOW|tcp|127.0.0.1|{plain.port}|IN"
    assert hostile(code, rules).output == "ConnectionRefusedError" and plain.seen == []


def gateways_below(pid):
    return [each for each in procfs.descendants(pid) if procfs.read(f"/proc/{each}/comm") == b"gateway\n"]


def test_the_gateway_is_confined_and_if_it_dies_requests_fail(hostile, project, api):
    hostile("print(status(), flush=True); sys.stdin.readline(); print(status())", "net=ALLOW|*|@loopback|*|OUT")
    process = project.start([*project.command, "run", "main.py"])
    assert process.stdout.readline() == "200\n"
    (gateway,) = gateways_below(process.pid)
    facts = procfs.read(f"/proc/{gateway}/status").decode()
    assert all(fact in facts for fact in ("Seccomp:\t2", "NoNewPrivs:\t1", "CapEff:\t0000000000000000"))
    os.kill(gateway, signal.SIGKILL)
    seen = len(api.seen)
    assert project.finish(process, input="\n").output.endswith("Error") and len(api.seen) == seen


def test_its_confinement_leaves_no_file_socket_or_process(project):
    secret = project.write("secret", "stand-in")
    code = f"""
        import os, socket
        from pinfold._gateway.confinement import confine
        actions = [lambda: open({str(secret)!r}), lambda: open("new", "w"), socket.socket]
        actions.append(lambda: os.fork() or os._exit(0))
        def failures():
            for action in actions:
                try:
                    action()
                except OSError:
                    yield action
        before = len(list(failures()))
        confine([])
        print(before, len(list(failures())))
    """
    assert project.python("-c", textwrap.dedent(code)).output == "0 4"


def test_it_starts_only_when_needed_and_ends_with_the_run(project, api):
    for policy, count in (("", 0), (f"http=ALLOW|GET|{api.url}", 1)):
        project.prepare("print(flush=True); input()", policy)
        process = project.start([*project.command, "run", "main.py"])
        process.stdout.readline()
        found = gateways_below(process.pid)
        assert project.finish(process, input="\n").returncode == 0
        assert len(found) == count and not any(os.path.exists(f"/proc/{pid}") for pid in found)
