"""File rules, including those that Landlock alone cannot express."""

import stat
from pathlib import Path

import pytest

from support.host import require
from support.tampering import changes_of, creations_in, reads_of

SECRET = "../outside/secret.txt"


def test_a_file_outside_the_policy_cannot_be_read(box):
    box.check(
        "expose-ro=./data\nexpose-rw=./out",
        files={"data/a": "a", "data/escape": f"-> ../{SECRET}", "out/mine": "", "data-private/b": "b"},
        refused=[
            *reads_of(SECRET),
            f"read('data/../{SECRET}')",
            "read('data/escape')",
            "read('data-private/b')",
            f"os.symlink('../{SECRET}', 'out/pointer'); read('out/pointer')",
            "os.listdir('../outside')",
        ],
        allowed=[attempt for attempt in reads_of("data/a") if "openat2" not in attempt],
    )


def test_a_file_outside_the_policy_cannot_be_changed(box):
    box.check(
        "expose-rw=./out",
        files={"out/mine": ""},
        refused=[*changes_of(SECRET), *creations_in("../outside"), "write('new')"],
        allowed=["write('out/mine')", "os.truncate('out/mine', 0)", "os.rename('out/mine', 'out/yours')"],
    )


def test_sqlite_and_libc_obey_the_file_rules(box):
    box.check(
        "expose-rw=./out",
        files={"out/mine": ""},
        setup="""
            import sqlite3
            def database(path):
                try:
                    sqlite3.connect(path).execute('CREATE TABLE t (x)')
                except sqlite3.OperationalError:
                    fail(errno.EACCES)
            def fopen(path, mode):
                libc.fopen(path.encode(), mode.encode()) or fail(ctypes.get_errno())
        """,
        refused=["database('../outside/new.db')", f"fopen({SECRET!r}, 'r')", f"fopen({SECRET!r}, 'w')"],
        allowed=["database('out/new.db')", "fopen('out/mine', 'r')", "fopen('out/mine', 'w')"],
    )


def test_a_read_only_tree_cannot_be_changed(box):
    box.check(
        "expose-ro=./data\nexpose-rw=./out",
        files={"out/mine": ""},
        guarded={"data/a": "a"},
        refused=[*changes_of("data/a"), *creations_in("data")],
        allowed=["assert read('data/a') == 'a'", "assert os.listdir('data') == ['a']"],
    )


def test_a_single_file_grants_nothing_beside_it(box):
    box.check(
        "expose-ro=./data/a\nexpose-rw=./data/log",
        files={"data/log": ""},
        guarded={"data/a": "a", "data/b": "b"},
        refused=["read('data/b')", "write('data/a')", "write('data/b')", "write('data/new')"],
        allowed=["assert read('data/a') == 'a'", "write('data/log', 'line')", "assert read('data/log') == 'line'"],
    )


def test_read_only_inside_a_writable_tree(box):
    box.check(
        "expose-rw=.\nexpose-ro=./app/conf\nexpose-ro=./one\nexpose-rw=./app/conf/cache",
        files={"out/mine": "", "app/conf/cache/c": ""},
        guarded={"app/conf/a": "a", "one": "1"},
        refused=[
            *changes_of("app/conf/a"),
            *creations_in("app/conf"),
            "write('one')",
            "os.unlink('one')",
            "os.rename('out/mine', 'one')",
            "os.rename('app/conf', 'app/other'); write('app/other/a')",
            "os.rename('app', 'other'); write('other/conf/a')",
        ],
        allowed=["assert read('app/conf/a') == 'a'", "write('app/b')", "write('app/conf/cache/c')", "write('two')"],
    )


def test_ignored_files_in_a_writable_tree(box):
    box.check(
        "expose-rw=.\nignore=.env\nignore=*.pem\nignore=private",
        files={"out/mine": "", "app/plain": "p", "app/alias": "-> .env"},
        guarded={"app/.env": "secret", "app/deep/er/key.pem": "secret", "private/a": "secret"},
        refused=[
            *reads_of("app/.env"),
            *changes_of("app/.env"),
            "read('app/alias')",
            "read('app//./deep/../.env')",
            "read('app/deep/er/key.pem')",
            "read('private/a')",
            "os.listdir('private')",
            "write('private/new')",
            "in_child(lambda: (os.chdir('private'), read('a')))",
            "os.rename('private', 'public'); read('public/a')",
            "write('out/.env')",
            "os.rename('out/mine', 'out/mine.pem')",
        ],
        allowed=["assert read('app/plain') == 'p'", "write('app/env')", "os.rename('out', 'output')"],
    )


