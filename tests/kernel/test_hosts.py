"""The choice of provider, and refusal where a host cannot enforce the policy."""

import json

import pytest

from support.host import require
from support.processes import assert_nothing_left

pytestmark = pytest.mark.kernel

SEES_OUTSIDE = "import os; print(os.path.exists('../outside/secret.txt'))"


def _providers(box):
    return {
        name: it["available"] for name, it in json.loads(box.pinfold("doctor", "--json").stdout)["providers"].items()
    }


def test_auto_takes_namespaces_where_it_can(one_box):
    require("unshare")
    assert one_box.pinfold("run", "-c", SEES_OUTSIDE).output == "False"


@pytest.mark.parametrize("host", ["ubuntu_24_04", "no_user_namespaces", "docker"])
def test_without_namespaces_auto_takes_landlock_and_nothing_else_falls_back(one_box, host):
    one_box.imitate(host)
    one_box.provider = "auto"
    result = one_box.pinfold("run", "-c", SEES_OUTSIDE)
    assert (result.output, result.stderr) == ("True", "")
    available = _providers(one_box)
    assert (available["landlock"], available["unshare"]) == (True, False)

    for one_box.provider in ("unshare", "bwrap"):
        result = one_box.run("print('ran')")
        assert (result.returncode, result.stdout) == (125, "")
        assert "os-sandbox=" in result.stderr
        assert "Traceback" not in result.stderr
    assert_nothing_left(one_box)


@pytest.mark.parametrize(
    ("host", "cause"), [("no_landlock", "landlock"), ("no_seccomp", "seccomp"), ("listener_taken", "seccomp")]
)
@pytest.mark.parametrize("provider", ["auto", "landlock", "unshare"])
def test_a_host_that_cannot_enforce_the_policy_refuses_to_start(one_box, host, cause, provider):
    require(provider)
    one_box.imitate(host)
    one_box.provider = provider
    result = one_box.run("print('ran')", "net=ALLOW|tcp|127.0.0.1|1|OUT")
    assert (result.returncode, result.stdout) == (125, ""), repr(result)
    assert cause in result.stderr.lower()
    assert "Traceback" not in result.stderr
    assert_nothing_left(one_box)


SUPERVISED = """
    import os, socket
    os.mkdir(os.environ["TMPDIR"] + "/made")
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname())
    print("ran")
"""
LISTENING = "net=ALLOW|tcp|127.0.0.1|*|IN"


@pytest.mark.parametrize(
    ("host", "remedy"),
    [
        ("systemd", "SystemCallFilter=landlock_create_ruleset landlock_add_rule landlock_restrict_self seccomp`"),
        ("systemd_with_eperm", "SystemCallFilter=landlock_create_ruleset landlock_add_rule landlock_restrict_self"),
        ("yama_3", "ptrace_scope=3"),
    ],
)
def test_a_hardened_host_is_named_at_the_start_and_by_doctor(one_box, host, remedy):
    one_box.imitate(host)
    one_box.provider = "auto"
    result = one_box.run(SUPERVISED, LISTENING)
    assert (result.returncode, result.stdout) == (125, "") and remedy in result.stderr, repr(result)
    assert_nothing_left(one_box)
    doctor = one_box.pinfold("doctor", "--json")
    report = json.loads(doctor.stdout)
    assert (doctor.returncode, report["auto"]) == (1, None)
    assert remedy in report["providers"]["landlock"]["reason"]
    assert not any(each["available"] for each in report["protections"])


def test_the_advice_for_systemd_is_enough(one_box):
    one_box.imitate("systemd_as_advised")
    one_box.provider = "auto"
    result = one_box.run(SUPERVISED, LISTENING)
    assert (result.output, result.stderr) == ("ran", "")
    one_box.provider = "unshare"
    assert "a seccomp filter forbids mount" in one_box.run(SUPERVISED, LISTENING).stderr


def test_yama_scope_2_needs_a_user_namespace(one_box):
    one_box.imitate("yama_2")
    result = one_box.run(SUPERVISED, LISTENING)
    assert (result.returncode, result.stdout) == (125, "") and "ptrace_scope=1" in result.stderr
    assert_nothing_left(one_box)


def test_doctor_reports_a_host_without_landlock(one_box):
    one_box.imitate("no_landlock")
    available = _providers(one_box)
    assert not any(available[name] for name in ("landlock", "unshare", "bwrap"))
    assert available["subprocess"]


def test_the_injected_probe_takes_effect(one_box):
    one_box.imitate("linux_5_13")
    assert "ABI 1" in one_box.pinfold("doctor").output
