"""Fuzz what confined code can write to the supervisor's pipe: python fuzz/guard_reports.py -max_total_time=600

Any bytes are dropped or become events of the Python layer. The audit log stays one JSON object for each denial. The
summary stays short and printable. The learned policy loads, keeps what it had, and cannot be made to
switch a layer off.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._events import MAX_REPORT, Event, decode, encode
    from pinfold._facts.file_grants import file_rules
    from pinfold._learn.audit import AuditLog
    from pinfold._learn.learner import Learner
    from pinfold._learn.summary import Summary
    from pinfold._policy import Policy

ACTIONS = "read list look write exec socket connect listen lookup env import call eval limit shown native".split()
TARGETS = ["{}", "/{}", "FOLDER/{}", "tcp|{}|80", "udp|::1|{}", "eval-{}", "eval-call={}", "os.{}"]
DETAILS = ["", "create", "mkdir", "remove", "link", "import", "{}"]
LEARNABLE = ("expose-", "net", "env", "python-import", "python-api", "exec", "eval-")
EXISTING = "ignore=.env\n"


def lines_of(data: bytes, folder: str) -> list[bytes]:
    """Each line as it is, and as the fields of a well-formed access and denial."""
    lines = data.split(b"\n")[:4]
    for line in [line for line in lines if len(line) >= 3]:
        target = TARGETS[line[1] % len(TARGETS)].replace("FOLDER", folder)
        access = "\t".join([ACTIONS[line[0] % len(ACTIONS)], target, "{}", DETAILS[line[2] % len(DETAILS)], "{}"])
        lines += [form.encode().replace(b"{}", line[3:]) for form in (access, access + "\t{}" * 6)]
    return lines


def check_round_trip(event: Event) -> None:
    line = encode(event)
    assert event.layer == "python" and len(line) <= MAX_REPORT and b"\n" not in line[:-1]
    if 0 < len(line) < MAX_REPORT // 8 and b"..." not in line:  # Longer ones may have been cut.
        assert repr(decode(line[:-1])) == repr(event)


def check_log(events: list[Event], path: Path, policy: Policy) -> None:
    log = AuditLog(str(path), policy)
    for event in events:
        log.observe(event)
    log.close(True)
    records = [json.loads(line) for line in path.read_text("ascii").splitlines()]
    assert [record["layer"] for record in records] == ["python" for event in events if event.denial]


def check_summary(events: list[Event], policy: Policy) -> None:
    summary = Summary(policy)
    for event in events:
        summary.observe(event)
    lines = summary.lines(may_have_missed=True)
    assert len(lines) <= 13 and all(line.isprintable() for line in lines)


def check_learner(events: list[Event], path: Path, policy: Policy, files) -> None:
    path.write_text(EXISTING)
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        learner = Learner(str(path), policy, files)
        for event in events:
            learner.observe(event)
        learner.close(True)
    text = path.read_text()
    assert text.startswith(EXISTING)
    assert all(line.isprintable() for line in (text + messages.getvalue()).split("\n"))
    learned = Policy.load(path)
    assert learned.sources == (str(path),)
    others = {rule.text for rule in learned.rules if not rule.key.startswith(LEARNABLE)}
    assert others - {"os-sandbox=landlock"} == {EXISTING.strip()}


def main(folder: Path) -> None:
    # Without a kernel layer the learner has only these reports to go by, so most of them count. Looks need one.
    alone, with_kernel = (
        Policy(rules=Policy.parse(rules).rules, directory=str(folder)).for_learning()
        for rules in ("os-sandbox=subprocess", "")
    )
    files = file_rules(alone)
    os.fsync = lambda descriptor: None  # Waiting for the disk would take most of the time.

    def one_input(data: bytes) -> None:
        events = list(filter(None, map(decode, lines_of(data, str(folder)))))
        if not events:
            return
        for event in events:
            check_round_trip(event)
        policy = with_kernel if events[-1].action == "look" else alone
        folder.mkdir()  # For each input, because the fuzzer ends without letting us clean up.
        try:
            check_log(events, folder / "audit.jsonl", policy)
            check_summary(events, policy)
            check_learner(events, folder / "learned.policy", policy, files)
        finally:
            shutil.rmtree(folder)

    atheris.Setup([sys.argv[0], "-len_control=0", "-max_len=200", *sys.argv[1:]], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(tempfile.gettempdir()).resolve() / f"fuzz-{os.urandom(8).hex()}")
