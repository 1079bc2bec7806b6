"""Confined code gets no variable and no descriptor that the policy does not give it."""

import os

SEARCH = """
    import re
    secret = re.compile(rb'hunter[2]-[a-z]{6}')
    def in_memory():
        for line in read('/proc/self/maps').splitlines():
            if line.split()[1] == 'rw-p':
                low, high = (int(end, 16) for end in line.split()[0].split('-'))
                if secret.search((ctypes.c_char * (high - low)).from_address(low)):
                    return
        fail(errno.ENOENT)
    def in_own_files():
        folders = [value for value in os.environ.values() if os.path.isdir(value)]
        paths = [os.path.join(top, name) for it in folders for top, _, names in os.walk(it) for name in names]
        any(secret.search(open(path, 'rb').read()) for path in paths if os.path.isfile(path)) or fail(errno.ENOENT)
"""


def test_a_variable_that_is_not_forwarded_is_nowhere_inside(box):
    box.check(
        "env=MODE=test\nenv=*_KEY=${*_KEY}\nunenv=ADMIN_*",
        env={"TOKEN": "hunter2-hidden", "ADMIN_KEY": "hunter2-hidden", "MAPS_KEY": "public"},
        setup=SEARCH,
        refused=[
            "libc.getenv(b'TOKEN') or fail(errno.ENOENT)",
            "libc.getenv(b'ADMIN_KEY') or fail(errno.ENOENT)",
            "secret.search(read('/proc/self/environ').encode()) or fail(errno.ENOENT)",
            "in_memory()",
        ],
        unproven=["in_own_files()"],
        allowed=["assert (os.environ['MODE'], os.environ['MAPS_KEY']) == ('test', 'public')"],
    )


def test_the_supervisor_does_not_open_its_own_proc_files_for_the_program(box):
    box.check(
        "expose-rw=.\nignore=.env",
        env={"TOKEN": "hunter2-hidden"},
        files={"own": "-> /proc/self/environ", "thread": "-> /proc/thread-self/environ", "self": "-> /proc/self"},
        setup=SEARCH + "    leak = lambda path: secret.search(read(path).encode()) or fail(errno.ENOENT)",
        refused=["leak('own')", "leak('thread')", "leak('self/environ')", "leak('/dev/fd/../environ')"],
    )


def test_no_stray_descriptor_is_inherited(box, granted):
    with open(box.root / "outside/secret.txt") as secret:
        high = os.dup2(secret.fileno(), 700)
        try:
            box.check(
                f"net=ALLOW|tcp|127.0.0.1|{granted.tcp()}|OUT",
                pass_fds=[secret.fileno(), high],
                refused=[f"os.pread({secret.fileno()}, 1, 0)", f"os.pread({high}, 1, 0)"],
                allowed=["assert [number for number in range(1024) if libc.fcntl(number, 1) >= 0] == [0, 1, 2]"],
            )
        finally:
            os.close(high)


def test_a_standard_stream_grants_no_more_than_it_was_opened_for(box):
    with open(box.root / "outside/secret.txt") as secret:
        box.check(
            stdin=secret,
            refused=["os.chmod(0, 0o666)", "open('/proc/self/fd/0', 'a')", "open('/dev/stdin', 'a')"],
            allowed=["assert os.pread(0, 9, 0) == b'secret'"],
        )
