"""Fuzz the requests for a question that confined code sends: python fuzz/questions.py -max_total_time=600

Any text is refused as invalid, or is an operation that can be decided. The rule that its refusal suggests, which the
user would be asked about, is one line that adds one rule, with no wildcard. No file and no name is looked up.
"""

import os
import sys

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._policy import Policy
    from pinfold._policy.decisions import Deny, Rules, questions
    from pinfold._policy.decisions import file_operations as files
    from pinfold._policy.decisions import network_operations as network
    from pinfold._policy.decisions.files import FileRules, Grant
    from pinfold._policy.language import call_table, keys, net_rules  # noqa: F401
    from pinfold._policy.language.syntax import Mistake

POLICY = Policy.parse("ignore=*.key\nnet=ALLOW|udp|a.test|9|OUT\nnet=DENY|*|b.test|*|*")
GRANTS = [Grant("/project/out", "write", "directory", rule=POLICY.rules[0])]
RULES = Rules(POLICY, FileRules(GRANTS, POLICY.rules_for("ignore"), {}, {}, "/project"))
FACTS = {files.KindOf: files.FILE, files.NamesBelow: [], files.ResolvesTo: ("", []), network.NamesOf: ([], [])}
# Each takes the fuzzer's bytes at the %, so that it need not find the grammar first.
USUAL = {"path": "/project/%", "old": "/project/out/%", "new": "/%", "protocol": "tcp", "port": "80", "address": "::1"}
FIELDS = [(kind.__name__, names.split()) for kind, names in questions._FIELDS.items()]
FORMS = ["%"] + [
    "\0".join([kind, "", "", *("%" if name == chosen else USUAL.get(name, "True") for name in names)])
    for kind, names in FIELDS
    for chosen in ("", *names)
]


def resolve(path: str) -> str:
    if not path.startswith("/") or os.path.normpath(path) != path:
        raise ValueError
    os.fsencode(path)
    return "/" + path.lstrip("/")


def one_input(data: bytes) -> None:
    if not data:
        return
    text = FORMS[data[0] % len(FORMS)].encode().replace(b"%", data[1:]).hex()
    try:
        operation, who, spelling = questions.decode(text if data[0] < 255 else data[1:].decode("latin-1"), resolve)
    except (ValueError, KeyError):
        return
    again = questions.encode(operation, who, spelling)
    assert questions.encode(*questions.decode(again, resolve)) == again
    answer = RULES.settle(operation, lambda fact: FACTS.get(type(fact), ()))
    if not isinstance(answer, Deny) or not answer.denial.suggestion:
        return
    assert str(answer.denial).replace("\n", "", 1).isprintable()
    key, _, field = answer.denial.suggestion.partition("=")
    try:
        rules = keys.Line(key, field, "", "/project", "", {"HOME": "/home/user"}).rules()
    except Mistake:
        return
    (rule,) = rules
    assert rule.text.isprintable()
    if rule.value.startswith("/"):
        assert f"{answer.denial.target}/".startswith(rule.value.rstrip("/") + "/"), rule
    else:
        assert "*" not in rule.value and "@" not in rule.value, rule


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-len_control=0", "-max_len=200", *sys.argv[1:]], one_input)
    atheris.Fuzz()
