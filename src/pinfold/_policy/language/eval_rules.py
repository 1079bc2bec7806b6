"""What the eval keys mean: groups, presets, defaults and profiles. Pure, like the rest of the policy."""

from pinfold._errors import Denial
from pinfold._policy.rule import matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from pinfold._policy import Policy, Rule


def _words(text: str) -> "frozenset[str]":
    return frozenset(text.split())


# These nodes need no rule: literals, containers, names, the parts of other nodes, and what other keys judge.
FREE_SYNTAX = _words("""
    Module Expression Interactive Expr Pass Constant List Tuple Set Dict Starred Name Load Store Del Call keyword
    Attribute arguments arg withitem alias match_case ExceptHandler
""")
# An operator is judged by its own name. The node that carries it, named without any operator, opens all of them.
OPERATORS = {
    "BinOp": _words("Add Sub Mult Div FloorDiv Mod Pow MatMult LShift RShift BitOr BitXor BitAnd"),
    "UnaryOp": _words("UAdd USub Invert Not"),
    "BoolOp": _words("And Or"),
    "Compare": _words("Eq NotEq Lt LtE Gt GtE Is IsNot In NotIn"),
}
SYNTAX_GROUPS = {
    "arith": OPERATORS["BinOp"] | OPERATORS["UnaryOp"],
    "compare": OPERATORS["Compare"] | _words("And Or Not"),
    "conditional": _words("If IfExp"),
    "loop": _words("For While Break Continue"),
    "comprehension": _words("ListComp SetComp DictComp GeneratorExp"),
    "assign": _words("Assign AugAssign AnnAssign NamedExpr TypeAlias"),
    "func": _words("FunctionDef Lambda Return TypeVar TypeVarTuple ParamSpec"),
    "async": _words("AsyncFunctionDef AsyncFor AsyncWith Await"),
    "class": _words("ClassDef"),
    "exception": _words("Try TryStar Raise"),
    "context": _words("With"),
    "import": _words("Import ImportFrom"),
    "subscript": _words("Subscript Slice"),
    "fstring": _words("JoinedStr FormattedValue"),
    "tstring": _words("TemplateStr Interpolation"),
    "yield": _words("Yield YieldFrom"),
    "match": _words("Match MatchValue MatchSingleton MatchSequence MatchMapping MatchClass MatchStar MatchAs MatchOr"),
    "assert": _words("Assert"),
    "scope": _words("Global Nonlocal"),
    "delete": _words("Delete"),
}
_NODES = FREE_SYNTAX.union(OPERATORS, *SYNTAX_GROUPS.values())

# A group opens the public attributes of its own types only: `str-methods` must not open `Path.replace`.
_METHOD_GROUPS = _words("""
    str-methods bytes-methods list-methods tuple-methods dict-methods set-methods num-methods date-methods
    library-methods
""")
ATTRIBUTE_GROUPS = _METHOD_GROUPS | _words("read-only-methods record-fields dict-keys")

# No rule opens these: each leads to a frame, a code object, a function's globals or an unguarded getattr.
SEALED = _words("""
    __globals__ __code__ __closure__ __builtins__ __traceback__ __getattribute__ __subclasses__ __reduce__
    __reduce_ex__ __getstate__ __setstate__ __loader__ __spec__ __prepare__ __build_class__ __annotate__
    __annotate_func__ __wrapped__ __func__ __objclass__ __thisclass__ __self_class__ __base__ __bases__ __mro__
    __import__ __lazy_import__ __classcell__ __classdict__ __classdictcell__ __dataclass_fields__ __forward_code__
    gi_frame gi_code gi_yieldfrom cr_frame cr_code cr_await cr_origin ag_frame ag_code ag_await tb_frame tb_next
    f_back f_builtins f_code f_globals f_locals f_trace f_generator cell_contents
""")

