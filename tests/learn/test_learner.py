"""The learner alone, fed with events. Nothing here touches the paths or hosts that the events name."""

import os
from pathlib import Path

import pytest

from pinfold import Denial, Policy, SandBoxError
from pinfold._events import Event
from pinfold._facts.file_grants import file_rules
from pinfold._learn.learner import Learner


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder.parent / "home"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return folder


def start():
    policy = Policy.parse("").for_learning()
    return Learner("policy", policy, file_rules(policy))


def learned(*events):
    """The rules that these events add."""
    before = set(Policy.load("policy").rules) if os.path.exists("policy") else set()
    learner = start()
    for event in events:
        learner.observe(event)
    learner.close(True)
    return [rule.text for rule in Policy.load("policy").rules if rule not in before]


def kernel(action, target, detail="", given=""):
    return Event(action, target, "tool", detail=detail, layer="kernel", given=given)


def touched(action, *names, detail=""):
    paths = [Path(os.path.abspath(os.path.expanduser(name))) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return [kernel(action, str(path), detail) for path in paths]


def numbered(pattern, count):
    return [pattern.format(index) for index in range(count)]


def test_few_files_stay_single_and_many_become_their_folder():
    events = touched(
        "read", *numbered("few/{}", 2), *numbered("many/{}", 5), *numbered("deep/{}/a", 5), *numbered("{}", 2)
    )
    assert learned(*events) == [f"expose-ro=./{name}" for name in ("0", "1", "deep", "few/0", "few/1", "many")]


def test_a_folder_is_not_granted_over_a_secret_or_a_read_only_rule():
    Path("policy").write_text("expose-ro=./out/keep\n")
    touched("read", "config/.env")
    found = learned(*touched("read", *numbered("config/{}", 5)), *touched("write", *numbered("out/{}", 5)))
    assert found == numbered("expose-ro=./config/{}", 5) + numbered("expose-rw=./out/{}", 5)


@pytest.mark.parametrize("broad", ["/", "/etc", "/tmp", "/proc", "/dev", "~", "~/.config"])
def test_a_broad_folder_is_never_granted(broad, capsys):
    path = os.path.expanduser(broad)
    events = [kernel(action, os.path.join(path, f"stand-in-{i}")) for i in range(30) for action in ("read", "write")]
    learned(
        kernel("list", path), kernel("write", path), kernel("write", os.path.join(path, "tmpab12"), "create"), *events
    )
    assert path not in [rule.value for rule in Policy.load("policy").rules]
    assert f"{broad}, which is too wide to grant" in capsys.readouterr().err


def test_names_that_change_give_way_to_their_folder():
    events = touched("write", "state/file", "logs/run-2030-01-02.log", "app.db", detail="create")
    events += [kernel("write", os.path.abspath(name), "create") for name in ("state/tmpx8f2k", "app.db-journal")]
    assert learned(*events) == [f"expose-rw=./{name}" for name in ("app.db", "app.db-journal", "logs", "state")]


def test_a_rotated_log_gives_way_to_its_directory():
    touched("read", "logs/other.txt")
    assert learned(*touched("write", "logs/app.log", "logs/app.log.1", detail="create")) == ["expose-rw=./logs"]


def test_a_variable_that_another_programs_script_mentions_is_forwarded(monkeypatch):
    monkeypatch.setenv("SHOP_REGION", "north")
    monkeypatch.setenv("SHOP_OTHER", "x")
    Path("server.js").write_text("console.log(process.env.SHOP_REGION)")
    Path("data.txt").write_text("SHOP_OTHER")
    found = learned(*touched("read", "server.js", "data.txt"))
    assert [rule for rule in found if rule.startswith("env=")] == ["env=SHOP_REGION=${SHOP_REGION}"]


def test_the_files_of_a_control_group_give_way_to_all_groups():
    events = [kernel("read", f"/sys/fs/cgroup/user.slice/session-7.scope/{name}") for name in ("cpu.max", "memory.max")]
    assert learned(*events) == ["expose-ro=/sys/fs/cgroup"]


def test_a_link_in_a_broad_folder_is_not_granted(capsys):
    assert learned(kernel("write", "/tmp/stand-in-link", "link")) == []
    assert "made links in /tmp, which is too wide to grant" in capsys.readouterr().err


def test_a_high_udp_port_stays_a_number_unless_the_run_serves_udp():
    assert learned(kernel("connect", "udp|127.0.0.1|40000")) == ["net=ALLOW|udp|127.0.0.1|40000|OUT"]


@pytest.mark.parametrize(("path", "is_risky"), [("/proc/filesystems", False), ("/proc/cmdline", True)])
def test_only_plain_facts_in_proc_go_unmarked(path, is_risky):
    assert learned(kernel("read", path)) == [f"expose-ro={path}"]
    assert ("RISKY" in Path("policy").read_text()) == is_risky


def test_the_project_is_opened_only_for_names_that_cannot_be_known():
    assert learned(kernel("write", os.path.abspath("work.txt"), "create")) == ["expose-rw=./work.txt"]
    assert learned(kernel("write", os.path.abspath("tmpabcdefgh"), "create")) == ["expose-rw=."]
    assert "RISKY" in Path("policy").read_text()


def test_a_path_in_the_home_folder_brings_home_along():
    assert learned(*touched("read", "~/.toolrc")) == ["env=HOME=${HOME}", "expose-ro=~/.toolrc"]


def test_a_path_behind_a_link_of_the_project_keeps_that_name():
    events = touched("read", "../disk/a")
    Path("data").symlink_to("../disk")
    assert learned(*events) == ["expose-ro=./data/a"]


def opened(*names):
    return [kernel("read", os.path.realpath(name), given=str(name)) for name in names]


def test_a_path_is_written_through_the_links_that_the_program_took():
    touched("read", "releases/7/app.ini", *numbered("releases/7/pages/{}", 5))
    Path("current").symlink_to("releases/7")
    found = learned(*opened("current/app.ini", *numbered("current/pages/{}", 5)))
    assert found == ["expose-ro=./current/app.ini", "expose-ro=./current/pages"]


def test_a_spelling_that_leads_elsewhere_is_not_believed():
    events = touched("read", "a")
    touched("read", "secret")
    assert learned(Event("read", events[0].target, given="secret"), *events) == ["expose-ro=./a"]


def test_only_a_path_that_does_not_depend_on_the_working_directory_is_tied_to_the_policy(folder):
    touched("read", "relative", "a b/absolute", "both", "repo/inside")
    events = opened("relative", folder / "a b/absolute", "both", folder / "both")
    events += [kernel("look", f"{folder}/repo", "chdir", f"{folder}/repo")]
    events += [kernel("read", f"{folder}/repo/inside", given="inside")]
    assert learned(*events) == [
        'expose-ro="${POLICY_DIR}/a b/absolute"',
        "expose-ro=./both",
        "expose-ro=./relative",
        "expose-ro=${POLICY_DIR}/repo/inside",
    ]


def test_a_policy_in_another_directory_names_paths_from_its_own(folder):
    events = touched("read", "conf/near", "data/far", "~/.toolrc", "../apart/file")
    policy = Policy.parse("").for_learning()
    learner = Learner("conf/policy", policy, file_rules(policy))
    for event in events:
        learner.observe(event)
    learner.close(True)
    assert [rule.text for rule in Policy.load("conf/policy").rules_for("expose-ro")] == [
        f"expose-ro={folder.parent}/apart/file",
        "expose-ro=~/.toolrc",
        "expose-ro=${POLICY_DIR}/near",
        "expose-ro=${POLICY_DIR}/../data/far",
    ]


@pytest.mark.parametrize(
    "target", ["udp|192.0.2.53|53", "tcp|127.0.0.53|53", "tcp|2001:db8::53|853", "udp|224.0.0.251|5353"]
)
def test_a_name_server_is_never_granted(target, capsys):
    found = learned(kernel("connect", target), kernel("connect", "tcp|192.0.2.53|443"))
    assert found == ["net=ALLOW|tcp|192.0.2.53|443|OUT"]
    assert "asked the name server" in capsys.readouterr().err


def test_names_are_written_in_place_of_addresses():
    found = learned(
        kernel("lookup", "api.example.com"),
        kernel("connect", "tcp|192.0.2.1|443", "api.example.com"),
        kernel("connect", "tcp|2001:db8::1|80", "api.example.com"),
        kernel("connect", "udp|::ffff:192.0.2.7|123"),
        kernel("lookup", "unused.example.com"),
    )
    assert found == [
        "net=ALLOW|tcp|api.example.com|80,443|OUT",
        "net=ALLOW|udp|192.0.2.7|123|OUT",
        "net=ALLOW|tcp|unused.example.com|0|OUT",
    ]


def test_eval_limits_take_the_largest_value_and_never_contradict_the_file(capsys):
    Path("policy").write_text("eval-timeout=1s\n")
    lines = (
        "eval-max-nodes=9000",
        "eval-max-nodes=20000",
        "eval-timeout=4s",
        "eval-namespace=adaptive",
        "eval-namespace:p=adaptive",
    )
    assert learned(*(Event("eval", line) for line in lines)) == ["eval-max-nodes=20000", "eval-namespace:p=adaptive"]
    assert "the run needed eval-timeout=4s" in capsys.readouterr().err


def test_a_need_for_the_callers_variables_is_written_and_marked():
    events = [Event("eval", f"eval-namespace={name}") for name in ("adaptive", "caller")]
    assert learned(*events) == ["eval-namespace=caller"]
    assert "RISKY" in Path("policy").read_text()


def test_a_report_cannot_become_another_rule(monkeypatch):
    monkeypatch.setenv("*", "x")
    forged = [
        *(Event("import", name) for name in ("*", "@stdlib", "a, b", "a\nexpose-rw=/", "${HOME}")),
        *(Event("call", name) for name in ("*", "native", "os.system, *")),
        *(
            Event("eval", line)
            for line in (
                "expose-rw=/",
                "eval-call=*",
                "eval-preset=agent",
                "eval-call=a\nexec=sh",
            )
        ),
        *(kernel("connect", target) for target in ("tcp|*|80", "*|::1|80", "tcp|::1|*", "tcp|::1|99999", "")),
        kernel("lookup", "*.example.com"),
        Event("env", "*"),
        Event("read", "/stand-in"),
        Event("import", "os", denial=Denial("import", "os", "no")),
    ]
    assert learned(*forged, Event("import", "json", who="a\nexpose-rw=/\rexec=sh\udcff")) == ["python-import=json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_learning_again_keeps_every_byte_and_adds_only_what_is_new(encoding):
    mine = "# café  \r\n  PYTHON-IMPORT = json # mine\r\nexpose-ro=./data".encode(encoding)
    Path("real").write_bytes(mine)
    Path("real").chmod(0o640)
    Path("policy").symlink_to("real")
    events = [Event("import", "json.decoder"), Event("import", "os"), *touched("read", "data/a")]
    assert learned(*events) == ["python-import=os"]
    once = Path("real").read_bytes()
    assert once.startswith(mine) and "\n" not in once.decode(encoding).replace("\r\n", "")
    assert Path("real").stat().st_mode & 0o777 == 0o640
    assert (learned(*events), Path("real").read_bytes()) == ([], once)


def test_a_policy_that_broke_during_the_run_is_left_alone_and_the_rules_are_printed(capsys):
    learner = start()
    learner.observe(Event("import", "json"))
    Path("policy").write_text("half an edit")
    with pytest.raises(SandBoxError, match="nothing was added"):
        learner.close(True)
    assert Path("policy").read_text() == "half an edit"
    assert "python-import=json" in capsys.readouterr().err


def test_a_failed_write_loses_nothing(monkeypatch, capsys):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Path("policy").write_text("# mine\n")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SandBoxError, match="nothing was added"):
        learned(Event("import", "json"))
    assert (os.listdir(), Path("policy").read_text()) == (["policy"], "# mine\n")
    assert "No space left on device; the run needed these rules" in capsys.readouterr().err
