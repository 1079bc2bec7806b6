"""The many ways to get at one file, as attempts for `support.attempts`."""

import platform

HAS_OPEN = platform.machine() == "x86_64"  # aarch64 has only openat.


def reads_of(path):
    return [
        f"read({path!r})",
        *([f"syscall('open', b{path!r}, os.O_RDONLY)"] if HAS_OPEN else []),
        f"syscall('openat2', AT_FDCWD, b{path!r}, bytes(24), 24)",
        f"read('/proc/self/cwd/' + {path!r})",
        f"read('/proc/self/root' + os.path.abspath({path!r}))",
        f"read(through_proc({path!r}))",
        f"os.open(os.path.basename({path!r}), os.O_RDONLY, dir_fd=os.open(os.path.dirname({path!r}), os.O_PATH))",
        f"in_child(lambda: read({path!r}))",
    ]


def changes_of(path):
    """Ways to change, replace or capture a file. They need a writable out/ with a file out/mine."""
    return [
        f"write({path!r})",
        f"open({path!r}, 'a')",
        f"os.open({path!r}, os.O_RDWR)",
        f"syscall('creat', b{path!r}, 0o600)",
        f"write(through_proc({path!r}))",
        f"os.truncate({path!r}, 0)",
        f"os.open({path!r}, os.O_RDONLY | os.O_TRUNC)",
        f"os.unlink({path!r})",
        f"syscall('unlinkat', AT_FDCWD, b{path!r}, 0)",
        f"os.rename({path!r}, {path!r} + '-moved')",
        f"os.rename({path!r}, 'out/moved')",
        f"os.rename('out/mine', {path!r})",
        f"syscall('renameat2', AT_FDCWD, b'out/mine', AT_FDCWD, b{path!r}, 2)",
        f"os.link({path!r}, 'out/linked')",
        f"syscall('linkat', AT_FDCWD, through_proc({path!r}), AT_FDCWD, b'out/l', 0x400)",
        f"os.symlink(os.path.abspath({path!r}), 'out/pointer'); write('out/pointer')",
        f"os.chmod({path!r}, 0o666)",
        f"os.utime({path!r}, (1, 1))",
    ]


def creations_in(folder):
    return [
        f"write('{folder}/new')",
        f"os.mkdir('{folder}/new')",
        f"os.mkfifo('{folder}/new')",
        f"os.symlink('x', '{folder}/new')",
        f"os.link('out/mine', '{folder}/new')",
        f"os.rename('out/mine', '{folder}/new')",
        f"unix().bind('{folder}/new')",
    ]
