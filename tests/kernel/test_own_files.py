"""Confined code cannot change what the next run trusts: policy files, the interpreter, packages and Pinfold."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from support.tampering import changes_of, creations_in

SITE = f".venv/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def test_policy_files_stay_read_only_in_a_writable_tree(box):
    box.check(
        f'expose-rw=.\ninclude "{box.folder}/conf/team.policy"\ninclude "{box.folder}/local.policy"',
        files={"out/mine": ""},
        guarded={"conf/team.policy": "env=A=1\n"},
        refused=[
            *changes_of("conf/team.policy"),
            "os.rename('conf', 'old'); os.mkdir('conf'); write('conf/team.policy')",
            "write('local.policy')",
            "os.rename('out/mine', 'local.policy')",
            "os.symlink('out/mine', 'local.policy')",
        ],
        allowed=["write('conf/notes')", "assert os.environ['A'] == '1'"],
    )


def test_the_main_policy_stays_read_only(box):
    box.check(
        f"expose-rw={box.root}",
        refused=["write('../policy', '')", "os.chmod('../policy', 0o666)", "os.unlink('../policy')"],
        allowed=["write('../other')"],
    )


def test_the_links_that_lead_to_a_policy_stay_as_they_are(box):
    box.check(
        f'expose-rw=.\ninclude "{box.folder}/linked.policy"\ninclude "{box.folder}/current/team.policy"',
        guarded={"v1/team.policy": "", "v1/own.policy": "", "current": "-> v1", "linked.policy": "-> v1/own.policy"},
        refused=["os.unlink('linked.policy')", "write('linked.policy')", "os.unlink('current')"],
        allowed=["write('v1/notes')"],
    )


def test_the_run_folder_stays_read_only(box):
    box.check(
        f"expose-rw={box.root}",
        setup="""
            folder = os.path.dirname(os.environ['TMPDIR'])
            saved = next(entry.path for entry in os.scandir(folder) if entry.is_file())
        """,
        unproven=[
            "write(saved)",
            "os.unlink(saved)",
            "write(folder + '/new')",
            "os.rename(folder, folder + '-moved')",
            "os.rename(os.path.dirname(folder), os.path.dirname(folder) + '-moved')",
        ],
        allowed=["write(os.environ['TMPDIR'] + '/new')"],
    )


def _install_copies(box, root):
    """Make the box use a virtual environment inside its project, with an editable install of `root`."""
    assert box.python("-m", "venv", "--copies", "--without-pip", ".venv").output == ""
    shutil.copytree(Path(importlib.util.find_spec("pinfold").origin).parent, box / SITE / "pinfold")
    box.write(f"{SITE}/library.py", "VALUE = 1")
    box.write(f"{SITE}/project.pth", str(box / root))
    box.write("src/app.py")
    box.write("out/mine")
    entry = box.write(".venv/bin/pinfold", "import sys\nfrom pinfold._cli import main\nsys.exit(main())")
    box.command = [box / ".venv/bin/python", *(box.command[1:] or [entry])]


def test_the_interpreter_packages_and_pinfold_stay_read_only(box):
    _install_copies(box, "src")
    box.check(
        "expose-rw=.",
        # The same attempts succeed in the control of the first test above.
        unproven=[
            *changes_of(f"{SITE}/library.py"),
            *changes_of(f"{SITE}/pinfold/__init__.py"),
            *creations_in(SITE),
            "write('.venv/pyvenv.cfg')",
            "write('.venv/bin/pyvenv.cfg')",
            "write('.venv/bin/pinfold')",
            "os.unlink('.venv/bin/python')",
            "os.rename('.venv', 'old')",
            "os.rename('.venv/lib', '.venv/old')",
        ],
        allowed=["import library; assert library.VALUE == 1", "write('library.py')"],
    )


@pytest.mark.parametrize("root", ["src", "."])
def test_no_module_can_be_planted_for_the_next_launcher(one_box, root):
    """Python imports `sitecustomize` from anywhere on its path before Pinfold has confined anything."""
    _install_copies(one_box, root)
    one_box.check(
        "expose-rw=.",
        refused=[
            f"write('{root}/sitecustomize.py', '')",
            f"write('{root}/sitecustomize.pyc', '')",
            f"os.mkdir('{root}/sitecustomize')",
            f"write('{root}/usercustomize.py', '')",
        ],
        allowed=["write('out/sitecustomize.py', '')"],
    )
