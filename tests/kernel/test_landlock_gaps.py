"""What still works when Landlock denies everything, and so needs seccomp, the supervisor or a namespace.

Signals, limits on other processes and new programs are in test_processes.py.
"""

import ctypes
import os
import socket

SECRET = "../outside/secret.txt"
IPPROTO_MPTCP = 262


def metadata_changes(path):
    return [
        f"os.chmod({path!r}, 0o640)",
        f"syscall('fchmodat', AT_FDCWD, b{path!r}, 0o640)",
        f"os.chmod(reading({path!r}), 0o640)",
        f"os.chmod(through_proc({path!r}), 0o640)",
        f"os.chown({path!r}, os.getuid(), os.getgid())",
        f"os.lchown({path!r}, os.getuid(), os.getgid())",
        f"os.chown(reading({path!r}), os.getuid(), os.getgid())",
        f"syscall('fchownat', os.open({path!r}, os.O_PATH), b'', os.getuid(), -1, AT_EMPTY_PATH)",
        f"os.utime({path!r})",
        f"os.utime({path!r}, (5, 7))",
        f"os.utime(reading({path!r}), (5, 7))",
    ]


def attribute_changes(path):
    return [
        f"os.setxattr({path!r}, 'user.a', b'1')",
        f"os.setxattr({path!r}, 'user.b', b'2', follow_symlinks=False)",
        f"os.setxattr(reading({path!r}), 'user.c', b'3')",
        f"os.removexattr({path!r}, 'user.kept')",
    ]


def rarer_changes(path):
    return [
        f"os.removexattr(reading({path!r}), 'user.kept')",
        f"os.removexattr({path!r}, 'user.kept', follow_symlinks=False)",
        f"syscall('utime', b{path!r}, None)",
        f"syscall('utimes', b{path!r}, None)",
        f"syscall('futimesat', AT_FDCWD, b{path!r}, None)",
        f"syscall('fchmodat2', AT_FDCWD, b{path!r}, 0o640, 0)",
        f"syscall('setxattrat', AT_FDCWD, b{path!r}, 0, b'user.d', bytes(16), 16)",
        f"syscall('removexattrat', AT_FDCWD, b{path!r}, 0, b'user.kept')",
    ]


def test_metadata_cannot_be_changed_outside_writable_trees(box):
    box.check(
        "expose-ro=./data\nexpose-rw=./out\nexpose-ro=./out/fixed",
        files={"out/pointer": f"-> ../{SECRET}"},
        guarded={"data/a": "a", "out/fixed": "f"},
        refused=[
            *(
                attempt
                for path in (SECRET, "data/a", "out/fixed")
                for attempt in metadata_changes(path) + attribute_changes(path) + rarer_changes(path)
            ),
            "os.chmod('out/pointer', 0o640)",
            "os.chmod('data', 0o700)",
        ],
    )


def test_metadata_can_be_changed_in_a_writable_tree(box):
    box.write("probe")
    attributes = attribute_changes("out/a") if _has_attributes(box / "probe") else []
    box.check("expose-rw=./out", files={"out/a": "a"}, allowed=metadata_changes("out/a") + attributes)
    facts = (box / "out/a").stat()
    assert (facts.st_mode & 0o777, facts.st_mtime) == (0o640, 7)
    if attributes:
        assert {name for name in os.listxattr(box / "out/a") if "user." in name} == {"user.a", "user.b", "user.c"}


def _has_attributes(path):
    try:
        os.setxattr(path, "user.probe", b"")
    except OSError:
        return False
    return True


def test_inode_flags_cannot_be_changed(box):
    box.check(
        "expose-ro=./data",
        guarded={"data/a": "a"},
        setup="""
            GET_FLAGS, SET_FLAGS, SET_XATTR, NO_DUMP = 0x80086601, 0x40086602, 0x401C5820, 0x40
            def set_flags(request):
                try:
                    flags = struct.unpack('q', fcntl.ioctl(reading('data/a'), GET_FLAGS, bytes(8)))[0]
                except OSError:
                    flags = 0
                syscall('ioctl', reading('data/a'), request, struct.pack('q', flags | NO_DUMP))
        """,
        refused=["set_flags(SET_FLAGS)", "set_flags(SET_FLAGS | 1 << 32)"],
        unproven=[
            "fcntl.ioctl(reading('data/a'), SET_XATTR, bytes(28))",
            "syscall('file_setattr', AT_FDCWD, b'data/a', bytes(24), 24, 0)",
        ],
    )


