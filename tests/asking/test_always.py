"""The answer "always" adds the rule to the policy file, and changes nothing else."""

import os

import pytest

from pinfold import Policy, SandBoxError
from pinfold._learn.policy_file import add_granted_rule

FILES = "# Files. expose-ro=PATH reads, expose-rw=PATH also writes, ignore=GLOB hides."
PROGRAMS = "# Programs that may be started. They inherit the sandbox."
GRANTED = "    # granted at the prompt"
READ_A = "print(open('a.txt').read())"


@pytest.fixture
def grant(project, monkeypatch):
    monkeypatch.chdir(project.folder)

    def grant(line, name=".py-sandboxes"):
        policy = Policy.parse(line)
        add_granted_rule(str(project / name), os.path.realpath(name), policy.rules[0], policy)

    return grant


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "codec"), [("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in ("8", "16-le", "16-be"))])
def test_the_file_keeps_its_encoding_and_line_endings(project, grant, mark, codec, newline):
    old = f"{mark}# caf\xe9\x0c\u2028{newline}exec=sort"
    (project / ".py-sandboxes").write_bytes(old.encode(codec))
    grant('expose-ro="./\xe9 #"')
    expected = newline.join([old, "", FILES, f'expose-ro="./\xe9 #"{GRANTED}', ""])
    assert (project / ".py-sandboxes").read_bytes() == expected.encode(codec)
    assert Policy.load(".py-sandboxes").rules_for("expose-ro")[0].value == str(project / "\xe9 #")


def test_each_rule_joins_its_section_and_writing_replaces_an_earlier_answers_reading(project, grant):
    project.write(".py-sandboxes", "expose-ro=./mine\n")
    for line in ("expose-ro=./a", "exec=cat", "expose-ro=./ab", "exec=sort", "expose-rw=./a", "expose-rw=./mine"):
        grant(line)
    assert (project / ".py-sandboxes").read_text().replace(GRANTED, "").splitlines() == [
        *("expose-ro=./mine", "", FILES, "expose-ro=./ab", "expose-rw=./a", "expose-rw=./mine"),
        *("", PROGRAMS, "exec=cat", "exec=sort"),
    ]


def test_an_included_file_is_left_alone_and_its_rules_are_not_repeated(project, grant):
    included = project.write("shared.policy", "exec=cat\n")
    main = project.write("real.policy", 'include "shared.policy"\n')
    main.chmod(0o640)
    (project / ".py-sandboxes").symlink_to(main)
    grant("exec=cat")
    grant("exec=sort")
    assert main.read_text() == f'include "shared.policy"\n\n{PROGRAMS}\nexec=sort{GRANTED}\n'
    assert (included.read_text(), main.stat().st_mode & 0o777) == ("exec=cat\n", 0o640)


def test_a_policy_that_is_kept_elsewhere_gets_the_path_that_learning_writes(project, grant):
    project.write("a.txt")
    project.write("conf/asked")
    grant("expose-ro=./a.txt", "conf/asked")
    project.pinfold("learn", "--os-sandbox=subprocess", "--policy", "conf/learned", "-c", READ_A)
    for name in ("asked", "learned"):
        assert "\nexpose-ro=${POLICY_DIR}/../a.txt " in (project / "conf" / name).read_text()


@pytest.mark.parametrize("text", ["learn=false\n", "no rule\n"])
def test_a_file_that_has_become_locked_or_invalid_is_not_changed(project, grant, text):
    path = project.write(".py-sandboxes", text)
    with pytest.raises(SandBoxError):
        grant("exec=cat")
    assert path.read_text() == text


@pytest.mark.kernel
def test_a_new_file_keeps_what_the_built_in_policy_allowed(project, start):
    project.write("a.txt", "text of a")
    assert start(*project.command, "exec", "--ask", "cat", "a.txt").finish("a") == 0
    result = project.pinfold("exec", "cat", "a.txt")
    assert (result.output, result.stderr) == ("text of a", "")
    assert project.pinfold("run", "-c", f"import json; {READ_A}").output == "text of a"


@pytest.mark.kernel
def test_a_policy_from_a_pipe_cannot_keep_the_rule_and_the_run_goes_on(project, start):
    project.write("a.txt", "text of a")
    os.mkfifo(project / "pipe")
    run = start(*project.command, "exec", "--ask", "--policy", "pipe", "cat", "a.txt")
    (project / "pipe").write_text("ignore=.env")
    assert (run.finish("a"), run.printed) == (0, ["text of a"])
    assert "it is not a regular file; it holds for this run" in run.text and (project / "pipe").is_fifo()


@pytest.mark.slow
def test_the_new_policy_file_is_as_protected_as_the_old(project, ask, provider):
    code = """
        import os
        open("../outside", "w").close()
        for change in (lambda p: open(p, "a"), lambda p: os.truncate(p, 0), lambda p: os.rename(p, "moved")):
            for path in ("a.txt", ".py-sandboxes"):
                try:
                    change(path)
                    print("changed")
                except OSError:
                    print("refused")
    """
    project.write("../outside")
    run = ask(code, "py-sandbox=false\nexpose-rw=.\nexpose-ro=../outside", provider=provider)
    assert run.finish("a") == 0 and run.printed[-6:] == ["changed", "refused"] * 3
    assert GRANTED in (project / ".py-sandboxes").read_text()
