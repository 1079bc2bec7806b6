"""`RunResult`: how it is read from a worker's answer, and how it is worded for a language model."""

import contextlib
import dataclasses
from typing import Any

from pinfold._errors import Denial, SandBoxProtocolError, printable
from pinfold._workers.host.channel import Message
from pinfold._workers.wire.error_rebuilding import rebuild, rebuild_denials
from pinfold._workers.wire.interpreter import MAX_OUTPUTS
from pinfold._workers.wire.protocol import Answer

MAX_CHARACTERS = 20_000  # Of each part of a text. A model's context is smaller than a pipe.
_MAX_DENIALS = 10
_MAX_FILES = 50
_PNG = b"\x89PNG\r\n\x1a\n"
_STATE_LOST = "The interpreter was restarted: variables, imports and functions of earlier runs are gone."
_RESTORED = "The interpreter went back to its last snapshot: what later runs defined is gone, but their files are not."


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult:
    """What one run of an `Interpreter` did."""

    __module__ = "pinfold"

    value: Any = None  # That of the last expression, or its repr if it is not data.
    stdout: str = ""
    stderr: str = ""
    error: Exception | None = None
    traceback: str = ""  # Of the error, as Python would print it.
    denials: list[Denial] = dataclasses.field(default_factory=list)  # Also those that the code caught.
    images: list[bytes] = dataclasses.field(default_factory=list, repr=False)  # The PNG images among the outputs.
    truncated: bool = False  # Something was cut.
    state_lost: bool = False  # The variables of earlier runs are gone.
    restored: bool = False  # The lost state was replaced by that of the last snapshot.
    files: list[str] = dataclasses.field(default_factory=list)  # The workspace's, that the run made or changed.
    outputs: list[dict[str, str | bytes]] = dataclasses.field(default_factory=list, repr=False, compare=False)
    _value_text: str | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        """All of this, worded for a language model."""
        value = "" if self.value is None else f"Value:\n{shorten(value_text(self))}"
        text = join(output(self), value, side_effects(self), problems(self))
        return text or "The code ran, with no output and no value."


def read_result(message: Message) -> RunResult:
    """Checks the shape of an `Outcome`."""
    match message.value:
        case (value, None | str() as text, None | dict() as failure, list(denials), list(outputs), bool(is_cut)) if (
            message.kind == Answer.RESULT
            and not message.has_records
            and len(outputs) <= MAX_OUTPUTS
            and all(map(_is_bundle, outputs))
        ):
            traceback = failure.get("traceback") if failure else ""
            images = (bundle.get("image/png") for bundle in outputs)
            with contextlib.suppress(TypeError):
                return RunResult(
                    value=value,
                    error=None if failure is None else rebuild(failure),
                    traceback=traceback.rstrip() if isinstance(traceback, str) else "",
                    denials=rebuild_denials(denials),
                    images=[image for image in images if isinstance(image, bytes) and image.startswith(_PNG)],
                    truncated=is_cut,
                    outputs=outputs,
                    _value_text=text,
                )
    raise SandBoxProtocolError("the sandbox sent an invalid result")


def _is_bundle(bundle: object) -> bool:
    return type(bundle) is dict and all(
        type(kind) is str and type(data) in (str, bytes) for kind, data in bundle.items()
    )


def value_text(result: RunResult) -> str:
    if result._value_text is not None:
        return result._value_text
    try:
        return result.value if isinstance(result.value, str) else repr(result.value)
    except (ValueError, RecursionError) as error:  # Such as an integer of more digits than Python prints.
        return f"<{type(result.value).__name__} that cannot be shown: {error}>"


def output(result: RunResult) -> str:
    """What the code printed and displayed. Images and the last value are told of elsewhere."""
    bundles = [bundle for bundle in result.outputs if "image/png" not in bundle]
    if bundles and result._value_text is not None and bundles[-1].get("text/plain") == result._value_text:
        bundles.pop()
    displayed = join(*(shorten(_readable(bundle)) for bundle in bundles))
    return join(
        shorten(result.stdout),
        displayed and f"Displayed:\n{shorten(displayed)}",
        result.stderr and f"Standard error:\n{shorten(result.stderr)}",
    )


def _readable(bundle: dict[str, str | bytes]) -> str:
    plain = bundle.get("text/plain", "")
    is_placeholder = not isinstance(plain, str) or not plain or plain.startswith("<IPython.")
    forms = [bundle.get(f"text/{kind}") for kind in ("markdown", "latex", "html")] if is_placeholder else [plain]
    return next((form for form in forms if isinstance(form, str)), f"[{printable(', '.join(bundle))}]")


def side_effects(result: RunResult) -> str:
    more = f", and {len(result.files) - _MAX_FILES:,} more" if len(result.files) > _MAX_FILES else ""
    return join(
        f"Figures drawn: {len(result.images)}" if result.images else "",
        f"Files written: {shorten(printable(', '.join(result.files[:_MAX_FILES])))}{more}" if result.files else "",
    )


def problems(result: RunResult) -> str:
    error = "" if result.error is None else result.traceback or f"{type(result.error).__name__}: {result.error}"
    denials = [_explain(denial) for denial in result.denials[:_MAX_DENIALS]]
    loss = _RESTORED if result.restored else _STATE_LOST if result.state_lost else ""
    return join(shorten(error), shorten(join(*denials)), loss)


def _explain(denial: Denial) -> str:
    if denial.action == "limit":
        return f"The run reached the sandbox's limit '{printable(denial.rule)}'. Do less in one run."
    what = str(denial).partition("\n")[0]
    request = f"to add this line to the policy: {printable(denial.suggestion)}" if denial.suggestion else "about it."
    return (
        f"Refused by the sandbox: {what}\n"
        f"Trying again will not help. Work with what is allowed, or ask the user {request}"
    )


def shorten(text: str) -> str:
    """Keeps both ends. Lone surrogates are escaped, as they cannot be written as JSON in UTF-8."""
    if len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def join(*parts: str) -> str:
    return "\n\n".join(part.rstrip("\n") for part in parts if part)