MATH_NAMES = _words("""
    acos acosh asin asinh atan atan2 atanh cbrt ceil comb copysign cos cosh degrees dist e erf erfc exp exp2 expm1 fabs
    factorial floor fmod fsum gamma gcd hypot inf isclose isfinite isinf isnan isqrt lcm lgamma log log10 log1p log2 nan
    perm pi prod radians sin sinh sqrt tan tanh tau trunc
""")
_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_AGENT_MAGIC = (
    [f"{side}{name}" for name in _BINARY for side in ("", "r", "i")]
    + """
    init new post_init init_subclass class_getitem set_name name qualname module doc class dict slots all annotations
    match_args members repr str format bytes hash bool eq ne lt le gt ge len length_hint iter next reversed contains
    getitem setitem delitem missing call getattr setattr delattr get set delete enter exit aenter aexit aiter anext
    await neg pos abs invert int float complex index round trunc floor ceil copy deepcopy cause context notes debug
""".split()
)
_CALCULATOR = MATH_NAMES | _words("abs bool divmod float int math max min pow round sum")
# `agent` opens only what computes in these modules. A rule that names one opens all of it.
PARTLY_OPEN = _words("""
    array colorsys csv difflib graphlib hmac html io keyword pprint secrets shlex struct sys time tomllib types urllib
    uuid zlib
""")
# A star follows the builtins that only Python 3.15 has.
PRESETS: "dict[str, dict[str, Iterable[str]]]" = {
    "expression": {
        "eval-syntax": ("arith", "compare", "conditional", "subscript", "comprehension", "fstring"),
        "eval-call": _CALCULATOR
        | _words("""
            all any bin bytes chr complex dict enumerate filter format frozendict* frozenset hex isinstance len list map
            oct ord range repr reversed set sorted str tuple zip
        """),
        "eval-attribute": ("read-only-methods", "record-fields"),
        "eval-import": ("math",),
    },
    "calculator": {
        "eval-syntax": ("arith", "compare"),
        "eval-call": _CALCULATOR,
        "eval-import": ("math",),
    },
    "agent": {
        "eval-syntax": SYNTAX_GROUPS,
        "eval-call": _words("""
            abs aiter all anext any ascii bin bool bytearray bytes callable chr classmethod complex delattr dict dir
            divmod enumerate filter float format frozenset getattr hasattr hash hex id int isinstance issubclass iter
            len list map max min next object oct ord pow print property range repr reversed round set setattr slice
            sorted staticmethod str sum super tuple type vars zip Ellipsis NotImplemented *Error *Warning *Exception
            *ExceptionGroup GeneratorExit KeyboardInterrupt StopAsyncIteration StopIteration SystemExit
            frozendict* sentinel*
        """),
        "eval-attribute": _METHOD_GROUPS,
        "eval-import": PARTLY_OPEN
        | _words("""
            __future__ abc base64 binascii bisect calendar cmath collections contextlib copy dataclasses datetime
            decimal enum fractions functools hashlib heapq itertools json math numbers operator random re statistics
            string textwrap typing unicodedata
        """),
        "eval-magic": [f"__{name}__" for name in _AGENT_MAGIC],
    },
}
LIMITS = {
    "eval-timeout": 5,
    "eval-max-iterations": 1_000_000,
    "eval-max-call-depth": 20,
    "eval-max-alloc": 10 << 20,
    "eval-max-depth": 20,
    "eval-max-nodes": 5_000,
}
AGENT_LIMITS = {
    "eval-timeout": 10,
    "eval-max-iterations": 20_000_000,
    "eval-max-call-depth": 900,
    "eval-max-alloc": 100 << 20,
    "eval-max-depth": 100,
    "eval-max-nodes": 50_000,
}
LISTS = ("eval-syntax", "eval-call", "eval-attribute", "eval-import", "eval-magic")
CHOICES = {
    "eval-preset": tuple(PRESETS),
    "eval-namespace": ("closed", "adaptive", "caller"),  # From the narrowest to the widest.
    "eval-isolation": ("process", "none"),
}
KEYS = (*LISTS, *CHOICES, *LIMITS)


