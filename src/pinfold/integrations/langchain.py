"""A LangChain tool that runs a model's Python in an `Interpreter`."""

import os
from collections.abc import Sequence
from typing import Any, Self

from pinfold import AsyncInterpreter, Interpreter, Policy, RunResult
from pinfold.integrations import _for_models
from pinfold.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.tools import BaseTool, ToolException
    from pydantic import BaseModel, Field

__all__ = ["PythonTool"]

_PURPOSE = "Run Python code. Returns what it prints and the value of its last expression."


class _Arguments(BaseModel):
    code: str = Field(description="The Python source to run.")


def _message(result: RunResult) -> tuple[str, list[bytes]]:
    if result.error is not None:
        raise ToolException(result.text)
    return result.text, result.images


class PythonTool(BaseTool):
    """Runs `code` under `policy` and keeps its variables. A message's `artifact` lists the figures, as PNG.

    `timeout` and `preload` are as for `Interpreter`. Further keywords are fields of `BaseTool`, such as `name`.
    """

    _interpreter: Interpreter
    _async_interpreter: AsyncInterpreter  # The same one.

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
        policy, seconds = _for_models.policy_and_timeout(policy, timeout)
        interpreter = AsyncInterpreter(policy, timeout=seconds, preload=preload)
        defaults = {
            "name": "run_python",
            "description": f"{_PURPOSE}\n{interpreter.instructions}",
            "response_format": "content_and_artifact",
            "handle_tool_error": True,
            "args_schema": _Arguments,
        }
        super().__init__(**defaults | fields)
        self._interpreter, self._async_interpreter = interpreter._plain.__enter__(), interpreter

    def _run(self, code: str) -> tuple[str, list[bytes]]:
        return _message(self._interpreter.run(code))

    async def _arun(self, code: str) -> tuple[str, list[bytes]]:
        return _message(await self._async_interpreter.run(code))

    def reset(self) -> None:
        """Forget all variables."""
        self._interpreter.reset()

    def close(self) -> None:
        self._interpreter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
