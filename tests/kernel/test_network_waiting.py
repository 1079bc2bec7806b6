"""Calls that wait in the supervisor: signals, timeouts and idleness are as without it."""

import os
import time
from pathlib import Path

import pytest


def only(*hosts):
    return pytest.mark.parametrize("box", hosts, indirect=True)


STUCK = """
    def stuck_tcp(sock=None):
        (sock or tcp()).connect(slow)
    def stuck_unix(sock=None):
        (sock or unix()).connect("slow")
    fillers = [connect(*slow), unix()]
    fillers[1].connect("slow")
"""


@pytest.fixture
def full_servers(box, granted):
    """A policy, and code that leaves a TCP and a Unix server with no room in their backlogs."""
    port = granted.tcp(backlog=0)
    granted.unix(box / "slow", backlog=0)
    return f"net=ALLOW|tcp|127.0.0.1|{port}|OUT\nexpose-rw=./slow", f"\n    slow = ('127.0.0.1', {port}){STUCK}"


@only("unshare", "docker")
def test_send_timeouts_are_honoured(box, full_servers):
    policy, setup = full_servers
    setup += """
    def impatient(sock):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("qq", 0, 100_000))
        return sock
    def ends_with(code, action):
        start = time.monotonic()
        try:
            action()
        except OSError as error:
            assert error.errno == code and time.monotonic() - start > 0.09
        else:
            assert False
    sender, receiver = unix(), unix()
    receiver.bind(os.environ["TMPDIR"] + "/own")
    receiver.listen()
    sender.connect(receiver.getsockname())
    """
    box.check(
        policy + "\nnet=ALLOW|udp|127.0.0.1|0|IN",  # So that the supervisor performs sends too.
        setup=setup,
        allowed=[
            "ends_with(errno.EINPROGRESS, lambda: stuck_tcp(impatient(tcp())))",
            "ends_with(errno.EAGAIN, lambda: stuck_unix(impatient(unix())))",
            "assert 0 < impatient(sender).sendmsg([bytes(2**23)]) < 2**23",
            "ends_with(errno.EAGAIN, lambda: sender.sendmsg([b'x']))",
        ],
        env={"TMPDIR": "/tmp"},  # A socket's path has at most 107 bytes.
    )


@only("abi1", "docker")
def test_a_signal_interrupts_or_restarts_a_waiting_connect_as_its_handler_asks(box, full_servers):
    policy, setup = full_servers
    setup += """
    def connect_under_signal(restarts):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.siginterrupt(signal.SIGUSR1, not restarts)
        client, endings = tcp(), []
        def run():
            endings.append(libc.connect(client.fileno(), sockaddr(*slow), 16) and ctypes.get_errno())
        thread = in_thread(run)
        time.sleep(0.1)
        signal.pthread_kill(thread.ident, signal.SIGUSR1)
        thread.join(0.4 if restarts else 30)
        return endings
    """
    box.check(
        policy,
        setup=setup,
        allowed=["assert connect_under_signal(False) == [errno.EINTR]", "assert connect_under_signal(True) == []"],
    )


def wake_ups(root):
    """How often the processes from `root` down have gone to sleep, each time after some work."""
    total = 0
    for task in Path(f"/proc/{root}/task").iterdir():
        total += int((task / "status").read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[0])
        total += sum(map(wake_ups, (task / "children").read_text().split()))
    return total


@only(pytest.param("unshare", marks=pytest.mark.slow), "docker")
def test_waiting_connects_and_idle_sockets_let_the_supervisor_sleep(box, granted, full_servers):
    policy, setup = full_servers
    code = f"""
    import socket, threading
    tcp, unix, connect = socket.socket, lambda: socket.socket(socket.AF_UNIX), lambda *to: socket.create_connection(to)
    {setup}
    idle = [tcp() for _ in range(50)] + [socket.socket(type=socket.SOCK_DGRAM) for _ in range(20)]
    threads = [threading.Thread(target=each) for each in [stuck_tcp] * 200 + [stuck_unix] * 20]
    for thread in threads:
        thread.daemon = True
        thread.start()
    socket.socket(socket.AF_UNIX).connect_ex("absent")  # It is answered after all the others have been taken.
    print(flush=True)
    input()
    for thread in threads[200:]:
        thread.join()
    """
    program = box.launch(code, policy)
    program.stdout.readline()
    time.sleep(1.5)
    before, start = wake_ups(program.pid), time.monotonic()
    time.sleep(1)
    assert (wake_ups(program.pid) - before) / (time.monotonic() - start) < 25  # Not one for each call.
    os.write(program.stdin.fileno(), b"\n")
    server = granted.sockets[1]
    server.settimeout(30)
    for _ in range(21):
        server.accept()[0].close()
    assert box.finish(program).returncode == 0


@pytest.mark.parametrize(("provider", "layer"), [("unshare", "true"), ("landlock", "false")], indirect=["provider"])
def test_no_connect_returns_unconnected_under_signals(project, provider, layer):
    code = """
        import errno, os, select, signal, socket
        signal.signal(signal.SIGALRM, lambda *_: None)
        servers = [socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX), socket.socket(type=2)]
        servers[1].bind(os.environ["TMPDIR"] + "/server")
        servers[1].listen()
        servers[2].bind(("127.0.0.1", 0))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for turn in range(720):
            server, timeout = servers[turn % 3], (None, 30, 0)[turn // 3 % 3]
            with socket.socket(server.family, server.type) as client:
                client.settimeout(timeout)
                if turn % 2 or timeout == 0:
                    assert client.connect_ex(server.getsockname()) in (0, errno.EINPROGRESS)
                    select.select([], [client], [])
                else:
                    client.connect(server.getsockname())
                assert client.getpeername() == server.getsockname()
                if server.type == socket.SOCK_STREAM:
                    server.accept()[0].close()
            if turn % 4 == 0:
                assert socket.gethostbyname("localhost") == "127.0.0.1"
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("all connected")
    """
    policy = "python-import=@stdlib\npython-api=ALLOW:signal.setitimer\nnet=ALLOW|*|127.0.0.1|0|IN"
    short = {"TMPDIR": "/tmp"}  # A socket's path has at most 107 bytes.
    assert project.run(code, f"{policy}\npy-sandbox={layer}", provider=provider, env=short).output == "all connected"


def test_a_send_that_a_signal_cuts_short_repeats_nothing(one_box):
    code = """
        import os, signal, socket, threading, time
        sender, receiver = socket.socketpair()
        data, received = os.urandom(2**22), bytearray()
        def drain():
            while piece := receiver.recv(2**16):
                received.extend(piece)
                time.sleep(0.002)
        reader = threading.Thread(target=drain)
        reader.start()
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        done = calls = 0
        while done < len(data):
            done, calls = done + sender.sendmsg([data[done:]]), calls + 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        sender.close()
        reader.join()
        print(received == data, calls > 1)
    """
    assert one_box.run(code, "net=ALLOW|udp|127.0.0.1|0|IN").output == "True True"