def is_magic(name: str) -> bool:
    return name.startswith("__") and name.endswith("__") and len(name) > 4


def split_action(item: str) -> "tuple[bool, str]":
    """Return whether the item denies, and what it names."""
    action, colon, name = item.partition(":")
    action = action.strip().upper()
    return (action == "DENY", name.strip()) if colon and action in ("ALLOW", "DENY") else (False, item)


def _unknown(what: str, name: str, known: "Iterable[str]") -> str:
    import difflib

    nearest = difflib.get_close_matches(name, sorted(known), 1, 0.5)
    return f"unknown {what} {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def check_eval_value(key: str, item: str) -> "str | None":
    """Return what is wrong with one item of an eval key, if anything. The parser checks numbers."""
    if key in CHOICES:
        known = item.lower() in CHOICES[key]
        *others, last = CHOICES[key]
        return None if known else f"{key} takes {', '.join(others)} or {last}, not {item!r}"
    if key not in LISTS:
        return None
    name = split_action(item)[1]
    if key == "eval-syntax":
        if "*" in name:
            return "eval-syntax takes no wildcard: name the groups, or use eval-preset=agent"
        known = name in _NODES or name.lower() in SYNTAX_GROUPS
        return None if known else _unknown("syntax group or node", name, [*SYNTAX_GROUPS, *_NODES])
    if key == "eval-attribute" and "-" in name:
        return None if name.lower() in ATTRIBUTE_GROUPS else _unknown("attribute group", name, ATTRIBUTE_GROUPS)
    parts = name.split(".") if key == "eval-import" else [name]
    if not all(part.replace("*", "x").isidentifier() for part in parts):
        return f"{name!r} is not a name"
    if key == "eval-magic" and "*" not in name and not is_magic(name):
        return f"{name!r} is not a dunder name such as '__len__'; other attributes belong in eval-attribute"
    return None


def _expand(key: str, names: "Iterable[str]", *, denying: bool = False) -> "set[str]":
    if key != "eval-syntax":
        return {name.lower() if "-" in name else name for name in names}
    nodes = {node for name in names for node in ({name} if name in _NODES else SYNTAX_GROUPS[name.lower()])}
    for carrier, operators in OPERATORS.items():
        if carrier in nodes and (denying or not operators & nodes):
            nodes |= operators
    return nodes


def profiles(policy: "Policy") -> "set[str]":
    return {rule.profile for key in KEYS for rule in policy.rules_for(key)}


