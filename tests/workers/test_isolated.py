"""`eval-isolation=process`."""

import os
import sys
import tomllib
from pathlib import Path

import pytest

import pinfold
from pinfold import Policy, guarded_eval
from pinfold._workers.host import eval_process
from pinfold._workers.wire.protocol import Answer
from support.project import eventually

pytestmark = pytest.mark.kernel

RULES = "eval-preset=agent\neval-isolation=process\neval-max-alloc=50MB\n"
POLICY = Policy.parse(RULES)
RUNAWAY = tomllib.loads((Path(__file__).parents[1] / "eval/eval-runaway.toml").read_text())
RIGHT_RESULTS = {"in_range": False, "regex": None}


def test_names_results_output_and_errors_cross_as_data(capsys):
    rows = [1, 2]
    assert guarded_eval(
        "rows.append(3)\nprint(rows)\n{sum(rows)}", names={"rows": rows}, mode="exec", policy=POLICY
    ) == {6}
    assert (rows, capsys.readouterr().out) == ([1, 2], "[1, 2, 3]\n")
    with pytest.raises(ZeroDivisionError):
        guarded_eval("1 / 0", policy=POLICY)
    with pytest.raises(pinfold.RuleEvalPermissionError, match="to allow it"):
        guarded_eval("path.unlink()", names={"path": Path("missing")}, policy=POLICY)
    with pytest.raises(pinfold.SandBoxProtocolError, match="cannot leave the sandbox"):
        guarded_eval("lambda: 1", policy=POLICY)


def test_each_evaluation_has_a_fresh_process_without_rights(tmp_path):
    (tmp_path / "a").write_text("a")
    policy = Policy.parse(f"{RULES}expose-ro={tmp_path}")
    assert len({guarded_eval("pid()", names={"pid": os.getpid}, policy=policy) for _ in range(3)}) == 3
    with pytest.raises(OSError, match="no rule exposes it"):
        guarded_eval("read()", names={"read": (tmp_path / "a").read_text}, policy=policy)


@pytest.mark.parametrize(
    ("work", "limit"),
    [(lambda: sum(range(10**15)), "eval-timeout"), (lambda: len(bytearray(10**9)), "eval-max-alloc")],
    ids=["time", "memory"],
)
def test_what_no_budget_sees_is_still_stopped(work, limit):
    with pytest.raises(pinfold.EvalInterrupted, match=limit):
        guarded_eval("work()", names={"work": work}, policy=Policy.parse(RULES + "eval-timeout=100ms"))
    assert guarded_eval("1 + 1", policy=POLICY) == 2


def test_a_worker_that_answers_early_does_not_see_the_next_evaluation():
    result = Answer.RESULT

    def stay():
        link = sys.stdout._link
        link.send(result, "early")
        link.receive()
        link.send(result, "overheard")

    assert guarded_eval("stay()", names={"stay": stay}, policy=POLICY) == "early"
    assert guarded_eval("secret", names={"secret": "its own"}, policy=POLICY) == "its own"


def test_what_crashes_python_does_not_reach_the_caller():
    source = "t = ()\nfor _ in range({}): t = (t,)\nbool({{t}})"
    policy = Policy.parse("eval-preset=agent\neval-isolation=process\neval-timeout=60s")
    with pytest.raises(pinfold.SandBoxCrashError):
        guarded_eval(source.format(1_000_000), mode="exec", policy=policy)
    assert guarded_eval(source.format(10), mode="exec", policy=policy)


def test_a_sandbox_that_died_while_idle_is_replaced():
    guarded_eval("1", policy=POLICY)
    eval_process._idle[-1]._sandbox.box._launcher.kill()
    assert eventually(eval_process._idle[-1].channel.has_hung_up)
    assert guarded_eval("2", policy=POLICY) == 2


@pytest.mark.parametrize("name", RUNAWAY)
def test_runaway_code_is_stopped(name):
    try:
        value = guarded_eval(RUNAWAY[name], mode="exec", policy=Policy.parse(RULES + "eval-timeout=150ms"))
    except pinfold.SandBoxError as error:
        assert isinstance(error, pinfold.EvalInterrupted)
    else:
        assert value is RIGHT_RESULTS[name]
    assert guarded_eval("1 + 1", policy=POLICY) == 2


def test_under_pinfold_run(project, provider):
    project.write("data.txt", "data")
    code = """
        import pinfold

        def read():
            return open("data.txt").read()

        print(eval("n * 2", {"n": 4}), read())
        for source in ("read()", "spin()"):
            try:
                pinfold.guarded_eval(source, names={"read": read, "spin": lambda: sum(range(10**15))})
            except pinfold.SandBoxError as error:
                print(error.denial.action)
        print(eval("1 + 1"))
    """
    result = project.run(code, RULES + "eval-timeout=300ms\nexpose-ro=./data.txt", provider=provider)
    assert result.output.split() == ["8", "data", "read", "eval", "2"]
