"""What the code displays, as MIME bundles. Objects describe themselves by Jupyter's `_repr_*_` methods."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from pinfold._python.callers import call_as_program
from pinfold._workers.guest.after_import import after_import
from pinfold._workers.wire.interpreter import MAX_OUTPUTS

Bundle = dict[str, str | bytes]

_MAX_TEXT = 100_000  # Characters of a repr.
_MAX_SIZE = 64 * 2**20  # Of all that one run displays.
_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/json": "_repr_json_",
    "application/pdf": "_repr_pdf_",
}
_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")

# For the classes that are displayed in a way of their own.
displayers: dict[type, Callable[[Any], None]] = {}

_outputs: list[Bundle] = []
_size = 0
_is_cut = False


def install() -> None:
    after_import("PIL.Image", _adapt_pillow)
    after_import("plotly.basedatatypes", lambda module: displayers.update({module.BaseFigure: _show_plotly}))
    after_import("plotly.io._renderers", _adapt_plotly)


def take() -> tuple[list[Bundle], bool]:
    """What was displayed since the last time, and whether more was left out."""
    global _outputs, _size, _is_cut
    taken = _outputs, _is_cut
    _outputs, _size, _is_cut = [], 0, False
    return taken


def display(*objects: Any, raw: bool = False, **options: object) -> None:
    """Show objects, as a notebook does. With `raw`, each is a dict of MIME types and data already."""
    for thing in objects:
        if raw:
            publish(thing)
        elif not _display_in_its_own_way(thing):
            publish({"text/plain": text_of(thing), **_rich_forms(thing)})


def show_if_rich(value: object, text: str) -> None:
    """For the value of a run, which is in the result as text anyway."""
    if not _display_in_its_own_way(value) and (forms := _rich_forms(value)).keys() - {"text/plain"}:
        publish({**forms, "text/plain": text})


def text_of(value: object) -> str:
    text: str = call_as_program(repr, value)
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}... [cut: {len(text) - _MAX_TEXT:,} more characters]"


def publish(data: Mapping[str, object]) -> None:
    global _size, _is_cut
    bundle = {str(kind): _plain(kind, content) for kind, content in data.items() if content is not None}
    size = sum(map(len, bundle.values()))
    if len(_outputs) >= MAX_OUTPUTS or _size + size > _MAX_SIZE:
        _is_cut = True
    elif bundle:
        _outputs.append(bundle)
        _size += size


def _plain(kind: str, content: object) -> str | bytes:
    """Pictures as bytes and all else as text. Jupyter allows base64 for the first, and objects for JSON."""
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if isinstance(content, str):
        import binascii

        return binascii.a2b_base64(content) if kind in _BINARY else str.__str__(content)
    import json

    return json.dumps(content, default=str)


def _display_in_its_own_way(thing: object) -> bool:
    for cls in type(thing).__mro__:
        if cls in displayers:
            displayers[cls](thing)
            return True
    return False


def _rich_forms(thing: object) -> dict[str, object]:
    def ask(name: str, **arguments: object) -> Any:
        if not hasattr(type(thing), name):  # Not of the object: a mock would claim to have every method.
            return None
        try:
            answer = call_as_program(getattr(thing, name), **arguments)
        except NotImplementedError:
            return None
        except Exception as error:  # As in a notebook, the other forms are still shown.
            print(f"{type(thing).__name__}.{name} failed: {type(error).__name__}: {error}", file=sys.stderr)
            return None
        return answer[0] if isinstance(answer, tuple) and answer else answer  # The rest is metadata.

    bundle = ask("_repr_mimebundle_", include=None, exclude=None)
    forms = dict(bundle) if isinstance(bundle, dict) else {}
    for kind, method in _METHODS.items():
        is_redundant = kind in forms or (kind == "image/jpeg" and "image/png" in forms)
        if not is_redundant and (content := ask(method)) is not None:
            forms[kind] = content
    return forms


def _adapt_pillow(module: Any) -> None:
    def show(image: object, title: str | None = None) -> None:
        """Display this image."""
        display(image)

    module.Image.show = show


def _adapt_plotly(module: Any) -> None:
    class Renderer(module.ExternalRenderer):  # type: ignore[misc]
        def render(self, figure: object) -> None:
            _show_plotly(figure)

    module.renderers["pinfold"] = Renderer()
    module.renderers.default = "pinfold"


def _show_plotly(figure: object) -> None:
    io = importlib.import_module("plotly.io")
    publish(
        {
            "text/plain": "<plotly figure>",
            "application/vnd.plotly.v1+json": io.to_json(figure, validate=False),
            "text/html": io.to_html(figure, include_plotlyjs="cdn", full_html=False, validate=False),
        }
    )