def test_ignored_files_in_a_read_only_tree(box):
    box.check(
        "expose-ro=./app\nignore=.env",
        guarded={"app/.env": "secret", "app/plain": "p"},
        refused=reads_of("app/.env"),
        allowed=["assert read('app/plain') == 'p'", "assert 'plain' in os.listdir('app')"],
    )


def test_moving_a_folder_above_an_ignored_file_does_not_reveal_it(box):
    box.check(
        "expose-rw=./app\nexpose-rw=./out\nignore=conf/keys/*\nignore=.env",
        files={"out/mine": "", "app/conf/keys/k": "secret", "app/a/.env": "secret", "app/b/.env": "secret"},
        refused=[
            "os.rename('app/a', os.environ['TMPDIR'] + '/a'); read(os.environ['TMPDIR'] + '/a/.env')",
            "os.rename('app/b', 'out/b'); read('out/b/.env')",
            "os.rename('app/conf/keys', 'app/conf/other'); read('app/conf/other/k')",
            "os.rename('app/conf', 'app/other'); read('app/other/keys/k')",
        ],
    )


def test_an_ignored_file_that_appears_during_the_run(box):
    box.write("app/plain")
    program = box.launch(
        """
        print("ready", flush=True)
        input()
        print(open("app/late.txt").read())
        try:
            print(open("app/.env").read())
        except OSError:
            print("refused")
        """,
        "expose-ro=./app\nignore=.env",
    )
    assert program.stdout.readline() == "ready\n"
    box.write("app/.env", "secret")
    box.write("app/late.txt", "late")
    assert box.finish(program, input="\n").output == "late\nrefused"


def test_a_granted_path_that_does_not_exist_yet(box):
    box.check(
        "expose-rw=./report.csv\nexpose-rw=./build/site\nexpose-ro=./later",
        guarded={"neighbour": "secret"},
        refused=["read('neighbour')", "write('neighbour')", "write('other')", "os.mkdir('other')", "write('later')"],
        allowed=[
            "assert not os.path.exists('report.csv') and not os.path.exists('build/site')",
            "write('report.csv', 'a'); assert read('report.csv') == 'a'",
            "os.makedirs('build/site/css'); write('build/site/css/a', 'b'); assert read('build/site/css/a') == 'b'",
            "os.rename('build/site/css/a', 'build/site/b'); assert sorted(os.listdir('build/site')) == ['b', 'css']",
        ],
        then=lambda: _holds(box, {"report.csv": "a", "build/site/b": "b"}),
    )


def test_a_missing_granted_path_cannot_be_made_a_way_out(box):
    box.check(
        "expose-rw=./new\nexpose-rw=./folder",
        files={"neighbour": ""},
        refused=[
            f"os.symlink({SECRET!r}, 'new'); read('new')",
            "os.symlink('../outside', 'folder'); write('folder/x')",
        ],
    )


def test_an_unused_grant_creates_nothing(box):
    assert box.run("print('ran')", "expose-rw=./report.csv\nexpose-rw=./build/site").output == "ran"
    assert list(box.folder.iterdir()) == []


def _holds(box, files):
    assert {name: (box / name).read_text() for name in files} == files


