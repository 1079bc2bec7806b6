"""A Python executor for smolagents' `CodeAgent`. The code runs in an `Interpreter`, its tools in the application."""

import contextlib
import io
import keyword
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pinfold import Denial, Interpreter, Policy, RunResult, Template
from pinfold._workers.host.interpreter import result as wording
from pinfold.integrations import _for_models
from pinfold.integrations._extras import needs_extra

with needs_extra("smolagents"):
    import PIL.Image
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor

__all__ = ["PinfoldExecutor"]

_MAX_FIGURES, _MAX_PIXELS = 10, 16_000_000

# An answer ends the step, also inside the model's `try ... except Exception`.
_FINAL_ANSWER = """\
def final_answer(*args, **kwargs):
    _give_final_answer(*args, **kwargs)
    raise SystemExit
"""


class PinfoldExecutor(PythonExecutor):
    """For `CodeAgent(executor=...)`. `instructions` tells a model what the policy allows.

    With `step_callbacks=[executor.show_figures]` the model sees the figures that its code draws.
    `timeout` is for each step, with the time that its tools take. The other keywords are those of `Interpreter`.
    """

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        tools: Mapping[str, Callable[..., Any]] | None = None,
        async_tools: Mapping[str, Callable[..., Any]] | None = None,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        template: Template | None = None,
        workspace: str | os.PathLike[str] | None = None,
        on_denial: Callable[[Denial], bool | Awaitable[bool | None] | None] | None = None,
    ) -> None:
        policy, seconds = _for_models.policy_and_timeout(policy, timeout)
        self._interpreter = Interpreter(
            policy,
            tools=tools,
            async_tools=async_tools,
            timeout=seconds,
            preload=preload,
            template=template,
            workspace=workspace,
            on_denial=on_denial,
        ).__enter__()
        self._agents_tools: set[str] = set()
        self._variables: dict[str, Any] = {}
        self._answers: list[Any] = []
        self._figures: list[Any] = []  # Of the last step.
        self.instructions = self._interpreter.instructions
        self.state: dict[str, Any] = {}  # Where CodeAgent looks for the output of a step that failed.
        self.send_tools({})

    @property
    def interpreter(self) -> Interpreter:
        """For the workspace's files, snapshots, saved state and packages."""
        return self._interpreter

    def send_tools(self, tools: Mapping[str, Callable[..., Any]]) -> None:
        """Replaces the agent's tools. Those that the executor was given stay."""
        own = {name: tool for name, tool in self._interpreter.tools.items() if name not in self._agents_tools}
        if twice := tools.keys() & {*own, *self._interpreter.async_tools}:
            raise ValueError(f"both the agent and its PinfoldExecutor have a tool named {min(twice)!r}")
        others = dict(tools)
        final_answer: Callable[..., Any] = others.pop("final_answer", lambda answer: answer)
        others["_give_final_answer"] = lambda *args, **kwargs: self._answers.append(final_answer(*args, **kwargs))
        self._interpreter.tools, self._agents_tools = own | others, set(others)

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
        restart = wording.problems(RunResult(state_lost=self._prepare({})))
        result = self._interpreter.run(code_action)
        logs = self.state["_print_outputs"] = wording.join(restart, wording.output(result))
        self._figures = _open_images(result.images)
        if result.state_lost:
            self._prepare(self._variables)
        if self._answers:
            return CodeOutput(output=self._answers[0], logs=logs, is_final_answer=True)
        if result.error is not None:
            raise InterpreterError(wording.problems(result))
        logs = wording.join(logs, wording.side_effects(result), wording.problems(result))
        is_data = result.value is not None and not (isinstance(result.value, str) and result._value_text)
        output = self._figures[-1] if self._figures and not is_data else result.value
        return CodeOutput(output=output, logs=logs, is_final_answer=False)

    def show_figures(self, step: Any, agent: object = None) -> None:
        """A step callback that adds the step's figures to what the model observes. The model must take images."""
        figures, self._figures = self._figures, []
        if figures:
            step.observations_images = [*(step.observations_images or ()), *figures]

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


def _open_images(images: list[bytes]) -> list[Any]:
    """The code chose these bytes, so only the PNG reader sees them, and only those of a sane size."""
    opened = []
    for data in images[:_MAX_FIGURES]:
        with contextlib.suppress(Exception):
            image = PIL.Image.open(io.BytesIO(data), formats=["PNG"])
            if image.width * image.height <= _MAX_PIXELS:
                image.load()
                opened.append(image)
    return opened
