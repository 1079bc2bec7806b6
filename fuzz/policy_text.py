"""Fuzz the policy parser: python fuzz/policy_text.py -max_total_time=600

Any text is a policy or a ConfigSyntaxError. A policy crosses an exec unchanged, decides without an exception, and
gains nothing over itself. Quoted text stays one literal field. No file is read: whatever `include` or `isolate` names
holds the text after the first form feed.
"""

import marshal
import sys
import warnings

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._errors import ConfigSyntaxError
    from pinfold._facts import policy_files
    from pinfold._policy import Policy, isolation, quote
    from pinfold._policy.decisions.files import FileRules
    from pinfold._policy.decisions.http import HttpRules

    # The parser loads these on first use, which would leave them without coverage.
    from pinfold._policy.language import eval_rules, http_rules, isolate_rules, net_rules, presets  # noqa: F401
    from pinfold._policy.language.keys import KEYS, NUMBERS
    from pinfold._policy.review import compare_http, compare_network, compare_packages  # noqa: F401
    from pinfold._policy.review.compare import gains
    from pinfold._policy.review.risks import risk_of

STARTS = ["", *(f"{key}=" for key in KEYS), "env=A*=${", 'expose-ro="\\', "net=ALLOW|tcp|", "python-api=DENY:"]
FORMS = [*(start + "{}" for start in STARTS), "net=DENY|*|{}|*|*", "net=ALLOW|udp|::1|{}|IN", "eval-call:{}=len"]
FORMS += ["http=DENY|*|https://a.test/{}", "http=ALLOW|GET|{}", "secret=A|{}", "expose-rw=.\nexpose-ro={}"]
FORMS += ["http=ALLOW|{}|https://a.test/*", "http=ALLOW|*|http://{}", "secret={}|https://a.test", "secret=A|https://{}"]
FORMS += ["secret=A|https://a.test\nenv={}", "isolate=a|{}", "isolate=a\nisolate={}", "include a\n\f{}"]
FORMS += [f"preset=agent\n{key}={{}}" for key in ("python-api", "limit-memory", "eval-call")]
FORMS += [f"learn=false\nlimit-time=1s\nisolate=a|a.policy\n\f{start}{{}}" for start in ("", "isolate=", "limit-time=")]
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
    assert all((policy.limit(key) or 0) >= 0 for key in NUMBERS if key.startswith("limit-"))
    http = HttpRules(policy)
    for origin in http.by_origin:
        http.judge("GET", origin, "/a", "192.0.2.1")
    for rule in policy.rules_for("secret"):
        assert policy.environment({rule.parsed[0]: "the secret"}).get(rule.parsed[0]) != "the secret"
    for _, package in isolation.packages(policy):
        assert package.locked or not policy.locked


def one_input(data: bytes) -> None:
    if not data:
        return
    text = data[1:].decode("utf-8", "surrogateescape")
    own, _, other = FORMS[data[0] % len(FORMS)].replace("{}", text).partition("\f")
    policy_files._read = lambda path: other.encode("utf-8", "surrogateescape")
    if "\0" not in text:
        assert Policy.parse(f"env=X={quote(text)}").environment({}) == {"X": text}
    try:
        exercise(Policy.parse(own), text[:40])
    except ConfigSyntaxError as error:
        assert all(line.isprintable() for line in error.errors)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