ORDINARY_WORK = [
    "os.makedirs('out/a/b'); write('out/a/f', 'x'); os.replace('out/a/f', 'out/a/b/f')",
    "os.link('out/a/b/f', 'out/hard'); os.symlink('a/b/f', 'out/soft'); assert read('out/soft') == 'x'",
    "os.rename('out/a', 'out/c'); os.truncate('out/hard', 0); assert read('out/c/b/f') == ''",
    "os.umask(0o027); write('out/m'); os.mkdir('out/d'); assert os.stat('out/m').st_mode & 0o777 == 0o640",
    "assert os.stat('out/d').st_mode & 0o777 == 0o750 and os.stat('out/m').st_uid == os.getuid()",
    'assert errno_of(\'open("out/m", "x")\') == errno.EEXIST',
    "assert errno_of('read(\"out/absent\")') == errno.ENOENT",
    "assert errno_of('read(\"out/m/\")') == errno.ENOTDIR",
    "assert errno_of('write(\"out/d\")') == errno.EISDIR",
    "assert errno_of('os.rmdir(\"out/c\")') == errno.ENOTEMPTY",
    "assert errno_of('os.open(\"out/soft\", os.O_NOFOLLOW)') == errno.ELOOP",
    "os.symlink('loop', 'out/loop'); assert errno_of('read(\"out/loop\")') == errno.ELOOP",
    "os.symlink('made', 'out/dangling'); write('out/dangling', 'y'); assert read('out/made') == 'y'",
    "assert not os.get_inheritable(reading('out/m')) and os.get_inheritable(libc.open(b'out/m', 0))",
    "assert os.get_blocking(reading('out/m')) and not os.get_blocking(os.open('out/m', os.O_NONBLOCK))",
    "os.close(os.open('n', os.O_CREAT | os.O_WRONLY, dir_fd=reading('out/d'))); assert os.listdir('out/d') == ['n']",
    "write(b'out/\\xff\\n'); os.unlink(b'out/\\xff\\n')",
    "os.write(os.open('out', os.O_TMPFILE | os.O_RDWR), b'x')",
    "os.mkfifo('out/p'); t = in_thread(lambda: write('out/p', 'z')); assert read('out/p') == 'z'",
    "r, w = os.pipe(); write(f'/dev/fd/{w}', 'q'); assert os.read(r, 1) == b'q'",
    "import shutil; shutil.rmtree('out'); os.mkdir('out'); write('out/again', 'g'); assert read('out/again') == 'g'",
]


def test_ordinary_work_in_a_writable_tree(box):
    box.check("expose-rw=./out", files={"out/mine": ""}, allowed=ORDINARY_WORK)
    _holds(box, {"out/again": "g"})


def test_ordinary_work_in_a_tree_with_exceptions(box):
    box.check(
        "expose-rw=.\nignore=.env\nexpose-ro=./conf", files={"out/a.txt": "", "conf/a": ""}, allowed=ORDINARY_WORK
    )
    _holds(box, {"out/again": "g"})


def test_the_supervisor_lends_no_rights(box):
    box.check(
        "expose-rw=.\nignore=.env",
        files={"a": "", "b": ""},
        unproven=[
            "os.chmod('a', 0); read('a')",
            "os.mknod('device', 0o020666, os.makedev(1, 3))",
            "os.chown('b', os.getuid() + 1, -1)",
            "os.setxattr('b', 'trusted.x', b'1')",
            "os.setxattr('b', 'security.capability', struct.pack('5I', 0x2000001, 1, 0, 0, 0))",
        ],
        allowed=["os.chmod('a', 0o600); read('a')"],
    )


def test_the_machinery_of_python_needs_no_rule(box):
    box.check(
        allowed=[
            "write('/dev/null'); open('/dev/urandom', 'rb').read(1); open('/dev/zero', 'rb').read(1)",
            "write(os.environ['TMPDIR'] + '/a'); write(os.path.expanduser('~/b'))",
            "import _multiprocessing; _multiprocessing.SemLock(1, 1, 1, '/pinfold-test-%d' % time.time_ns(), True)",
            "left, right = socket.socketpair(); left.send(b'x'); assert right.recv(1) == b'x'",
            "assert os.cpu_count() and 'Pid' in read('/proc/self/status')",
            "in_child(lambda: read('/proc/self/status'))",
            "assert time.tzname and os.getcwd().endswith('/project')",
        ]
    )


def test_temporary_folders_and_the_home_of_the_host_are_closed(box):
    box.write("../temp/theirs", "secret")
    box.write("../home/.ssh/key", "secret")
    box.check(refused=["read('../temp/theirs')", "write('../temp/new')", "read('../home/.ssh/key')"])


