import json
from types import SimpleNamespace

import pytest

from pinfold._cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a review command in this process, in an empty folder."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path.resolve() / "home"))

    def run(*arguments):
        try:
            status = main(list(arguments))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=json.loads(out) if "--json" in arguments else None)

    return run
