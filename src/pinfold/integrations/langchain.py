"""A LangChain tool that runs a model's Python in an `Interpreter`."""

import os
from collections.abc import Sequence
from typing import Any, Self

from pinfold import Interpreter, Policy
from pinfold.integrations import _for_models
from pinfold.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.tools import BaseTool, ToolException

__all__ = ["PythonTool"]

_PURPOSE = "Run Python code. Returns what it prints and the value of its last expression."


class PythonTool(BaseTool):
    """Runs `code` under `policy` and keeps its variables. A message's `artifact` lists the figures, as PNG.

    `timeout` and `preload` are as for `Interpreter`. Further keywords are fields of `BaseTool`, such as `name`.
    """

    _interpreter: Interpreter
    _seconds: float

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        **fields: Any,
    ) -> None:
        if unknown := fields.keys() - type(self).model_fields.keys():  # pydantic would drop a misspelt `policy`.
            raise TypeError(f"PythonTool got an unexpected keyword argument {min(unknown)!r}")
        interpreter = Interpreter(policy, timeout=timeout, preload=preload)
        seconds = _for_models.seconds_for_each_run(interpreter.policy, timeout)
        defaults = {
            "name": "run_python",
            "description": f"{_PURPOSE}\n{_for_models.describe(interpreter.policy, seconds)}",
            "response_format": "content_and_artifact",
            "handle_tool_error": True,
        }
        super().__init__(**defaults | fields)
        self._interpreter, self._seconds = interpreter.__enter__(), seconds

    def _run(self, code: str) -> tuple[str, list[bytes]]:
        result = self._interpreter.run(code, timeout=self._seconds)
        if result.error is not None:
            raise ToolException(_for_models.report(result))
        return _for_models.report(result), result.images

    def reset(self) -> None:
        """Forget all variables."""
        self._interpreter.reset()

    def close(self) -> None:
        self._interpreter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
