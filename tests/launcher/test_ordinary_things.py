"""What a program expects of its surroundings, and gets with no rule."""

import os
import pwd

import pytest

from support.host import require
from support.project import PINFOLD

pytestmark = pytest.mark.kernel


def test_process_substitution_is_read_and_written(project, provider):
    project.write("main.py", "import sys; open(sys.argv[2][6:], 'w').write(open(sys.argv[1]).read())")
    line = '"$@" run main.py <(seq 2) --out=>(tac); wait $!; "$@" run <(echo "print(3)"); "$@" exec cat <(echo 4)'
    project.write(".py-sandboxes", f"python-import=sys\nos-sandbox={provider}")
    assert project.execute(["bash", "-c", line, "-", PINFOLD]).output.split() == ["2", "1", "3", "4"]


def test_only_a_pipe_or_file_that_an_argument_names_is_inherited(project):
    code = "import os; print([number for number in range(3, 20) if os.path.exists(f'/proc/self/fd/{number}')])"
    project.write("main.py", code)
    names = " ".join(f"/dev/fd/{number}" for number in (3, 4, 5, 7, 8, 9, 10))
    line = f'"$@" main.py {names} 3<main.py 4<. 6<main.py'
    assert project.execute(["bash", "-c", line, "-", "python"]).output == "[3, 4, 6]"
    assert project.execute(["bash", "-c", line, "-", PINFOLD, "run"]).output == "[3]"


def test_the_user_knows_their_own_account_and_no_other(project, provider):
    code = """
        import getpass, grp, os, pwd
        own = pwd.getpwuid(os.getuid())
        print(getpass.getuser(), own.pw_dir, pwd.getpwnam(own.pw_name) == own, grp.getgrgid(os.getgid()).gr_gid)
        for action in (lambda: pwd.getpwnam("bin"), pwd.getpwall):
            try:
                action()
            except (KeyError, OSError) as error:
                print(error.denial.suggestion)
    """
    require("unshare")
    # The system may know root without /etc/passwd.
    user = pwd.getpwuid(os.getuid() or 1)
    become = [] if os.getuid() else ["unshare", "--map-user=1", "--map-group=1"]
    project.command = [*become, PINFOLD]
    own = f"{user.pw_name} {user.pw_dir} True {os.getgid() or 1}"
    options = [f"--os-sandbox={provider}"]
    assert project.run(code, None, options=options).output == own + "\nexpose-ro=/etc/passwd" * 2
    assert project.run(code, None, options=[*options, "--expose-ro=/etc/passwd"]).output == own
    name = project.pinfold("run", *options, "--py-sandbox=false", "-c", "import getpass; print(getpass.getuser())")
    assert name.output == user.pw_name


def test_the_own_account_is_found_while_open_is_mocked(project):
    code = """
        import os, pwd
        from unittest import mock
        with mock.patch("builtins.open", mock.mock_open(read_data="text")) as opened:
            print(pwd.getpwuid(os.getuid()).pw_name, opened.called)
    """
    assert project.run(code, "python-import=*").output == f"{pwd.getpwuid(os.getuid()).pw_name} False"


def test_a_temporary_directory_that_leads_to_shared_memory_is_passed_over(project, provider):
    (project / "link").symlink_to("/dev/shm")
    for directory in ("/dev/shm", project / "link"):
        command = ["env", f"TMPDIR={directory}", PINFOLD, "run", f"--os-sandbox={provider}", "-c", "print(1)"]
        assert project.execute(command).output == "1"
