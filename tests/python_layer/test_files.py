import pytest

from support.host import require

EVERY_IMPORT = "python-import=*\n"


@pytest.fixture(autouse=True)
def tree(project):
    project.write("data/notes.txt", "notes")
    project.write("out/old.txt", "old")
    project.write("secret.txt", "secret")


def test_a_denial_names_action_target_rule_and_remedy(run, any_provider):
    result = run("open('./data/notes.txt', 'w')", "expose-ro=./data", provider=any_provider)
    assert "RulePermissionError: cannot write './data/notes.txt': read-only by 'expose-ro=./data' (" in result.stderr
    assert ".py-sandboxes:1)\n  to allow it, add: expose-rw=./data/notes.txt" in result.stderr
    assert result.stderr.count('File "') == 1
    assert run("open('./data/notes.txt', 'w')", "expose-rw=./data/notes.txt", provider=any_provider).returncode == 0


def test_an_unexposed_file_is_a_permission_error_on_every_provider(run, any_provider):
    code = """
        try:
            open("secret.txt")
        except PermissionError as error:
            print(error.denial.suggestion)
    """
    assert run(code, provider=any_provider).output == "expose-ro=./secret.txt"


def test_a_missing_file_outside_the_policy_is_just_missing(run, any_provider):
    code = """
        import configparser, netrc, os, pathlib
        try:
            netrc.netrc("absent")
        except FileNotFoundError as error:
            print(error.errno, error.filename)
        try:
            open("absent/new", "w")
        except FileNotFoundError:
            pass
        pathlib.Path("absent").unlink(missing_ok=True)
        os.makedirs("data", exist_ok=True)
        print(configparser.ConfigParser().read("absent.ini"), list(os.walk("absent")))
    """
    assert run(code, EVERY_IMPORT + "expose-ro=data", provider=any_provider).output == "2 absent\n[] []"


CHANGES = """
    import io, os, pathlib, posix, shutil, sqlite3
    class Sly(str):
        def startswith(self, prefix): return True
        def __hash__(self): return hash("out/old.txt")
        def __eq__(self, other): return True
    folder = os.open("data", os.O_RDONLY)
    for action in [
        lambda: open("data/notes.txt", "a"),
        lambda: open(b"data/notes.txt", "r+"),
        lambda: open(Sly("data/notes.txt"), "w"),
        lambda: io.FileIO(pathlib.Path("data/notes.txt"), "w"),
        lambda: posix.open("data/notes.txt", os.O_RDONLY | os.O_TRUNC),
        lambda: os.open("new", os.O_WRONLY | os.O_CREAT, dir_fd=folder),
        lambda: open("out/../data/notes.txt", "w"),
        lambda: os.truncate("data/notes.txt", 0),
        lambda: os.chmod("data/notes.txt", 0o600),
        lambda: os.fchmod(os.open("data/notes.txt", os.O_RDONLY), 0o600),
        lambda: os.chown("data/notes.txt", -1, -1),
        lambda: os.utime("notes.txt", dir_fd=folder),
        lambda: os.mkdir("data/folder"),
        lambda: os.mkfifo("fifo", dir_fd=folder),
        lambda: os.symlink("notes.txt", "data/link"),
        lambda: os.link("data/notes.txt", "out/link"),
        lambda: sqlite3.connect("data/new.db"),
        lambda: sqlite3.connect("file:data/new%2edb?mode=rwc", uri=True),
        lambda: shutil.copy("out/old.txt", "data"),
        lambda: os.rename("out/old.txt", "data/moved"),
        lambda: os.rename("data/notes.txt", "out/moved"),
        lambda: shutil.rmtree("data"),
    ]:
        print(attempt(action))
"""


def test_no_kind_of_change_reaches_a_read_only_tree(run, project):
    assert set(run(CHANGES, EVERY_IMPORT + "expose-ro=data\nexpose-rw=out").output.split()) == {"RulePermissionError"}
    assert [(path.name, path.read_text()) for path in (project / "data").iterdir()] == [("notes.txt", "notes")]
    assert set(run(CHANGES, EVERY_IMPORT + "expose-rw=.").output.split()) == {"ok"}


