"""A program gets pseudo-terminals of its own with no rule, and none of the host's."""

import json
import os
import sys

import pytest

OWN = """
    import os, pty, time

    master, terminal = os.openpty()
    again = os.open(os.ttyname(terminal), os.O_RDWR | os.O_NOCTTY)
    os.write(master, b"typed\\n")
    assert os.read(again, 100) == b"typed\\n"
    os.close(master)
    assert os.read(terminal, 100) == b"", "nobody else holds the master, so closing it hangs up"

    child, master = pty.fork()
    if child == 0:
        job = os.fork()
        if job == 0:
            time.sleep(60)
        os.setpgid(job, job)
        os.tcsetpgrp(0, job)
        os._exit(0 if os.tcgetpgrp(os.open("/dev/tty", os.O_RDWR)) == job else 1)
    assert os.waitpid(child, 0)[1] == 0
    print("worked")
"""
ATTEMPTS = """
    import os

    def attempt(action):
        try:
            action()
        except OSError:
            return "refused"
        return "done"

    master, terminal = os.openpty()
    print(os.ttyname(terminal), flush=True)
    os.close(master), os.close(terminal)
    name = input()
    print(*[attempt(lambda: os.open(name, flags | os.O_NOCTTY)) for flags in (os.O_RDWR, os.O_RDONLY, os.O_WRONLY)])
    print(attempt(lambda: os.chmod(name, 0o620)), attempt(lambda: os.listdir("/dev/pts")))
"""


def test_a_private_terminal_works_with_no_rule(box):
    assert box.run(OWN).output == "worked"


def test_a_terminal_of_the_host_stays_closed_even_under_a_number_that_the_program_had(box):
    assert _attempts_on_our_terminal(box, box.launch(ATTEMPTS)) == ["refused"] * 5


def test_without_pinfold_that_terminal_opens(project):
    process = project.start([sys.executable, project.write("main.py", ATTEMPTS)])
    assert _attempts_on_our_terminal(project, process) == ["done"] * 5


def _attempts_on_our_terminal(box, process):
    former = process.stdout.readline().strip()
    # The kernel gives out the lowest free number. Tests that run beside this one may take it first.
    pairs = [os.openpty() for _ in range(8)]
    names = [os.ttyname(terminal) for _, terminal in pairs]
    try:
        result = box.finish(process, input=(former if former in names else names[0]) + "\n")
    finally:
        for descriptor in sum(pairs, ()):
            os.close(descriptor)
    return result.output.split()


@pytest.mark.kernel
def test_terminals_are_counted_and_a_closed_one_is_free_again(one_box):
    code = """
        import os
        for _ in range(100):
            list(map(os.close, os.openpty()))
        held = []
        try:
            while len(held) < 100:
                held.append(os.open("/dev/ptmx", os.O_RDWR))
        except OSError as error:
            print(len(held), error.strerror)
    """
    assert one_box.run(code).output == "64 No space left on device"


def test_pexpect_drives_a_shell_and_nothing_is_logged_or_learned_for_the_terminal(project, any_provider):
    code = """
        import os, pexpect
        os.close(os.open("/dev/ptmx", os.O_RDWR))
        shell = pexpect.spawn("sh", ["-c", "read name; test -t 0 && echo hello $name"], encoding="utf-8")
        shell.sendline("you")
        shell.expect("hello you")
        print(shell.wait())
    """
    project.prepare(code, "", provider=any_provider)
    assert project.pinfold("learn", "main.py").output == "0"
    assert "/dev" not in (project / ".py-sandboxes").read_text()
    assert project.pinfold("run", "--audit-log", "log", "main.py").output == "0"
    records = map(json.loads, (project / "log").read_text().splitlines())
    assert [record for record in records if "/dev" in record.get("target", "")] == []


@pytest.mark.kernel
def test_a_terminal_counts_while_either_end_is_open(one_box):
    """The host gets a terminal's number back only when both ends are closed."""
    code = """
        import os
        held = []
        try:
            while len(held) < 100:
                master, terminal = os.openpty()
                os.close(master)
                held.append(terminal)
        except OSError as error:
            print(len(held), error.strerror)
        list(map(os.close, held))
        print(len([os.openpty() for _ in range(60)]))
    """
    refusal, again = one_box.run(code).output.splitlines()
    count, _, cause = refusal.partition(" ")
    # Tests that run beside this one may free a few lower numbers meanwhile.
    assert (64 <= int(count) < 90, cause, again) == (True, "No space left on device", "60")
