"""The application's tools: what the code learns about them, and what may go back into the sandbox."""

import functools
import inspect
import keyword
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

from pinfold._errors import SandBoxProtocolError
from pinfold._policy import Policy
from pinfold._policy.review.risks import is_secret_variable
from pinfold._workers.host import screening
from pinfold._workers.host.shipping.shipper import Pickled, Shipper
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_rebuilding import Description
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.interpreter import Parameter, Tool

Tools = Mapping[str, Callable[..., object]]

_NO_INPUTS: Pickled = [pickle.dumps({})]


class Toolbox:
    def __init__(self, policy: Policy, preload: Sequence[str]) -> None:
        self._policy = policy
        self._input_shipper = Shipper(policy, by_value=True, preloaded=preload)
        self._result_shipper = Shipper(policy, by_value=True, preloaded=preload, code_only=True)
        self._described: dict[tuple[str, bool], tuple[object, Tool]] = {}
        self._warned: set[tuple[str, type]] = set()

    def describe(self, tools: Tools, async_tools: Tools) -> list[Tool]:
        """Also checks them, as they can be changed between runs."""
        if both := tools.keys() & async_tools.keys():
            raise ValueError(f"{min(both)!r} is in both tools and async_tools")
        known, described = self._described, {}
        for is_async, group in ((False, tools), (True, async_tools)):
            for name, function in group.items():
                entry = known.get((name, is_async))
                if entry is None or entry[0] is not function:
                    entry = function, self._describe(name, function, is_async)
                described[name, is_async] = entry
        self._described = described
        return [tool for _, tool in described.values()]

    def _describe(self, name: str, function: object, is_async: bool) -> Tool:
        check_names([name], "tool")
        if not callable(function):
            raise TypeError(f"the tool {name!r} is not callable; values go in `inputs`")
        bound = function.keywords if isinstance(function, functools.partial) else {}
        doc = inspect.getdoc(function.func if isinstance(function, functools.partial) else function)
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            return Tool(name, is_async, doc, None, None)
        parameters = tuple(
            Parameter(each.name, int(each.kind), self._default(each), _annotation(each.annotation))
            for each in signature.parameters.values()
            if each.name not in bound
        )
        return Tool(name, is_async, doc, parameters, _annotation(signature.return_annotation))

    def _default(self, parameter: inspect.Parameter) -> str | None:
        """Only a short literal is shown: `token=TOKEN` is a common way to give a function its secret."""
        value = parameter.default
        if value is parameter.empty:
            return None
        if type(value) is str and value:
            is_secret = is_secret_variable(parameter.name) or screening.redact(self._policy, value) != value
            return "..." if is_secret or len(value) > 80 else repr(value)
        is_literal = type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value))
        return repr(value) if is_literal else "..."

    def pack_inputs(self, inputs: Mapping[str, object]) -> Pickled:
        if not inputs:
            return _NO_INPUTS
        check_names(inputs, "input")
        pickled = self._input_shipper.pack(dict(inputs))
        for name, value in inputs.items():
            cls = screening.classes_in(value)[0]
            if cls and (secret := screening.find_secret(self._policy, self._input_shipper.pack(value))):
                self._warn(f"the input {name!r} is or holds", cls, f"and the code can read {secret}'s value from it")
        return pickled

    def pack_result(self, name: str, value: object) -> Pickled:
        cls, has_records = screening.classes_in(value)
        pickled = self._result_shipper.pack(value)
        if cls:
            self._warn(f"the tool {name!r} returned", cls, "and the code can read all that it refers to")
        if (cls or has_records) and (secret := screening.find_secret(self._policy, pickled)):
            raise SandBoxProtocolError(
                f"the tool {name!r} returned {_name(cls or type(value))}, which holds the value of the environment "
                f"variable {secret}, so it stays in the application. The tool must return plain data instead"
            )
        return pickled

    def pack_data(self, name: str, value: object) -> Pickled:
        """An async tool's result travels as the sandbox's own results do, so nothing but data can come along."""
        try:
            return [b"".join(encode(0, value))]
        except Unsendable as error:
            cause = str(error).partition(" cannot leave")[0]
            raise SandBoxProtocolError(f"the async tool {name!r} must return plain data, not {cause}") from None

    def pack_error(self, error: BaseException) -> Description:
        return screening.redacted_outline(self._policy, error)

    def _warn(self, source: str, cls: type, consequence: str) -> None:
        if (source, cls) not in self._warned:
            self._warned.add((source, cls))
            advice = "Pass only what the code needs, as plain data"
            warnings.warn(f"pinfold: {source} {_name(cls)}, {consequence}. {advice}", RuntimeWarning, stacklevel=1)


def check_names(names: Iterable[object], what: str) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"the {what} name {name!r} is not a Python identifier")


def _name(cls: type) -> str:
    return f"an object of type {cls.__module__}.{cls.__qualname__}"


def _annotation(annotation: object) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
