"""Private copies of modules written in Python, which check the budget in every loop and every function.

Some of their functions take quadratic time or worse, and never call back into the source. Pricing each one would mean
knowing its algorithm, in every version of Python.
"""

import ast
import functools
import importlib
import importlib.util
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from pinfold._eval.budgets.budget import reserve, state
from pinfold._eval.budgets.text_sizes import text_size
from pinfold._eval.disguises import StandInType
from pinfold._eval.reports import refusal

_DATA = (str, bytes, bytearray, int, float, type(None), list, tuple, dict, FunctionType, BuiltinFunctionType)


def _check_budget() -> bool:
    if state.budget.depth:
        state.budget.check()
    return True


@functools.cache
def private_copy(name: str) -> Any:
    real = importlib.import_module(name)
    spec: Any = real.__spec__
    source = spec.loader.get_source(name) if hasattr(spec.loader, "get_source") else None
    if source is None:
        raise refusal(name, "it can only be held to the budgets if Python is installed with its source files")
    tree = ast.parse(source)
    for node in list(ast.walk(tree)):
        check = ast.Call(ast.Name("<check budget>", ast.Load()), [], [])
        if isinstance(node, (ast.For, ast.While, ast.FunctionDef)):
            node.body.insert(int(isinstance(node, ast.FunctionDef) and bool(ast.get_docstring(node))), ast.Expr(check))
        elif isinstance(node, ast.comprehension):
            node.ifs.insert(0, check)
    module: ModuleType = importlib.util.module_from_spec(spec)
    vars(module)["<check budget>"] = _check_budget
    exec(compile(ast.fix_missing_locations(tree), spec.origin, "exec", dont_inherit=True), vars(module))
    for key, value in vars(real).items():  # The caller must get the exceptions and results that it knows.
        if isinstance(value, type) and issubclass(value, (BaseException, tuple)):
            vars(module)[key] = value
    return module


def on_plain_data(function: Any, growth: int = 1) -> Any:
    """For a function that calls its arguments' methods by name. Its result is at most `growth` times as large."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if not issubclass(type(value), _DATA) and type(type(value)) is not StandInType:
                raise TypeError(f"{function.__name__}() takes plain data here, not {type(value).__name__!r}")
        reserve(growth * text_size((args, kwargs)))
        return function(*args, **kwargs)

    return guarded
