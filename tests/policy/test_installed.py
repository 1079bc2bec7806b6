import pytest

import pinfold
from pinfold._cli import main


@pytest.mark.kernel
@pytest.mark.parametrize(("group", "sees_settings"), [("*", True), ("@installed", False)])
def test_installed_leaves_out_the_applications_own_modules(folder, monkeypatch, group, sees_settings):
    (folder / "settings.py").write_text("KEY = 'stand-in'")
    monkeypatch.syspath_prepend(folder)
    with pinfold.Interpreter(pinfold.Policy.parse(f"python-import={group}")) as py:
        assert py.run("import json, msgspec; 1").value == 1
        imported, read = py.run("import settings; settings.KEY"), py.run("open('settings.py').read()")
    assert (imported.value == "stand-in", read.error is None) == (sees_settings, sees_settings)
    assert sees_settings or (imported.denials and read.denials)


def test_the_review_commands_know_it(folder, capsys):
    for name, group in {"all": "*", "installed": "@Installed", "standard": "@stdlib"}.items():
        (folder / name).write_text(f"python-import={group}")
    assert main(["check", "all"]) == 0 and "@installed" in capsys.readouterr().out
    steps = [("standard", "installed"), ("installed", "all"), ("all", "installed"), ("installed", "standard")]
    assert [main(["diff", *step]) for step in steps] == [1, 1, 0, 0]
    assert main(["explain", "--policy", "installed", "import", "msgspec.json"]) == 0