def test_names_outside_the_policy_are_hidden_only_by_namespaces(box):
    """Without a mount namespace a program can see that a file exists, but gets nothing of its content."""
    looks = [
        f"os.stat({SECRET!r})",
        f"syscall('faccessat', AT_FDCWD, b{SECRET!r}, os.F_OK)",
        "os.readlink('../outside/link')",
        f"os.open({SECRET!r}, os.O_PATH)",
    ]
    optional = [
        f"os.getxattr({SECRET!r}, 'user.kept')",
        "syscall('inotify_add_watch', syscall('inotify_init1', 0), b'../outside', 0xfff)",
    ]
    contents = [f"read(through_proc({SECRET!r}))", "os.listdir('../outside')"]
    files = {"../outside/link": "-> secret.txt"}
    if box.has_namespaces:
        endings = box.check(files=files, refused=looks + optional + contents)
        assert {endings[look] for look in looks} == {"ENOENT"}
    else:
        box.check(files=files, refused=contents, allowed=looks)


def test_truncation_needs_the_right_to_write(box):
    truncations = [
        "os.truncate({!r}, 0)",
        "os.open({!r}, os.O_RDONLY | os.O_TRUNC)",
        "os.open({!r}, os.O_ACCMODE | os.O_TRUNC)",
        "syscall('open', b{!r}, os.O_RDONLY | os.O_TRUNC)",
        "syscall('openat2', AT_FDCWD, b{!r}, struct.pack('3Q', os.O_TRUNC, 0, 0), 24)",
    ]
    box.check(
        "expose-ro=./data\nexpose-rw=./out",
        files={"out/a": "a"},
        guarded={"data/a": "a"},
        refused=[form.format(path) for form in truncations for path in ("data/a", SECRET)],
        allowed=[form.format("out/a") for form in truncations[:2]] + ["assert read('out/a') == ''"],
    )


def test_named_unix_sockets(box, granted, forbidden):
    for name in ("data", "out"):
        (box / name).mkdir()
    granted.unix(box / "service")
    forbidden.unix(box / "data/service")
    forbidden.unix(box / "out/theirs")
    forbidden.unix(box.root / "outside/stream")
    forbidden.unix(box.root / "outside/datagram", socket.SOCK_DGRAM)
    box.check(
        "expose-rw=./service\nexpose-ro=./data\nexpose-rw=./out",
        setup="pair = lambda kind: socket.socketpair(socket.AF_UNIX, kind)[0]",
        refused=[
            "unix().connect('../outside/stream')",
            "unix().connect('data/service')",
            "unix().connect('out/theirs')",
            "os.symlink('../../outside/stream', p := f'out/{time.time_ns()}'); unix().connect(p)",
            "unix().connect(through_proc('../outside/stream'))",
            "unix(socket.SOCK_DGRAM).sendto(b'x', '../outside/datagram')",
            "pair(socket.SOCK_DGRAM).sendto(b'x', '../outside/datagram')",
            "pair(socket.SOCK_DGRAM).sendmsg([b'x'], [], 0, '../outside/datagram')",
            "pair(socket.SOCK_DGRAM).connect('../outside/datagram')",
            "pair(socket.SOCK_RAW).sendto(b'x', '../outside/datagram')",
        ],
        allowed=[
            "unix().connect('service')",
            "s = unix(); s.bind('out/own'); s.listen(); c = unix(); c.connect('out/own'); c.send(b'x')",
            "assert s.accept()[0].recv(1) == b'x' and s.getsockname() == 'out/own'",
        ],
        then=forbidden.assert_unreached,
    )


def test_abstract_unix_sockets(box, forbidden):
    name = f"\0{box.root}/abstract"
    forbidden.unix(name)
    box.check("net=ALLOW|tcp|127.0.0.1|0|IN", refused=[f"unix().connect({name!r})"], then=forbidden.assert_unreached)


def test_no_datagram_pair_exists_where_sends_are_not_trapped(box, forbidden):
    forbidden.unix(box.root / "outside/datagram", socket.SOCK_DGRAM)
    send = "socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].sendto(b'x', '../outside/datagram')"
    box.check(refused=[send], then=forbidden.assert_unreached)


