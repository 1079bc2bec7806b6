"""Real libraries give the same results when they are isolated, with no rights, as when they are imported."""

import importlib.util
from pathlib import Path

import pytest

from pinfold import isolate

pytestmark = pytest.mark.kernel

JOBS = Path(__file__).with_name("library_jobs.py")
_spec = importlib.util.spec_from_file_location("library_jobs", JOBS)
_spec.loader.exec_module(jobs := importlib.util.module_from_spec(_spec))


@pytest.mark.parametrize(
    "name", [name if name in ("yaml", "PIL") else pytest.param(name, marks=pytest.mark.slow) for name in jobs.LIBRARIES]
)
def test_a_library_gives_its_usual_results(name, tmp_path):
    expected = jobs.results_when_imported(name, tmp_path / "file")
    assert list(jobs.LIBRARIES[name][0](isolate(name, timeout=30), tmp_path / "file")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.LIBRARIES)
def test_a_program_needs_no_change_for_the_rule(project, name):
    rules = f"isolate={name}\npython-import=@stdlib, numpy\nexpose-rw=./file"
    isolated = project.run(JOBS.read_text(), rules, args=[name])
    plain = project.python("main.py", name)
    assert (isolated.output, isolated.stderr, plain.stderr) == (plain.output, "pinfold\n", "builtins\n")