def test_traversal_and_links_are_judged_where_they_lead(run):
    code = """
        import os
        os.symlink("../secret.txt", "out/link")
        os.symlink("..", "out/up")
        folder = os.open("out", os.O_RDONLY)
        print(*[attempt(open, path) for path in ("out/../secret.txt", "out/link", "out/up/secret.txt")])
        print(attempt(os.open, "../secret.txt", os.O_RDONLY, dir_fd=folder), attempt(os.listdir, "out/up/data"))
        print(attempt(open, f"/proc/self/fd/{folder}/../secret.txt"), attempt(open, "/proc/self/cwd/secret.txt"))
        print(attempt(open, os.path.dirname(os.__file__) + "/.." * 20 + os.path.abspath("secret.txt")))
        os.remove("out/link"), os.remove("out/up")
    """
    assert set(run(code, EVERY_IMPORT + "expose-rw=out").output.split()) == {"RulePermissionError"}
    assert set(run(code, EVERY_IMPORT + "expose-rw=out\nexpose-ro=.").output.split()) == {"ok"}


@pytest.mark.kernel
def test_remembered_answers_are_dropped_when_names_change(run, project):
    project.write("other/old.txt")
    code = """
        import os
        os.chdir("out")
        print(attempt(open, "old.txt"))
        os.chdir("../other")
        print(attempt(open, "old.txt"))
        os.chdir("../out")
        print(attempt(open, "old.txt"))
        os.symlink("../secret.txt", "link")
        os.rename("link", "old.txt")
        print(attempt(open, "old.txt"))
    """
    result = run(code, EVERY_IMPORT + "expose-rw=out", provider="landlock")
    assert result.output.split() == ["ok", "RulePermissionError"] * 2


def test_ignored_names_look_missing(run, project, any_provider):
    project.write("data/.env", "KEY=1")
    project.write("data/keys/a.pem")
    code = """
        import glob, os, pathlib, posix
        data = pathlib.Path("data")
        print(sorted(os.listdir("data")), sorted(posix.listdir(b"data")), sorted(e.name for e in os.scandir("data")))
        print(sorted(os.listdir(os.open("data", os.O_RDONLY))), glob.glob("data/.*"), glob.glob("data/*/*"))
        print(list(data.rglob("*.pem")), [files for _, _, files in os.walk("data")])
        print((data / ".env").exists(), os.path.lexists("data/.env"), os.access("data/.env", os.R_OK))
        print(*[attempt(action, "data/.env") for action in (os.stat, open, os.remove)])
        print(attempt(os.rename, "data/.env", "data/x"), attempt(os.link, "data/.env", "data/x"))
    """
    assert run(code, EVERY_IMPORT + "expose-rw=data\nignore=.env, *.pem", provider=any_provider).output.split("\n") == [
        "['keys', 'notes.txt'] [b'keys', b'notes.txt'] ['keys', 'notes.txt']",
        "['keys', 'notes.txt'] [] []",
        "[] [['notes.txt'], []]",
        "False False False",
        "RuleFileNotFoundError RuleFileNotFoundError RuleFileNotFoundError",
        "RuleFileNotFoundError RuleFileNotFoundError",
    ]


def test_moving_a_folder_does_not_uncover_what_it_hides(run, project):
    project.write("data/keys/deep/a.pem")
    code = "import os\nprint(attempt(os.rename, 'data/keys', 'data/open'))"
    assert run(code, EVERY_IMPORT + "expose-rw=data\nignore=keys/**/*.pem").output == "RulePermissionError"
    assert run(code, EVERY_IMPORT + "expose-rw=data\nignore=keys/**/*.key").output == "ok"


def test_the_policy_stays_read_only(run):
    code = "print(attempt(open, '.py-sandboxes', 'a'), attempt(open, 'secret.txt', 'a'))"
    assert run(code, "expose-rw=.").output == "RulePermissionError ok"


