"""The program's own `eval`, `exec` and `compile`: refused, guarded by the eval layer, or left alone.

An audit hook can refuse but not rewrite, so the three builtins are replaced. A library's use of them is passed on to
the real builtin, with the namespaces and the future flags that it would have taken from the library's frame. The
program's use goes to the eval layer if the policy has an eval key, and needs a `python-api` rule otherwise. The other
ways to make or run a code object raise audit events, and are refused there. The eval layer loads on first use.
"""

import builtins
import os
import sys

from pinfold._python import callers, hook, wrapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType
    from typing import Any

    from pinfold._session import Session

_REAL: "dict[str, Any]" = {"eval": eval, "exec": exec, "compile": compile}
_NO_KEYS = "; with any eval key it runs guarded, and eval-preset=agent opens most of Python to it"
_LEAST_KEY = "eval-namespace=adaptive"  # It states a default, and so opens nothing.
_UNCHECKED = "; the eval keys can guard source text, but not this code object"
_GRANTS = ("ALLOW:*", "ALLOW:dynamic-code", "ALLOW:builtins.")
_ONLY_AST = 0x400
_FUTURE_ANNOTATIONS = 0x1000000
# These run their caller's strings, so they count as the program.
_RUNNERS = tuple(
    f"{os.path.dirname(os.__file__)}/{name}"
    for name in """bdb.py cProfile.py code.py codeop.py doctest.py pdb.py profile.py profiling/tracing/ timeit.py
    trace.py""".split()
)
# These keep the real builtins: they load files, or are the eval layer. Their tracebacks and speed stay as they were.
_EXEMPT = """
    _frozen_importlib _frozen_importlib_external runpy zipimport pinfold._eval.language pinfold._eval.compile.compiler
""".split()


def install(session: "Session") -> None:
    policy = session.policy
    # Spares most runs the loading of the call table.
    may_be_granted = any(rule.value.startswith(_GRANTS) for rule in policy.rules_for("python-api"))

    def left_alone(name: str) -> bool:
        if not may_be_granted:
            return False
        rule = policy.call_rule(f"builtins.{name}")
        return rule is not None and rule.value.startswith("ALLOW:")

    def refuse(name: str, target: str = "", hint: str = "", suggestion: str = "") -> None:
        """Refuse code that will not be guarded. A learning run writes the rule for it."""
        from pinfold._errors import Denial, RuleApiPermissionError
        from pinfold._python import denials

        denial = session.policy.deny_call(f"builtins.{name}")
        if denial and session.asks:
            from pinfold._policy.decisions.questions import Call
            from pinfold._python import asking

            denial = asking.reconsider(session, Call(f"builtins.{name}"), denial)
        if denial:
            if not denial.rule:
                denial = Denial("call", denial.target, denial.reason + hint, suggestion or denial.suggestion)
            raise RuleApiPermissionError(denials.record(denial.with_target(target or denial.target)))
        if policy.learning and not left_alone(name):
            denials.learn("call", f"builtins.{name}")

    def run_builtin(real: "Any", /, *args: "Any", **kwargs: "Any") -> "Any":
        name, frame = real.__name__, callers.caller()
        if name == "compile":
            flags = args[3] if len(args) > 3 else kwargs.get("flags", 0)
            if not isinstance(flags, int) or flags & _ONLY_AST:
                return real(*args, **kwargs)
            if frame and not (args[4] if len(args) > 4 else kwargs.get("dont_inherit")):
                flags |= frame.f_code.co_flags & _FUTURE_ANNOTATIONS
            args, kwargs = (
                ((*args[:3], flags, *args[4:]), kwargs) if len(args) > 3 else (args, {**kwargs, "flags": flags})
            )
        if _is_program(frame, name) and not left_alone(name) and not _is_from_command_line(frame):
            has_keys = policy.learning or any(rule.key.startswith("eval-") for rule in policy.rules)
            if has_keys and not policy.call_rule(f"builtins.{name}"):
                from pinfold._eval import program

                if program.can_guard(name, args):
                    return program.call(policy, frame, name, args, kwargs, _evaluate_isolated)
            if has_keys or (args and type(args[0]) is type(install.__code__)):
                refuse(name, hint=_UNCHECKED)
            else:
                refuse(name, hint=_NO_KEYS, suggestion=_LEAST_KEY)
        if name != "compile" and 0 < len(args) < 4:
            return _run_in_frame(real, frame, *args, **kwargs)
        return real(*args, **kwargs)

    def watch(event: str, name: str, target: str) -> None:
        """Close the other ways to make or run code, when the program takes them directly."""

        def handler(_: object) -> None:
            frame = sys._getframe(1).f_back  # Above the hook. None when the interpreter runs the script or the prompt.
            if frame and frame.f_globals is not globals() and callers.kind(frame) is callers.PROGRAM:
                refuse(name, target)

        hook.on(event, handler)

    def patch(module: "ModuleType") -> None:
        for name in _REAL:
            wrapping.replace(module, name, wrapping.around, run_builtin)

    wrapping.on_load("pinfold._eval.reports", _attach)
    if all(map(left_alone, _REAL)):
        return
    for name in _EXEMPT:
        wrapping.on_load(name, lambda module: vars(module).update(_REAL))
    wrapping.on_load("pdb", _free_debugger)
    wrapping.on_load(builtins.__name__, patch)
    watch("exec", "exec", "")
    watch("code.__new__", "compile", "types.CodeType")
    watch("marshal.loads", "compile", "marshal.loads")
    watch("marshal.load", "compile", "marshal.load")


