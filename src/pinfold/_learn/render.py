"""Writes learned rules as policy text."""

from pinfold._errors import printable
from pinfold._facts.links import home
from pinfold._learn.needs import Needs
from pinfold._policy import Policy, Rule
from pinfold._policy.language.keys import EVAL_LISTS
from pinfold._policy.review.risks import risk_of

# Each section's keys (or the start of them), and its heading.
_SECTIONS = (
    (("env",), "# Variables. env=NAME=${NAME} forwards one; no other is visible."),
    (("expose-",), "# Files. expose-ro=PATH reads, expose-rw=PATH also writes, ignore=GLOB hides."),
    (("net",), "# Network. net=ALLOW|tcp|HOST|PORTS|OUT, or IN to listen (port 0: the kernel's choice); DENY wins."),
    (("http",), "# Requests. http=ALLOW|METHODS|URL, where * in the path is a wildcard; DENY wins."),
    (("python-import",), "# Imports. What a listed module imports for itself comes with it."),
    (("python-api",), "# Sensitive calls. python-api=ALLOW:FUNCTION or CATEGORY; DENY:FUNCTION beats its category."),
    (("exec",), "# Programs that may be started. They inherit the sandbox."),
    (("eval-",), "# What strings given to eval, exec and compile may use."),
    (("os-sandbox",), "# Provider. landlock holds the same rules as the default, but shows which other paths exist."),
)
_JOINABLE = ("python-import", "python-api", "exec", *EVAL_LISTS)
_MAX_WIDTH = 100
_MAX_PLACES = 3


def render(needs: Needs, existing: str, complete: bool) -> list[str]:
    """The lines to add below the existing text; none if nothing is new."""
    present = set(existing.splitlines())
    lines = sections(needs.lines, needs.policy, existing)
    notes = [printable(f"# Not granted: {need}") for need in needs.unmet]
    if notes := [note for note in notes if note not in present]:
        lines += ["", *notes]
    if lines and not complete:
        lines[:0] = ["", "# Learned from a run that failed or was interrupted, so this may be incomplete."]
    return lines if existing.strip() else lines[1:]


def sections(learned: list[tuple[Rule, str]], policy: Policy, existing: str) -> list[str]:
    """Each rule, with who needed it. A section starts with an empty line, and with its heading if that is new."""
    present = set(existing.splitlines())
    lines: list[str] = []
    for starts, heading in _SECTIONS:
        if rows := _rows([line for line in learned if line[0].key.startswith(starts)], policy):
            width = max((len(text) for text, _ in rows if len(text) <= 60), default=0)
            lines += ["", *([heading] if heading not in present else [])]
            lines += [f"{text:{width}}    # {comment}" if comment else text for text, comment in rows]
    return lines


def _rows(learned: list[tuple[Rule, str]], policy: Policy) -> list[tuple[str, str]]:
    """Items of one key share a line, unless their risks differ."""
    groups: list[tuple[str, str, list[str], list[str]]] = []
    latest: dict[tuple[str, str], tuple[str, str, list[str], list[str]]] = {}
    for rule, who in learned:
        key, _, item = rule.text.partition("=")
        risk = risk_of(rule, policy, home())
        group = latest.get((key, risk)) if rule.key in _JOINABLE else None
        if group is None or len(", ".join([*group[2], item])) > _MAX_WIDTH:
            group = latest[key, risk] = key, risk, [], []
            groups.append(group)
        group[2].append(item)
        group[3].append(who)
    return [(f"{key}={', '.join(items)}", _comment(places, risk)) for key, risk, items, places in groups]


def _comment(places: list[str], risk: str) -> str:
    places = list(dict.fromkeys(filter(None, places)))
    if len(places) > 1:  # The files say enough.
        places = list(dict.fromkeys(place.partition(":")[0] for place in places))
    shown = ", ".join(places[:_MAX_PLACES]) + (" and others" if len(places) > _MAX_PLACES else "")
    return "; ".join(filter(None, (shown or "the run", risk and f"RISKY: {risk}")))