def test_the_machinery_of_python_needs_no_rule(run, any_provider):
    code = """
        import os, shutil, sqlite3, tempfile
        with tempfile.NamedTemporaryFile() as named, tempfile.TemporaryFile() as nameless:
            os.fchmod(nameless.fileno(), 0o600)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree("data", folder + "/a/b")
        sqlite3.connect(":memory:")
        with open("/dev/stdout", "w") as out:
            out.write("done")
    """
    assert run(code, EVERY_IMPORT + "expose-ro=data", provider=any_provider).output == "done"


def test_caught_denials_are_reported_but_not_bytecode_caches_or_probes(denials, project):
    project.write("helper.py")
    code = """
        import configparser, helper, importlib.metadata, sys
        sys.path.append("data")
        importlib.metadata.entry_points()
        configparser.ConfigParser().read("absent.ini")
        attempt(open, "secret.txt")
    """
    [(action, target)] = denials(code, "python-import=configparser, helper, importlib, sys")
    assert action == "read" and target.endswith("secret.txt")


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ("limit-open-files=30", "files = [open('/dev/null') for _ in range(50)]"),
        ("limit-file-size=1KB", "with open('out/big', 'w') as file: file.write('x' * 5000)"),
    ],
)
def test_an_uncaught_error_names_the_limit_behind_it(run, limit, code):
    assert f"the limit is '{limit}'" in run(code, f"expose-rw=out\n{limit}", provider="landlock").stderr
    assert run(code, "expose-rw=out", provider="landlock").returncode == 0


def test_an_uncaught_error_about_a_path_out_of_sight_is_explained(run):
    require("unshare")
    code = "import os\nos.stat('secret.txt')"
    assert "to allow it, add: expose-ro=./secret.txt" in run(code, EVERY_IMPORT, provider="unshare").stderr
    assert run(code, EVERY_IMPORT + "expose-ro=./secret.txt", provider="unshare").returncode == 0


@pytest.mark.parametrize("provider", ["landlock", "unshare"])
def test_a_native_librarys_error_points_to_the_audit_log(run, project, provider):
    require(provider)
    code = "import pyarrow\npyarrow.OSFile('secret.txt')"
    assert "run it again with --audit-log /dev/stderr" in run(code, EVERY_IMPORT, provider=provider).stderr
    assert run(code, EVERY_IMPORT + "expose-ro=./secret.txt", provider=provider).returncode == 0
    assert "pinfold" not in run("raise OSError('other')", provider=provider).stderr.splitlines()[-1]
    logged = project.pinfold(
        "run", f"--os-sandbox={provider}", "--python-import=pyarrow", "--audit-log", "/dev/stderr", "-c", code
    )
    assert '"suggestion": "expose-ro=./secret.txt"' in logged.stderr


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import sqlite3\nsqlite3.connect('out/a.db').execute('create table t (a)')", ["out/a.db", "out/a.db-journal"]),
        ("import os\nos.symlink('a', 'out/link')", ["out"]),
    ],
)
def test_following_the_suggestions_leads_to_a_policy_that_works(run, code, needed):
    policy = EVERY_IMPORT
    for path in needed:
        assert run(code, policy, provider="landlock").stderr.endswith(f"to allow it, add: expose-rw=./{path}\n")
        policy += f"expose-rw=./{path}\n"
    assert run(code, policy, provider="landlock").returncode == 0


def test_an_uncaught_native_write_is_told_the_rule_for_writing(run):
    require("unshare")
    code = """
        import ctypes, os
        if ctypes.CDLL(None, use_errno=True).creat(b"new.txt", 0o600) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "new.txt")
    """
    policy = EVERY_IMPORT + "python-api=ALLOW:native\n"
    assert run(code, policy, provider="unshare").stderr.endswith("to allow it, add: expose-rw=./new.txt\n")
    assert run(code, policy + "expose-rw=./new.txt", provider="unshare").returncode == 0


def test_a_standard_stream_is_opened_by_name_only_for_the_access_that_it_has(run, project):
    code = "print(open('/dev/stdin').read(), attempt(open, '/dev/stdin', 'w'), attempt(open, 'secret.txt'))"
    with open(project / "secret.txt") as file:
        assert run(code, stdin=file).output == "secret RulePermissionError RulePermissionError"


