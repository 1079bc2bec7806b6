"""A tool's signature as text, so that none of the application's objects has to cross with it."""

import builtins
import inspect
from typing import Any

from pinfold._workers.wire.interpreter import Tool


class _Shown(str):
    def __repr__(self) -> str:
        return str.__str__(self)


def signature_of(tool: Tool) -> inspect.Signature:
    kinds: Any = type(inspect.Parameter.KEYWORD_ONLY)
    parameters = [
        inspect.Parameter(name, kinds(kind), default=_default(default), annotation=_annotation(annotation))
        for name, kind, default, annotation in tool.parameters or ()
    ]
    return inspect.Signature(parameters, return_annotation=_annotation(tool.returns))


def _default(text: str | None) -> object:
    if text is None:
        return inspect.Parameter.empty
    import ast

    return _Shown(text) if text == "..." else ast.literal_eval(text)


def _annotation(text: str | None) -> object:
    if text is None:
        return inspect.Parameter.empty
    found = vars(builtins).get(text)
    return found if isinstance(found, type) else _Shown(text)
