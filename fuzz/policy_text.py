"""Fuzz the policy parser: python fuzz/policy_text.py -max_total_time=600

Any text is a policy or a ConfigSyntaxError. A policy crosses an exec unchanged, decides without an exception, and
gains nothing over itself. Quoted text stays one literal field.
"""

import marshal
import sys
import warnings

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._errors import ConfigSyntaxError
    from pinfold._policy import Policy, quote
    from pinfold._policy.decisions.files import FileRules
    from pinfold._policy.language.keys import KEYS
    from pinfold._policy.review.compare import gains
    from pinfold._policy.review.risks import risk_of

STARTS = ["", *(f"{key}=" for key in KEYS), "env=A*=${", 'expose-ro="\\', "net=ALLOW|tcp|", "python-api=DENY:"]
FORMS = [*(start + "{}" for start in STARTS), "net=DENY|*|{}|*|*", "net=ALLOW|udp|::1|{}|IN", "eval-call:{}=len"]
FORMS += ["http=DENY|*|https://a.test/{}", "http=ALLOW|GET|{}", "secret=A|{}", "expose-rw=.\nexpose-ro={}"]
EMPTY = Policy.parse("")
NO_FILES = FileRules((), (), {}, {}, "/")


def exercise(policy: Policy, word: str) -> None:
    assert Policy.from_data(marshal.loads(marshal.dumps(policy.to_data()))) == policy
    assert not gains(policy, policy, NO_FILES, NO_FILES)
    gains(EMPTY, policy, NO_FILES, NO_FILES)
    for rule in policy.rules:
        assert rule.text.isprintable()
        risk_of(rule, policy, "/home/user")
    policy.environment({"A": "a", "AB": ""})
    for decide in (policy.deny_env, policy.deny_import, policy.deny_call, policy.deny_lookup):
        assert str(decide(word)).replace("\n", "", 1).isprintable()
    policy.deny_connect("tcp", word, 80, [word])


def one_input(data: bytes) -> None:
    text = data[1:].decode("utf-8", "surrogateescape")
    if not data or "include" in text.lower():  # An include would read this machine's files.
        return
    if "\0" not in text:
        assert Policy.parse(f"env=X={quote(text)}").environment({}) == {"X": text}
    try:
        exercise(Policy.parse(FORMS[data[0] % len(FORMS)].replace("{}", text)), text[:40])
    except ConfigSyntaxError as error:
        assert all(line.isprintable() for line in error.errors)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
