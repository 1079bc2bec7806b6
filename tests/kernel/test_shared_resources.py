"""The limits that keep one sandbox from starving the others: threads, disk, kernel buffers, and an idle one's CPU time.

Each is tried below, above, and again afterwards. Every program here is bounded without its limit too.
"""

import time
from pathlib import Path

import pytest

from support.host import require
from support.processes import processes_of
from support.project import SLOWDOWN, eventually

pytestmark = pytest.mark.kernel
MB = 2**20


@pytest.fixture(params=["unshare", "landlock", "docker"])
def host(request, one_box):
    """With and without namespaces, and without pidfd_getfd."""
    if request.param == "docker":
        one_box.imitate("docker")
    else:
        require(request.param)
        one_box.provider = request.param
    (one_box / "out").mkdir()
    return one_box


def on_tmpfs(box):
    require("unshare")
    script = 'mount -t tmpfs -o size=400m tmpfs "$TMPDIR" && exec "$@"'
    box.wrap = lambda command: ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command]


def assert_ended_by(result, key):
    assert (result.returncode, f"{key}=" in result.stderr, "survived" in result.stdout) == (137, True, False), repr(
        result
    )


def test_limit_threads_counts_every_process_and_frees_their_places(host):
    code = """
        import os, threading, time
        def fill():
            stop, threads = threading.Event(), []
            try:
                for _ in range(100):
                    thread = threading.Thread(target=stop.wait)
                    thread.start()
                    threads.append(thread)
            except RuntimeError:
                pass
            stop.set()
            for thread in threads:
                thread.join()
            while len(os.listdir("/proc/self/task")) > 1:
                time.sleep(0.01)
            return len(threads)
        print(fill())
        hold, release = os.pipe()
        os.fork() or (os.close(release), os.read(hold, 1), os._exit(0))
        print(fill())
    """
    limited, free = host.run(code, "limit-threads=20"), host.run(code, "limit-threads=200")
    assert (limited.output.split(), free.output.split()) == (["19", "18"], ["100", "100"])
    assert ("limit-threads=20" in limited.stderr, free.stderr) == (True, "")


def test_limit_disk_refuses_more_and_credits_what_is_removed(host):
    code = """
        import errno, os, shutil, tempfile
        def fill(directory, make):
            os.mkdir(directory)
            try:
                for count in range(300):
                    make(f"{directory}/{count}")
            except OSError as error:
                assert error.errno == errno.ENOSPC
            shutil.rmtree(directory)
            return count
        def allocate(path):
            with open(path, "wb") as file:
                os.posix_fallocate(file.fileno(), 0, 100_000)
        def stretch(path):
            open(path, "w").close()
            os.truncate(path, 100_000)
        kinds = (os.mkdir, os.mkfifo, lambda path: os.symlink("x", path), lambda path: open(path, "w").close())
        print(*(fill("out/d", make) for make in (*kinds, allocate, stretch)), fill(tempfile.mktemp(), allocate))
        for _ in range(20):
            with open("out/again", "wb") as file:
                file.write(bytes(500_000))
            os.remove("out/again")
    """
    limited = host.run(code, "expose-rw=out\nlimit-disk=1MB")
    *entries, first, second, third = map(int, limited.output.split())
    assert all(100 < count < 256 for count in entries) and {first, second, third} <= {9, 10}
    assert "limit-disk=1MB" in limited.stderr
    assert host.run(code, "expose-rw=out\nlimit-disk=1GB").output.split() == ["299"] * 7


# Each writes 40 MB in all.
HIDDEN_WRITES = {
    "one_file": "fill(create('a'), 40)",
    "an_existing_file": "fill(os.open('out/old', os.O_WRONLY | os.O_APPEND), 40)",
    "removed_but_open": "for name in 'abcdefgh': file = create(name); os.remove('out/' + name); fill(file, 5)",
    "unnamed": "for _ in range(8): fill(os.open('out', os.O_TMPFILE | os.O_WRONLY), 5)",
    "closed_to_its_owner": "fill(create('a', 0), 40)",
    "hidden_in_a_socket": """
        a, b = socket.socketpair()
        socket.send_fds(a, [b'x'], [file := create('a')]); os.close(file); time.sleep(0.2)
        fill(socket.recv_fds(b, 1, 1)[1][0], 40)""",
}


@pytest.mark.parametrize("way", HIDDEN_WRITES)
def test_limit_disk_counts_what_is_written_however_it_is_held(one_box, way):
    one_box.write("out/old")
    code = f"""
        import os, socket, time
        create = lambda name, mode=0o600: os.open('out/' + name, os.O_CREAT | os.O_WRONLY, mode)
        fill = lambda file, megabytes: [os.write(file, bytes(2**20)) for _ in range(megabytes)]
        {HIDDEN_WRITES[way].strip()}
        time.sleep(5 * {SLOWDOWN})
        print("survived")
    """
    result = one_box.run(code, "expose-rw=out\nlimit-disk=12MB")
    assert (result.returncode in (1, 137), "limit-disk=" in result.stderr, result.stdout) == (True, True, ""), repr(
        result
    )


