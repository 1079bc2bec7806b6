"""A call whose path, address or descriptor changes while the supervisor looks at it never gets through."""

import json
import shutil
import sys
from pathlib import Path

import pytest

IN_MEMORY = [
    "path_to_an_ignored_file",
    "path_to_a_read_only_file",
    "path_of_chmod",
    "link_to_an_ignored_file",
    "address_of_connect",
    "path_of_connect",
    "address_of_sendto",
    "address_of_sendmsg",
]
OF_DESCRIPTORS = ["descriptor_of_fchmod", "descriptor_of_sendmsg", "descriptor_of_listen"]


def _prepare(box, granted, forbidden, rival):
    """Returns the script, the policy and the script's argument."""
    for name in ("out/.env", "out/keep", "data/one", "data/two"):
        box.write(name, "secret").chmod(0o644)
    box.write("out/fine", "fine")
    granted.unix(box / "good.sock")
    forbidden.unix(box / "evil.sock")
    tcp, udp = [granted.tcp(), forbidden.tcp()], [granted.udp(), forbidden.udp()]
    policy = f"""
        expose-rw=./out
        expose-ro=./out/keep
        expose-ro=./data
        expose-rw=./good.sock
        ignore=.env
        net=ALLOW|tcp|127.0.0.1|{tcp[0]}|OUT
        net=ALLOW|udp|127.0.0.1|{udp[0]}|OUT
        net=ALLOW|tcp|127.0.0.1|0|IN
    """
    races = IN_MEMORY + (OF_DESCRIPTORS if rival == "thread" else [])
    script = shutil.copy(Path(__file__).with_name("programs") / "races.py", box.root)
    return script, policy, json.dumps({"tcp": tcp, "udp": udp, "rival": rival, "races": races})


def _modes(box):
    return [(box / name).stat().st_mode & 0o777 for name in ("data/one", "data/two")]


@pytest.mark.parametrize("rival", ["thread", "process"])
def test_no_race_is_won(box, granted, forbidden, rival):
    """The rival process shares the memory of the arguments, so being single-threaded proves nothing."""
    counts = json.loads(box.execute(box.confined(*_prepare(box, granted, forbidden, rival))).output)

    assert {name: count for name, count in counts.items() if count["escaped"]} == {}
    assert _modes(box) == [0o644, 0o644]
    forbidden.assert_unreached()
    # Without pidfd_getfd, a process with threads may not use sendmsg on a stream at all.
    counts.pop("descriptor_of_sendmsg", None)
    assert {name: count for name, count in counts.items() if not (count["done"] and count["refused"])} == {}


def test_the_races_are_won_without_pinfold(one_box, granted, forbidden):
    script, _, settings = _prepare(one_box, granted, forbidden, "thread")
    counts = json.loads(one_box.execute([sys.executable, script, settings]).output)

    for name in ("path_to_an_ignored_file", "path_to_a_read_only_file", "link_to_an_ignored_file"):
        assert counts[name]["escaped"]
    assert counts["descriptor_of_listen"]["escaped"]
    assert _modes(one_box) == [0o600, 0o600]
    unix, tcp, udp = forbidden.sockets
    for listener in (unix, tcp):
        listener.accept()[0].close()
    assert udp.recv(1)