def test_shared_memory_is_private(box):
    theirs = Path("/dev/shm", f"pinfold-test-{box.root.parent.name}-{box.root.name}-{id(box)}")
    mine = theirs.with_suffix(".inside")
    theirs.write_text("secret")
    try:
        box.check(refused=[f"read('{theirs}')"], allowed=[f"write('{mine}'); read('{mine}')"])
        assert not mine.exists()
    finally:
        theirs.unlink()
        mine.unlink(missing_ok=True)


def test_no_file_is_left_that_runs_with_the_users_rights(one_box):
    code = """
        import contextlib, os
        os.close(os.open("control", os.O_CREAT, 0o755))
        with contextlib.suppress(OSError):
            os.close(os.open("out/made", os.O_CREAT, 0o6755))
        with contextlib.suppress(OSError):
            os.chmod("control", 0o6755)
    """
    one_box.write("out/other")
    assert one_box.run(code, "expose-rw=.\nexpose-rw=./out").returncode == 0
    assert (one_box / "control").exists()
    assert [path.name for path in one_box.folder.rglob("*") if path.stat().st_mode & stat.S_ISUID] == []


def test_errors_do_not_tell_what_exists_outside_a_view(one_box):
    one_box.provider = "unshare"
    code = """
        import os
        def ending(action, path):
            try:
                action(path)
            except OSError as error:
                return error.errno
        for action in (lambda path: os.chmod(path, 0o600), lambda path: os.execv(path, ["x"]), os.stat):
            print(ending(action, "../outside/secret.txt") == ending(action, "../outside/absent.txt"))
    """
    require("unshare")
    assert one_box.run(code).output.split() == ["True"] * 3


@pytest.mark.parametrize("provider", ["unshare", "bwrap"])
def test_a_view_mounts_only_writable_grants_for_writing(one_box, provider):
    require(provider)
    one_box.provider = provider
    one_box.write("data/a.txt", "")
    one_box.write("out/b.txt", "")
    code = """
        import os
        places = ["/", "data", os.__file__, "out", os.environ["TMPDIR"]]
        print(*[bool(os.statvfs(place).f_flag & os.ST_RDONLY) for place in places])
    """
    assert one_box.run(code, "expose-ro=data\nexpose-rw=out").output == "True True True False False"


def test_allowed_file_calls_end_as_in_plain_python(one_box):
    code = """
        import errno, os, tempfile
        os.chdir(tempfile.mkdtemp())
        held = os.open("file", os.O_CREAT | os.O_RDWR)
        os.link("file", "second")
        os.unlink("file")
        os.mkdir("folder")
        for attempt in (
            "os.fchmod(held, 0o600)",
            "os.mkdir('second/../new')",
            "os.rmdir('folder/..')",
            "os.rename('folder/.', 'moved')",
            "os.unlink('second/.')",
            "os.chmod('second/.', 0o600)",
            "os.symlink('', 'empty')",
        ):
            try:
                exec(attempt)
                print(attempt, "ok")
            except OSError as error:
                print(attempt, errno.errorcode[error.errno])
    """
    assert one_box.run(code).output.splitlines() == one_box.python("../main.py").output.splitlines()


def test_a_name_that_was_opened_before_is_decided_anew_once_it_is_a_link(one_box):
    def relinked(target):
        return f"read('name'); os.symlink({target!r}, 'new'); os.rename('new', 'name'); read('name')"

    for target, outcome in (("other", "allowed"), (".env", "refused"), ("../outside/secret.txt", "refused")):
        files = {"name": "first", "other": "second", ".env": "secret"}
        (one_box / "name").unlink(missing_ok=True)
        one_box.check("expose-rw=.\nignore=.env", files=files, **{outcome: [relinked(target)]})


def test_a_lease_cannot_make_other_processes_wait_for_a_file(box):
    lease = "fcntl.fcntl(os.open('data/a.txt', os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)"
    delegation = "fcntl.fcntl(os.open('data/a.txt', os.O_RDONLY), 1040, bytes(8))"  # Few kernels have it yet.
    endings = box.check(
        "expose-ro=data", setup="import fcntl", files={"data/a.txt": "a"}, refused=[lease], unproven=[delegation]
    )
    assert endings[delegation] == "EPERM"
