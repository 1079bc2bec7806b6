"""A `RunResult` as MCP's content: the text for the model, then what the code displayed, then links to its files."""

import base64

from mcp import types

from pinfold import RunResult
from pinfold._workers.host.interpreter.result import MAX_CHARACTERS
from pinfold.integrations._mcp.resources import Resources, contents

_MAX_FIGURES, _MAX_FIGURE_BYTES = 10, 3_000_000
_MAX_DOCUMENTS, _MAX_FILES = 10, 50
# A model's API rejects the whole conversation for one image that is not what it claims to be.
_PICTURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
# The other forms of a displayed object, the richest first.
_DOCUMENTS = ("image/svg+xml", "text/html", "application/pdf", "text/markdown", "text/latex", "application/json")
_FOR_THE_USER = types.Annotations(audience=["user"])  # The model has the plain form in the text.


def content_of(result: RunResult, resources: Resources) -> list[types.ContentBlock]:
    blocks: list[types.ContentBlock] = [types.TextContent(text=result.text)]
    figures = documents = shown_figures = 0
    room = MAX_CHARACTERS  # Many clients give an embedded document to the model, whoever it is meant for.
    for output in result.outputs:
        if picture := _picture_in(output):
            figures += 1
            if shown_figures < _MAX_FIGURES and len(picture[1]) <= _MAX_FIGURE_BYTES:
                shown_figures += 1
                blocks.append(types.ImageContent(mime_type=picture[0], data=base64.b64encode(picture[1]).decode()))
        elif mime_type := next((form for form in _DOCUMENTS if form in output), None):
            if (documents := documents + 1) > _MAX_DOCUMENTS:
                continue
            link = resources.keep(mime_type, data := output[mime_type])
            if len(data) > room:
                blocks.append(link.model_copy(update={"annotations": _FOR_THE_USER}))
            else:
                room -= len(data)
                document = contents(link.uri, mime_type, data)
                blocks.append(types.EmbeddedResource(resource=document, annotations=_FOR_THE_USER))
    blocks += map(resources.link_to_file, result.files[:_MAX_FILES])
    if figures > shown_figures:
        limits = f"a run returns at most {_MAX_FIGURES}, of at most {_MAX_FIGURE_BYTES:,} bytes each"
        blocks.append(types.TextContent(text=f"Figures left out: {figures - shown_figures}; {limits}."))
    if documents > _MAX_DOCUMENTS:
        note = f"Only the first {_MAX_DOCUMENTS} of {documents} displayed objects are attached in their rich form."
        blocks.append(types.TextContent(text=note))
    return blocks


def _picture_in(output: dict[str, str | bytes]) -> tuple[str, bytes] | None:
    for mime_type, start in _PICTURES.items():
        if isinstance(data := output.get(mime_type), bytes) and data.startswith(start):
            return mime_type, data
    return None