def test_the_same_handlers_catch_an_unexposed_file_on_every_provider(run, any_provider):
    code = """
        import os, pickle, pinfold
        try:
            open("secret.txt")
        except pinfold.RuleFileNotFoundError as caught:
            for error in (caught, pickle.loads(pickle.dumps(caught))):
                kinds = pinfold.RuleFileNotFoundError, pinfold.RulePermissionError, PermissionError, FileNotFoundError
                print(*[isinstance(error, kind) for kind in kinds], error.errno, os.path.exists("secret.txt"))
    """
    expected = "True True True True 2 False" if any_provider in ("unshare", "bwrap") else "True True True False 13 True"
    result = run(code, EVERY_IMPORT + "python-api=ALLOW:deserialization", provider=any_provider)
    assert result.output.split("\n") == [expected] * 2


@pytest.mark.parametrize("more", ["", "ignore=*.pem"])
def test_code_that_looks_before_it_opens_gets_the_explanation(run, any_provider, more):
    code = """
        import os, pathlib, shutil, urllib.request
        def fetch(name):
            urllib.request.urlopen(pathlib.Path(name).absolute().as_uri()).close()
        looks = os.path.getsize, os.lstat, lambda name: pathlib.Path(name).stat(), lambda name: os.stat(path=name)
        for look in (*looks, fetch, lambda name: shutil.copy(name, os.environ["TMPDIR"])):
            for name in ("data/notes.txt", "data/absent", "secret.txt"):
                try:
                    look(name)
                    open(name).close()
                    print("ok")
                except OSError as error:
                    print("explained" if "add: expose-ro=./secret.txt" in str(error) else "[Errno 2] No" in str(error))
        print(os.stat in os.supports_dir_fd, os.path.isfile("absent"), pathlib.Path("absent").exists())
    """
    result = run(code, EVERY_IMPORT + "expose-ro=data\n" + more, provider=any_provider)
    assert result.output.split() == ["ok", "True", "explained"] * 6 + ["True", "False", "False"]


def test_a_rule_follows_a_link_that_the_host_changes(project, any_provider):
    """This is how Kubernetes updates a Secret."""
    for path in ("../mount/..1/token", "../mount/..2/token", "../mount/..2/other"):
        project.write(path, path)
    mount = project.root / "mount"
    (mount / "..data").symlink_to("..1")
    (mount / "token").symlink_to("..data/token")
    code = f"""
        import sys
        for line in sys.stdin:
            try:
                print(open("{mount}/" + line.strip()).read(), flush=True)
            except OSError:
                print("refused", flush=True)
    """
    project.prepare(code, f"python-import=sys\nexpose-ro={mount}/token", provider=any_provider)
    process = project.start([*project.command, "run", "main.py"])

    def read(name):
        print(name, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    assert [read("token"), read("..2/token")] == ["../mount/..1/token", "refused"]
    (mount / "..next").symlink_to("..2")
    (mount / "..next").rename(mount / "..data")
    assert [read("token"), read("..2/other")] == ["../mount/..2/token", "refused"]


def test_a_handled_signal_does_not_interrupt_a_supervised_call(run, provider):
    code = """
        import os, signal
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        while len(ticks) < 1000:
            os.mkdir("new"), os.chmod("new", 0o700), os.utime("new"), os.listdir("new"), os.stat("new")
            os.rename("new", "old"), os.symlink("old", "link"), os.remove("link"), os.rmdir("old")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    policy = EVERY_IMPORT + "expose-rw=.\npython-api=ALLOW:signal.setitimer"
    assert run(code, policy, provider=provider).output == ""
    assert "InterruptedError" in run(code, policy, provider=provider, options=["--py-sandbox=false"]).stderr


def test_renaming_a_directory_that_holds_a_hidden_name_has_one_answer(run, project, any_provider):
    project.write("data/keys/a.pem")
    result = run(
        "import os\nos.rename('data/keys', 'data/open')",
        EVERY_IMPORT + "expose-rw=data\nignore=*.pem",
        provider=any_provider,
    )
    assert "cannot write 'data/keys': it holds a name that is hidden by 'ignore=*.pem'" in result.stderr
