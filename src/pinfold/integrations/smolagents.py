"""A Python executor for smolagents' `CodeAgent`. The code runs in an `Interpreter`, its tools in the application."""

import keyword
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold import Interpreter, Policy, RunResult
from pinfold.integrations import _for_models
from pinfold.integrations._extras import needs_extra

with needs_extra("smolagents"):
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor

__all__ = ["PinfoldExecutor"]

# An answer ends the step, also inside the model's `try ... except Exception`.
_FINAL_ANSWER = """\
def final_answer(*args, **kwargs):
    _give_final_answer(*args, **kwargs)
    raise SystemExit
"""


class PinfoldExecutor(PythonExecutor):
    """For `CodeAgent(executor=...)`. `instructions` tells a model what the policy allows.

    `timeout` is for each step, with the time that its tools take. `preload` is as for `Interpreter`.
    """

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        timeout: float | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self._interpreter = Interpreter(policy, timeout=timeout, preload=preload).__enter__()
        self._seconds = _for_models.seconds_for_each_run(self._interpreter.policy, timeout)
        self._variables: dict[str, Any] = {}
        self._answers: list[Any] = []
        self.instructions = _for_models.describe(self._interpreter.policy, self._seconds)
        self.state: dict[str, Any] = {}  # Where CodeAgent looks for the output of a step that failed.
        self.send_tools({})

    def send_tools(self, tools: Mapping[str, Callable[..., Any]]) -> None:
        others = dict(tools)
        final_answer: Callable[..., Any] = others.pop("final_answer", lambda answer: answer)
        others["_give_final_answer"] = lambda *args, **kwargs: self._answers.append(final_answer(*args, **kwargs))
        self._interpreter.tools = others

    def send_variables(self, variables: Mapping[str, Any]) -> None:
        # smolagents accepts any key in `additional_args`, though code can use only those that are names.
        named = {
            name: value for name, value in variables.items() if name.isidentifier() and not keyword.iskeyword(name)
        }
        self._prepare(named)
        self._variables |= named

    def __call__(self, code_action: str) -> CodeOutput:
        self._answers.clear()
        self.state.clear()
        restart = _for_models.problems(RunResult(state_lost=self._prepare({})))
        result = self._interpreter.run(code_action, timeout=self._seconds)
        logs = self.state["_print_outputs"] = _for_models.join(restart, _for_models.output(result))
        if result.state_lost:
            self._prepare(self._variables)
        if self._answers:
            return CodeOutput(output=self._answers[0], logs=logs, is_final_answer=True)
        if result.error is not None:
            raise InterpreterError(_for_models.problems(result))
        logs = _for_models.join(logs, _for_models.problems(result))
        return CodeOutput(output=result.value, logs=logs, is_final_answer=False)

    def cleanup(self) -> None:
        """End the sandbox. `with CodeAgent(...)` calls this."""
        self._interpreter.close()

    def _prepare(self, variables: dict[str, Any]) -> bool:
        """Define `final_answer` and the variables. Returns whether the worker had died since the last step."""
        result = self._interpreter.run(_FINAL_ANSWER, variables, timeout=_for_models.DEFAULT_SECONDS)
        was_lost = result.state_lost
        if was_lost:
            result = self._interpreter.run(
                _FINAL_ANSWER, self._variables | variables, timeout=_for_models.DEFAULT_SECONDS
            )
        if result.error is not None:
            raise result.error
        return was_lost