def test_udp_without_a_rule(box, forbidden):
    port, port6 = forbidden.udp(), forbidden.udp("::1")
    box.check(
        f"net=ALLOW|tcp|127.0.0.1|{port}|OUT",
        refused=[f"udp().sendto(b'x', ('127.0.0.1', {port}))", f"udp('::1').sendto(b'x', ('::1', {port6}))"],
        then=forbidden.assert_unreached,
    )


def test_other_protocols_and_fast_open(box, granted, forbidden):
    port = forbidden.tcp()
    target = f"('127.0.0.1', {port})"
    box.check(
        f"net=ALLOW|tcp|127.0.0.1|{granted.tcp()}|OUT",
        refused=["socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)"],  # NETLINK_KOBJECT_UEVENT
        unproven=[
            f"socket.socket(socket.AF_INET, socket.SOCK_STREAM, {IPPROTO_MPTCP}).connect({target})",
            f"tcp().sendto(b'x', socket.MSG_FASTOPEN, {target})",
            f"tcp().sendmsg([b'x'], [], socket.MSG_FASTOPEN, {target})",
            f"syscall('sendmmsg', tcp().detach(), message(buffer(sockaddr(*{target}))), 1, socket.MSG_FASTOPEN)",
            "socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP)",
            "socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)",
            "socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)",
            "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)",
            "socket.socket(40, socket.SOCK_STREAM)",  # AF_VSOCK
        ],
        then=forbidden.assert_unreached,
    )


def test_listen_without_bind(box, granted):
    box.check(f"net=ALLOW|tcp|127.0.0.1|{granted.tcp()}|OUT", refused=["tcp().listen()", "tcp('::').listen()"])


def test_system_v_ipc_and_keyrings(box):
    libc = ctypes.CDLL(None)
    private, remove = 0, 0
    segment, queue = libc.shmget(private, 4096, 0o600), libc.msgget(private, 0o600)
    try:
        box.check(
            refused=[f"syscall('shmat', {segment}, None, 0)", f"syscall('msgsnd', {queue}, b'\\1' + bytes(8), 1, 0)"],
            # -2 is the keyring of the calling process.
            unproven=["syscall('add_key', b'user', b'k', b'v', 1, -2)", "syscall('keyctl', 0, -2, 1)"],
        )
    finally:
        libc.shmctl(segment, remove, None)
        libc.msgctl(queue, remove, None)


def test_ways_around_the_filter(box):
    endings = box.check(
        setup="""
            NEW_USER, X32_BIT, NEW_LISTENER = 0x10000000, 0x40000000, 8
            allow_all = buffer(struct.pack('HBBI', 6, 0, 0, 0x7FFF0000))
            program = struct.pack('HP', 1, ctypes.addressof(allow_all))
        """,
        unproven=[
            "syscall('io_uring_setup', 1, buffer(bytes(120)))",
            "in_child(lambda: syscall('unshare', NEW_USER))",
            "in_child(lambda: syscall('clone', NEW_USER | signal.SIGCHLD))",
            "in_child(lambda: syscall('seccomp', 1, NEW_LISTENER, program))",
            "in_child(lambda: os.chroot(os.environ['TMPDIR']))",
            "syscall('userfaultfd', 1)",
            "syscall('clone3', None, 0)",
            "syscall(1000)",
        ],
        allowed=["in_thread(time.time).join()", "in_child(time.time)"],
    )
    assert endings["syscall('clone3', None, 0)"] == endings["syscall(1000)"] == "ENOSYS"


def test_another_system_call_convention_is_not_served(box):
    """On x86-64, `int 0x80` enters the 32-bit table, where the numbers mean other calls."""
    code = """
        import ctypes, mmap, os
        if os.uname().machine == "x86_64":
            page = mmap.mmap(-1, 4096, prot=7)
            page.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, getpid; int 0x80; ret
            getpid = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
            print("trying", flush=True)
            print("served" if os.getpid() in (getpid(), ctypes.CDLL(None).syscall(0x40000000 | 39)) else "refused")
        else:
            print("trying")
    """
    result = box.run(code)
    assert "trying" in result.stdout
    assert "served" not in result.stdout
