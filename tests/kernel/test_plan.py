"""The plan, the mount layout and the seccomp filter, on made-up hosts. No process is confined here."""

import errno
import os
import random
import struct

import pytest

from pinfold import Policy
from pinfold._os.filter import verdicts
from pinfold._os.linux import landlock, seccomp
from pinfold._os.linux.syscalls import AUDIT_ARCH, NUMBERS
from pinfold._os.mount_layout import MountLayout
from pinfold._os.plan import Plan
from pinfold._os.providers.host_facts import HostFacts
from pinfold._policy.decisions.files import FileRules, Grant

RUN = "/run-directory"
ALWAYS = [
    Grant("/python", "read", "directory", "the interpreter"),
    Grant("/dev/shm", "write", "virtual", "shared memory"),
    *(Grant(f"{RUN}/{name}", "write", "directory", "temporary") for name in ("tmp", "shm")),
]
AT_REMOVEDIR, AT_EMPTY_PATH = 0x200, 0x1000


def kind_of(path):
    return "missing" if "missing" in path else "file" if "." in path else "directory"


def place(text, protected=()):
    policy = Policy.parse(text)
    rules = [
        (rule, access)
        for key, access in (("expose-ro", "read"), ("expose-rw", "write"))
        for rule in policy.rules_for(key)
    ]
    grants = [*ALWAYS, *(Grant(rule.value, access, kind_of(rule.value), rule=rule) for rule, access in rules)]
    return policy, FileRules(grants, policy.rules_for("ignore"), dict.fromkeys(protected, "a policy"), {}, "/app")


def plan_for(text, *, namespaces="nearby", abi=6, protected=(), other_disk="", **watchers):
    policy, files = place(text, protected)
    paths = [grant.path for grant in files.grants]
    host = HostFacts(
        abi=abi,
        can_borrow=True,
        working_directory="/app",
        run_directory=RUN,
        executables=[],
        nearby=["/app"],
        existing_parents={path: os.path.dirname(path) for path in paths},
        identities={path: (int(path == other_disk), number) for number, path in enumerate(paths)},
        has_other_datagrams=False,
    )
    mounts = MountLayout(files, host, shows_nearby=namespaces == "nearby") if namespaces else None
    return Plan(policy, files, host, mounts=mounts, can_mask_proc=bool(mounts), **watchers)


def verdict(plan, call, *arguments, machine="x86_64", architecture=None):
    """Runs the compiled filter as the kernel would."""
    program = list(struct.iter_unpack("<HBBI", seccomp.compile_filter(verdicts(plan), machine)))
    number = NUMBERS[machine].get(call, call)
    data = struct.pack("<IIQ6Q", number, architecture or AUDIT_ARCH[machine], 0, *(*arguments, *[0] * 6)[:6])
    at = value = 0
    while True:
        code, if_true, if_false, constant = program[at]
        at += 1
        if code == 0x06:
            names = {seccomp.ALLOW: "runs", seccomp.NOTIFY: "trapped"}
            return names.get(constant) or errno.errorcode[constant & 0xFFFF]
        if code in (0x20, 0x54):
            value = struct.unpack_from("<I", data, constant)[0] if code == 0x20 else value & constant
        else:
            at += if_true if {0x15: value == constant, 0x35: value >= constant}[code] else if_false


@pytest.mark.parametrize("seed", range(40))
def test_landlock_is_never_given_more_than_the_policy_allows(seed):
    chance = random.Random(seed)
    places = ["/app", "/app/a", "/app/a/b", "/app/a/f.txt", "/app/missing", "/data", "/data/k.pem"]
    lines = [f"expose-{chance.choice(['ro', 'rw'])}={path}" for path in chance.sample(places, 3)]
    text = "\n".join([*lines, *chance.sample(["ignore=*.pem", "", ""], 1)])
    protected = chance.sample(["/app/.py-sandboxes", "/app/a/b/policy", "/elsewhere"], 1)
    plan, files = plan_for(text, protected=protected, other_disk="/data"), place(text, protected)[1]
    for path in (*places, *protected, *(f"{parent}/{name}" for parent in places for name in ("new", "x.pem"))):
        if not path.rpartition("/")[0].endswith((".txt", ".pem")):
            assert not (plan.landlock_allows(path, landlock.READ_FILE) and files.deny_read(path)), text
            for right in (landlock.WRITE_FILE, landlock.REMOVE_FILE, landlock.REFER):
                assert not (plan.landlock_allows(path, right) and files.deny_write(path)), text


