def test_a_variable_that_is_not_forwarded_is_an_explained_key_error(run):
    code = "import os\nprint(os.environ['TOKEN'])"
    result = run(code, "python-import=os", env={"TOKEN": "stand-in"})
    assert result.stderr.endswith(
        "KeyError: 'TOKEN'\ncannot read the variable 'TOKEN': no env rule forwards it\n"
        "  to allow it, add: env=TOKEN=${TOKEN}\n"
    )
    assert "pinfold/" not in result.stderr
    assert run(code, "python-import=os\nenv=TOKEN=${TOKEN}", env={"TOKEN": "stand-in"}).output == "stand-in"


def test_no_alias_has_the_secret_or_our_own_variables(run):
    code = """
        import importlib, os, posix, sys
        importlib.reload(os)
        print(os.getenv("TOKEN"), [key for key in posix.environ if key.startswith((b"TOKEN", b"PINFOLD", b"PYTHON"))])
        print([entry for entry in sys.path if "boot" in entry], "stand-in" in open("/proc/self/environ").read())
    """
    result = run(code, "python-import=*\npython-api=ALLOW:introspection", env={"TOKEN": "stand-in"})
    assert result.output == "None []\n[] False"


def test_only_the_programs_own_reads_are_reported(denials):
    code = "import os, shutil\nshutil.get_terminal_size()\nos.getenv('TOKEN')\nos.getenv('UNSET')"
    assert denials(code, "python-import=os, shutil\nenv=UNSET=${UNSET}", env={"TOKEN": "stand-in"}) == [
        ("env", "TOKEN")
    ]


def test_only_variables_that_are_set_and_read_by_name_are_learned(project):
    code = """
        import os
        copies = dict(os.environ), os.environ.copy(), list(os.environb.items()), [os.environ[n] for n in os.environ]
        os.environ["MADE"] = "here"
        os.getenv("WANTED"), os.getenv("UNSET"), os.environ["MADE"]
    """
    project.prepare(code, provider="subprocess")
    assert project.pinfold("learn", "main.py", env={"WANTED": "1", "TOKEN": "2", "MADE": "3"}).returncode == 0
    rules = [
        line.split()[0] for line in (project / ".py-sandboxes").read_text().splitlines() if line.startswith("env=")
    ]
    assert rules == ["env=WANTED=${WANTED}"]