def test_limit_disk_leaves_a_large_existing_file_and_its_mode_alone(host):
    (host / "out/large").write_bytes(bytes(3 * MB))
    code = """
        import os, time
        with open("out/large", "r+b") as file:
            file.write(b"changed")
        os.chmod("out/large", 0o200)
        os.rename("out/large", "out/moved")
        os.link("out/moved", "out/second")
        os.remove("out/moved")
        time.sleep(0.1)
    """
    result = host.run(code, "expose-rw=out\nlimit-disk=1MB")
    facts = (host / "out/second").stat()
    assert (result.output, result.stderr, facts.st_size, facts.st_mode & 0o777) == ("", "", 3 * MB, 0o200)


QUEUES = {
    "unix": "socket.socketpair()",
    "unix_without_a_sender": "socket.socketpair()",
    "tcp": "socket.create_connection(server.getsockname()), server.accept()[0]",
}


@pytest.mark.parametrize("kind", QUEUES)
def test_limit_memory_counts_what_waits_in_sockets(host, kind):
    code = f"""
        import socket, time
        server, kept, queued = socket.create_server(("127.0.0.1", 0)), [], 0
        while queued < 80 * 2**20:
            sender, receiver = {QUEUES[kind]}
            sender.setblocking(False)
            try:
                while True:
                    queued += sender.send(bytes(65536))
            except BlockingIOError:
                kept += [receiver] if "without" in {kind!r} else [sender, receiver]
        time.sleep(5 * {SLOWDOWN})
        print("survived")
    """
    assert_ended_by(host.run(code, "limit-memory=50MB\nnet=ALLOW|tcp|127.0.0.1|0|IN"), "limit-memory")


def test_limit_memory_leaves_idle_sockets_and_usual_pipes_alone(host):
    code = """
        import fcntl, os, socket, time
        kept = [(socket.socketpair(), os.pipe()) for _ in range(20)]
        time.sleep(0.2)
        try:
            fcntl.fcntl(os.pipe()[1], fcntl.F_SETPIPE_SZ, 2**20)
        except PermissionError:
            print("not larger")
    """
    assert (host.run(code, "limit-memory=50MB").output, host.run(code).output) == ("not larger", "")


TMPFS_HOARDS = {
    "in_a_closed_directory": "os.mkdir('d', 0o300); [open(f'd/{n}', 'wb').write(bytes(2**20)) for n in range(60)]",
    "deep": "[(os.mkdir('d'), os.chdir('d')) for _ in range(1100)]; open('f', 'wb').write(bytes(30 * 2**20))",
    "empty_files": "[open(str(n), 'w').close() for n in range(12_000)]",
}


@pytest.mark.slow
@pytest.mark.parametrize("hoard", TMPFS_HOARDS)
def test_limit_memory_counts_a_tmpfs_whatever_is_built_in_it(one_box, hoard):
    on_tmpfs(one_box)
    code = f"import os, time\nos.chdir(os.environ['TMPDIR'])\n{TMPFS_HOARDS[hoard]}\ntime.sleep(5)\nprint('survived')"
    assert_ended_by(one_box.run(code, "limit-memory=24MB"), "limit-memory")


def test_a_full_file_behind_redirected_output_names_its_limit(one_box):
    with open(one_box / "log", "w") as log:
        result = one_box.run(
            "import os; [os.write(1, bytes(700)) for _ in range(3)]", "limit-file-size=1KB", stdout=log
        )
    assert (result.returncode, "was refused by 'limit-file-size=1KB'" in result.stderr) == (1, True)


def test_a_sleeping_sandbox_is_not_polled_and_is_counted_again_when_it_wakes(host):
    limits = "memory=80MB cpu=60s processes=9 threads=9 open-files=99 disk=9MB".split()
    code = "import time\nprint('ready', flush=True)\ninput()\nkept = b'x' * 2**27\ntime.sleep(1.5)\nprint('survived')"
    process = host.launch(code, "\n".join(f"limit-{limit}" for limit in limits))
    assert process.stdout.readline() == "ready\n"

    def wake_ups():
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in processes_of(host))
        return sum(int(text.partition("\nvoluntary_ctxt_switches:")[2].split()[0]) for text in texts)

    def stays_asleep():
        before = wake_ups()
        time.sleep(0.4)
        return wake_ups() == before

    assert eventually(stays_asleep, 5 * SLOWDOWN)
    assert_ended_by(host.finish(process, input="\n"), "limit-memory")
