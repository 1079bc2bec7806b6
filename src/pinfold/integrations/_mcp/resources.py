"""What a client can read: the workspace's files, and displayed objects that were too large to be in a result.

The URIs are not `file:` ones. A client might open those by itself, and follow a link that the code had put there.
"""

import base64
import contextlib
import itertools
import mimetypes
import os
import urllib.parse

from mcp import MCPError, types

from pinfold import AsyncInterpreter, SandBoxError
from pinfold._errors import printable

MAX_FILE_BYTES = 20 * 2**20  # A file travels as one line of JSON.
_MAX_KEPT_BYTES, _MAX_KEPT = 64 * 2**20, 1000
_PAGE = 1000
_WORKSPACE, _DISPLAYED = "workspace:///", "displayed:///"

Contents = types.TextResourceContents | types.BlobResourceContents


class Resources:
    def __init__(self, interpreter: AsyncInterpreter) -> None:
        self._interpreter = interpreter
        self._numbers = itertools.count(1)
        self._kept: dict[str, tuple[str, str | bytes]] = {}  # By URI, the oldest first.

    def link_to_file(self, path: str) -> types.ResourceLink:
        return types.ResourceLink(uri=_uri_of(path), name=printable(path), mime_type=_type_of(path))

    def keep(self, mime_type: str, data: str | bytes) -> types.ResourceLink:
        """Makes a displayed object readable, until newer ones need its room."""
        name = f"{next(self._numbers)}{mimetypes.guess_extension(mime_type) or ''}"
        self._kept[_DISPLAYED + name] = mime_type, data
        while len(self._kept) > _MAX_KEPT or sum(len(kept) for _, kept in self._kept.values()) > _MAX_KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return types.ResourceLink(uri=_DISPLAYED + name, name=name, mime_type=mime_type)

    async def list(self, cursor: str | None) -> types.ListResourcesResult:
        """A cursor is the URI of the last file on the page before."""
        try:
            paths = await self._interpreter.files.list() if self._interpreter.workspace else []
        except (OSError, SandBoxError) as error:
            raise MCPError(types.INTERNAL_ERROR, printable(str(error))) from error
        last = _path_of(cursor or "")
        later = [path for path in paths if path > last]
        page = [types.Resource(uri=_uri_of(p), name=printable(p), mime_type=_type_of(p)) for p in later[:_PAGE]]
        return types.ListResourcesResult(resources=page, next_cursor=page[-1].uri if len(later) > _PAGE else None)

    async def read(self, uri: str) -> Contents:
        if uri in self._kept:
            return contents(uri, *self._kept[uri])
        try:
            if not uri.startswith(_WORKSPACE):
                raise ValueError("it is neither a file of the workspace nor a recently displayed object")
            data = await self._interpreter.files.read(path := _path_of(uri), max_bytes=MAX_FILE_BYTES)
        except (OSError, ValueError, SandBoxError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise MCPError(types.INVALID_PARAMS, printable(f"cannot read {uri}: {cause}"), {"uri": uri}) from error
        with contextlib.suppress(UnicodeDecodeError):
            if b"\0" not in data and _type_of(path) != "application/pdf":
                return contents(uri, _type_of(path) or "text/plain", data.decode())
        return contents(uri, _type_of(path) or "application/octet-stream", data)


def contents(uri: str, mime_type: str, data: str | bytes) -> Contents:
    if isinstance(data, bytes):
        return types.BlobResourceContents(uri=uri, mime_type=mime_type, blob=base64.b64encode(data).decode())
    return types.TextResourceContents(uri=uri, mime_type=mime_type, text=data.encode(errors="replace").decode())


def _uri_of(path: str) -> str:
    return _WORKSPACE + urllib.parse.quote(os.fsencode(path))


def _path_of(uri: str) -> str:
    return os.fsdecode(urllib.parse.unquote_to_bytes(uri.removeprefix(_WORKSPACE)))


def _type_of(path: str) -> str | None:
    mime_type, compression = mimetypes.guess_type(f"/{path}")  # With the slash, no name passes for a `data:` URL.
    return None if compression else mime_type
