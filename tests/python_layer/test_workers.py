"""What a worker runs for a user is the program's code, however it arrives."""

import pytest

APPLICATION = """
    import gc, os, pinfold

    def statement():
        import json

    def outcome(error):
        return type(error).__name__ if error else "ok"

    policy = pinfold.Policy.load("worker.policy")
    with pinfold.Executor(policy, max_workers=1) as pool:
        tasks = [(statement,), (lambda: __import__("json") and None,), (os.umask, 0o22), (gc.get_referents, 1)]
        print(*[outcome(pool.submit(*task).exception()) for task in tasks])
    with pinfold.Interpreter(policy) as python:
        result = python.run("def later():\\n    import json\\nlater()")
        print(outcome(result.error), len(result.denials))
"""


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("", ["RuleModuleNotFoundError"] * 2 + ["RuleApiPermissionError"] * 2 + ["RuleModuleNotFoundError", "1"]),
        ("python-import=json\npython-api=ALLOW:*", ["ok", "ok", "ok", "ok", "ok", "0"]),
    ],
)
def test_functions_builtins_and_source_are_judged(project, rules, expected):
    project.write("worker.policy", f"os-sandbox=subprocess\n{rules}")
    project.write("application.py", APPLICATION)
    assert project.python("application.py").output.split() == expected
