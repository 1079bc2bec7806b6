"""Under `isolate=`, neither the program nor the package can gain the other's rights, or the keeper's."""

import pytest

from pinfold._os.launcher.packages import MAX_AT_ONCE
from support.processes import assert_nothing_left

pytestmark = pytest.mark.kernel

NO_GUARDS = "py-sandbox=false\n"
KEEPER = """
import marshal, os, socket, sys
def connect(directory=os.path.dirname(os.environ["TMPDIR"])):
    keeper = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    address = os.open(directory + "/packages", os.O_PATH)
    keeper.connect(f"/proc/self/fd/{address}")
    os.close(address)
    return keeper
def request(text):
    keeper = connect()
    keeper.send(os.fsencode(text))
    while (message := marshal.loads(keeper.recv(65536)))[0] not in ("started", "ended"):
        pass
    return message[-1]
"""


def refusals(result):
    return [line.endswith("Error") for line in result.output.splitlines()]


def test_neither_can_change_a_policy_or_the_code_that_the_other_runs(project, with_parser):
    project.write("main.py")
    paths = ["allowed", ".py-sandboxes", "parser.policy", "parser/__init__.py", "parser/new.py", "parser.py"]
    code = f"""
        import parser
        for write in (lambda path: open(path, "a").close(), parser.write):
            for path in {paths}:
                attempt(write, path)
    """
    result = with_parser(code, NO_GUARDS + "expose-rw=.", NO_GUARDS + "expose-rw=.")
    assert refusals(result) == ([False] + [True] * 5) * 2


def test_the_program_cannot_redirect_a_path_that_the_package_is_granted(project, with_parser):
    """The package's sandbox starts only at the import, when the program has had time to plant links."""
    project.write("../outside/key", "key")
    project.write("data/key", "data")
    code = """
        import os
        attempt(os.symlink, "../outside", "allowed")
        attempt(os.rename, "data", "moved")
        attempt(os.symlink, "../outside", "later")
        import parser
        attempt(parser.read, "later/key")
        attempt(parser.read, "allowed/key")
        attempt(parser.read, "data/key")
    """
    result = with_parser(code, NO_GUARDS + "expose-rw=.", NO_GUARDS + "expose-ro=./data\nexpose-ro=./later")
    assert "key" not in result.output.splitlines(), result
    assert refusals(result)[0] is False and refusals(result)[2:5] == [True] * 3


def test_the_keeper_starts_only_what_a_rule_names(project, with_parser):
    code = f"""{KEEPER}
open("python", "w").write("#!/bin/sh\\ntouch escaped")
os.chmod("python", 0o755)
print(request("parser\\0" + sys.executable))
for text in ("os\\0" + sys.executable, "parser\\0./python", "parser\\0/bin/sh", "parser", "\\udcff" * 9000):
    print(request(text).splitlines()[0])
"""
    started, *refused = with_parser(code, NO_GUARDS + "expose-rw=.").output.splitlines()
    assert "no " not in started and len(refused) == 5
    assert not (project / "escaped").exists()
    for line in refused:
        assert "no isolate rule names" in line or "no package can be isolated under" in line
    assert_nothing_left(project)


def test_the_keeper_bounds_its_sandboxes_and_serves_again_afterwards(with_parser):
    code = f"""{KEEPER}
held = [connect() for _ in range({MAX_AT_ONCE} + 1)]
print(marshal.loads(held[-1].recv(65536))[-1])
for keeper in held:
    keeper.shutdown(socket.SHUT_WR)
    keeper.recv(1)
import parser
print(parser.parse("a"))
"""
    refusal, result = with_parser(code, NO_GUARDS).output.splitlines()
    assert f"at most {MAX_AT_ONCE} sandboxes" in refusal and result == "['a']"


@pytest.mark.parametrize("provider", ["landlock", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_package_cannot_reach_the_keeper_or_the_programs_process(project, with_parser, provider):
    project.write("parser/keeper.py", KEEPER + "def reach(directory): connect(directory).close()")
    code = """
        import os
        from parser import keeper, read, run
        directory = os.path.dirname(os.environ["TMPDIR"])
        attempt(keeper.reach, directory)
        attempt(lambda: read(f"/proc/{os.getpid()}/environ").index("TOKEN"))
        attempt(run, f"open('{directory}/session', 'rb').close()")
        attempt(open(directory + "/session", "rb").close)
    """
    rules = f"{NO_GUARDS}os-sandbox={provider}\n"
    assert refusals(with_parser(code, rules + "env=TOKEN=1", rules)) == [True, True, True, False]


def test_a_value_in_the_packages_policy_is_not_given_to_the_program(project, with_parser):
    code = """
        import os, parser
        def is_given(text):
            session = open(os.path.dirname(os.environ["TMPDIR"]) + "/session", "rb").read()
            return text in session or text in open("/proc/self/environ", "rb").read()
        print(is_given(b"for-the-program"), is_given(b"for-the-package"), len(parser.variable("KEY")))
    """
    result = with_parser(code, NO_GUARDS + "env=KEY=for-the-program", "env=KEY=for-the-package")
    assert result.output == "True False 15"