def _evaluate_isolated(*request: "Any") -> "Any":
    """For `eval-isolation=process`, under which the program is the host of a worker."""
    from pinfold._workers.host.eval_process import evaluate

    return evaluate(*request)


def _is_program(frame: "FrameType | None", name: str) -> bool:
    if frame and frame.f_code.co_filename.startswith(_RUNNERS):
        while frame and frame.f_code.co_filename.startswith(_RUNNERS):
            frame = frame.f_back
        if frame and name == "compile" and callers.module_of(frame) == "traceback" and not callers.is_program(frame):
            return False  # It tries other spellings of a keyword, for its hint about a syntax error.
        # The interactive prompt is built on `code`.
        return not frame or not (callers.package_of(frame) == "_pyrepl" or callers.kind(frame) is callers.PINFOLD)
    if frame is None or callers.kind(frame) is callers.PROGRAM:
        return True
    # A library that does not know the builtin by any name was handed it, as in `column.apply(eval)`.
    names, builtin = frame.f_code.co_names, vars(builtins)[name]
    return name not in names and not any(value is builtin for value in tuple(frame.f_globals.values()))


def _is_from_command_line(frame: "FrameType | None") -> bool:
    """Whether a tool such as `-m cProfile` runs the script that the user named, which is the program and no string."""
    while frame and (frame.f_code.co_filename.startswith(_RUNNERS) or callers.module_of(frame) == "runpy"):
        if callers.function_of(frame) == "runpy._run_module_as_main":
            return True
        frame = callers.outside_guards(frame.f_back)
    return False


def _free_debugger(pdb: "ModuleType") -> None:
    """Under `-m pdb` the script is the program, and the commands are the user's own, as at Python's prompt."""
    if getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "") != "pdb" or "main" not in vars(pdb):
        return
    for module in (pdb, pdb.bdb):
        vars(module).update(_REAL)

    def compile_script(target: "Any") -> object:
        with open(target.filename, "rb") as file:
            return _REAL["compile"](file.read(), target.filename, "exec")

    # pdb would wrap the source in a statement that calls `exec`, and then show our frames among the script's.
    for name in {"ScriptTarget", "_ScriptTarget"} & vars(pdb).keys():
        vars(pdb)[name].code = property(compile_script)


def _run_in_frame(
    real: "Any", frame: "FrameType | None", source: "Any", globals: "Any" = None, locals: "Any" = None, **kwargs: "Any"
) -> "Any":
    """The builtin takes its default namespaces and future flags from its caller, which would now be this module."""
    if frame and globals is None:
        globals, locals = frame.f_globals, frame.f_locals if locals is None else locals
    if frame and frame.f_code.co_flags & _FUTURE_ANNOTATIONS and real.__name__ == "exec":
        if isinstance(source, (str, bytes)):
            source = _REAL["compile"](source, "<string>", "exec", _FUTURE_ANNOTATIONS)
    return real(source, {} if globals is None else globals, locals, **kwargs)


def _attach(reports: "ModuleType") -> None:
    from pinfold._python import denials

    reports.on_denial[:] = [denials.record]
    reports.on_learned[:] = [lambda rule: denials.learn("eval", rule)]