class EvalRules:
    """The eval keys of one profile, with its preset and the defaults filled in."""

    def __init__(self, policy: "Policy", profile: str = "") -> None:
        self.profile = profile
        own = {key: [rule for rule in policy.rules_for(key) if rule.profile == profile] for key in KEYS}
        self._single = {key: rules[-1] for key, rules in own.items() if rules and key not in LISTS}
        preset = self._choice("eval-preset", "")
        self.namespace = self._choice("eval-namespace", "adaptive")
        self.isolation = self._choice("eval-isolation", "none")
        self.limits: dict[str, float] = dict(AGENT_LIMITS if preset == "agent" else LIMITS)
        for key, rule in self._single.items():
            if key in LIMITS and rule.number is not None:
                self.limits[key] = rule.number
        self.allowed: dict[str, set[str]] = {}
        self.denied: dict[str, dict[str, Rule]] = {}
        self._named: dict[str, set[str]] = {}
        for key in LISTS:
            items = [(*split_action(rule.value), rule) for rule in own[key]]
            self._named[key] = _expand(key, [name for denies, name, _ in items if not denies])
            self.allowed[key] = self._named[key] | _expand(key, PRESETS.get(preset, {}).get(key, ()))
            self.denied[key] = {
                each: rule for denies, name, rule in items if denies for each in _expand(key, [name], denying=True)
            }
        self._widen_denials()
        self._partly_open = PARTLY_OPEN if preset == "agent" else frozenset()
        self._patterns = {key: [name for name in self.allowed[key] if "*" in name] for key in LISTS}

    def _widen_denials(self) -> None:
        """A DENY also holds under the other spellings of what it names."""
        for name, rule in self.denied["eval-attribute"].items():
            if name.startswith("__"):
                self.denied["eval-magic"].setdefault(name, rule)
        for name, rule in list(self.denied["eval-import"].items()):
            self.denied["eval-import"].setdefault(name.removesuffix(".*"), rule)
            if name.startswith("math.") and name[5:] in MATH_NAMES:
                self.denied["eval-call"].setdefault(name[5:], rule)
        for name, rule in self.denied["eval-call"].items():
            if name in MATH_NAMES:
                self.denied["eval-import"].setdefault(f"math.{name}", rule)

    def opens_partly(self, module: str) -> bool:
        """Whether only the preset opens the module, and gives just a part of it."""
        return module.partition(".")[0] in self._partly_open and not any(
            matches(pattern, each) for pattern in self._named["eval-import"] for each in _with_parents(module)
        )

    def add(self, key: str, name: str) -> None:
        """Take in a rule that a learning run has found."""
        self.allowed[key].add(name)
        self._named[key].add(name)

    def _choice(self, key: str, default: str) -> str:
        return self._single[key].value.lower() if key in self._single else default

    def line(self, key: str, value: object) -> str:
        """Spell a rule of this profile."""
        return f"{key}:{self.profile}={value}" if self.profile else f"{key}={value}"

    def origin(self, key: str) -> str:
        return self._single[key].origin if key in self._single else ""

    def forbidding(self, key: str, name: str) -> "Rule | None":
        """Return the DENY rule that covers the name."""
        for pattern, rule in self.denied[key].items():
            if any(matches(pattern, each) for each in _with_parents(name)):
                return rule
        return None

    def allows(self, key: str, name: str) -> bool:
        """Say whether a rule opens the name, and all of it if it is a module, leaving DENY aside."""
        return self._opens(key, name) and not (key == "eval-import" and self.opens_partly(name))

    def _opens(self, key: str, name: str) -> bool:
        for each in _with_parents(name):
            if each in self.allowed[key]:
                return True
            for pattern in self._patterns[key]:
                # As in a shell, `*` alone does not match what its owner has hidden.
                hidden = key == "eval-attribute" and each[:1] == "_" and pattern[0] != "_"
                if not hidden and matches(pattern, each):
                    return True
        return key == "eval-syntax" and (name in FREE_SYNTAX or name in OPERATORS)

    def deny(self, key: str, name: str, *, implied: bool = False) -> "Denial | None":
        """Judge one name under one list key. What is `implied` needs no rule, though a DENY still closes it."""
        if name in SEALED and key in ("eval-attribute", "eval-magic"):
            return Denial("eval", name, "it leads to the interpreter's internals, which no rule opens")
        if key == "eval-syntax" and name in SYNTAX_GROUPS:
            denials = [self.deny(key, node) for node in sorted(SYNTAX_GROUPS[name])]
            return max(filter(None, denials), key=lambda denial: denial.suggestion, default=None)
        rule = self.forbidding(key, name)
        if rule is not None:
            text = self.line(rule.key, rule.value)
            return Denial("eval", name, f"denied by '{text}' ({rule.origin})", "", text, rule.origin)
        if implied or self._opens(key, name):
            return None
        if key != "eval-syntax":
            return Denial("eval", name, f"no {key} rule allows it", self.line(key, name))
        group = next((group for group, nodes in reversed(SYNTAX_GROUPS.items()) if name in nodes), None)
        if group is None:
            return Denial("eval", name, "this syntax is unknown to the eval layer")
        return Denial("eval", name, "no eval-syntax rule allows it", self.line(key, group))


def _with_parents(name: str) -> "list[str]":
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