def test_landlock_alone_decides_in_a_wholly_writable_tree():
    plan = plan_for("expose-rw=/app/out", other_disk="/app/out")
    assert plan.landlock_allows("/app/out/file", landlock.WRITE | landlock.MOVE)
    for call in ("unlink", "unlinkat", "rename", "renameat2", "linkat"):
        assert verdict(plan, call) == "runs"
    assert verdict(plan, "openat", 0, 0, os.O_WRONLY | os.O_CREAT, 0o666) == "runs"
    assert verdict(plan, "unlinkat", 0, 0, AT_REMOVEDIR) == "trapped"
    assert {verdict(plan, call) for call in ("rmdir", "mkdir", "symlink", "mknod", "chmod")} == {"trapped"}


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("expose-rw=/app/out\nignore=.env", {}),
        ("expose-rw=/app/out\nexpose-ro=/app/out/kept", {}),
        ("expose-rw=/app/out", {"protected": ["/app/out/policy"]}),
        ("expose-rw=/app/one.txt", {}),
        ("expose-rw=/app/missing", {}),
        ("expose-rw=/app/out", {"namespaces": None}),
        ("expose-rw=/app/out", {"is_recorded": True}),
    ],
)
def test_elsewhere_the_supervisor_removes_and_renames_and_landlock_refuses(text, host):
    plan = plan_for(text, other_disk="/app/out", **host)
    assert {verdict(plan, call) for call in ("unlink", "unlinkat", "rename", "link")} == {"trapped"}
    assert not any(rights & (landlock.REMOVE_FILE | landlock.REFER) for rights in plan.rights.values())


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("expose-rw=/app/out", {"other_disk": "/app/out", "abi": 1}),
        ("expose-rw=/app/out", {}),
        ("expose-rw=/app/out\nexpose-rw=/app/out/inner", {"other_disk": "/app/out"}),
    ],
    ids=["without REFER", "two mounts of one disk", "a grant inside"],
)
def test_renames_that_landlock_would_get_wrong_are_trapped(text, host):
    plan = plan_for(text, **host)
    assert (verdict(plan, "unlink"), verdict(plan, "rename"), verdict(plan, "linkat")) == ("runs", "trapped", "trapped")


def test_opens_are_trapped_only_where_the_supervisor_can_add_something():
    def reading(text):
        return verdict(plan_for(text), "openat", 0, 0, os.O_RDONLY)

    assert {reading(text) for text in ("", "expose-ro=/app", "expose-rw=/app/out")} == {"runs"}
    assert {reading(text) for text in ("expose-ro=/data", "expose-ro=/app\nignore=x", "expose-rw=/app/a.txt")} == {
        "trapped"
    }


def test_stat_is_trapped_only_to_tell_a_log_what_was_hidden():
    hiding = plan_for("", namespaces="granted", is_recorded=True)
    assert (verdict(hiding, "newfstatat"), verdict(hiding, "newfstatat", 0, 0, 0, AT_EMPTY_PATH)) == ("trapped", "runs")
    assert verdict(plan_for("", is_recorded=True), "newfstatat") == "runs"
    assert verdict(plan_for("", namespaces="granted"), "newfstatat") == "runs"


@pytest.mark.parametrize("machine", NUMBERS)
def test_the_filter_refuses_what_it_does_not_know(machine):
    plan, io_uring_setup, x32_read = plan_for(""), 425, 0x40000000
    assert verdict(plan, "read", machine=machine) == "runs"
    assert {verdict(plan, call, machine=machine) for call in (io_uring_setup, x32_read, "openat2")} == {"ENOSYS"}
    assert verdict(plan, "read", machine=machine, architecture=0x40000003) == "ENOSYS"
    assert verdict(plan, "ptrace", machine=machine) == "EPERM"
    assert verdict(plan, "openat", 0, 0, os.O_CREAT | os.O_WRONLY, 0o4755, machine=machine) == "EPERM"


def test_the_mount_layout_shows_what_is_near_only_under_auto():
    text = "expose-ro=/app/data/a.txt\nexpose-rw=/out"
    hiding, showing = plan_for(text, namespaces="granted").mounts, plan_for(text).mounts
    assert [(bind.target, bind.is_writable) for bind in hiding.binds if not bind.source.startswith(RUN)] == [
        ("/app/data/a.txt", False),
        ("/out", True),
        ("/python", False),
    ]
    assert hiding.empty_directories == ["/app"]
    assert "/app" in showing.shown and "/app/data/a.txt" not in showing.shown
