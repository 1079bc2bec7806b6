"""The body of a response on its way to the program: unpacked if need be, scrubbed of secrets, and packed again."""

import zlib
from collections.abc import Iterator

from pinfold._gateway.secrets import Scrubber, Swaps

# Each content coding that can be searched, with zlib's name for its format.
CODINGS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_RAW_DEFLATE = -15
_LARGEST_PIECE = 256 * 1024  # A few compressed bytes can stand for gigabytes.


class Body:
    """For a body that is not compressed."""

    def __init__(self, swaps: Swaps) -> None:
        self._scrubber = Scrubber(swaps)

    @property
    def is_holding(self) -> bool:
        return bool(self._scrubber.held)

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._scrubber.feed(data)

    def release(self) -> bytes:
        return self._scrubber.release()

    def finish(self) -> bytes:
        return self._scrubber.finish()


class CompressedBody(Body):
    """It keeps its coding, but is only stored: the way to the program is short. Damage raises `zlib.error`."""

    def __init__(self, swaps: Swaps, coding: bytes) -> None:
        super().__init__(swaps)
        self._format = CODINGS[coding]
        self._unpacker: zlib._Decompress | None = None
        self._packer = zlib.compressobj(0, wbits=self._format)

    def feed(self, data: bytes) -> Iterator[bytes]:
        has_more = False
        while data or has_more:
            if self._unpacker is None or self._unpacker.eof:  # gzip may have several members.
                # Some servers leave out the header of `deflate`, whose first four bits are always 8.
                is_raw = self._format == CODINGS[b"deflate"] and data[0] & 0x0F != zlib.DEFLATED
                self._unpacker = zlib.decompressobj(_RAW_DEFLATE if is_raw else self._format)
            piece = self._unpacker.decompress(data, _LARGEST_PIECE)
            data = self._unpacker.unused_data if self._unpacker.eof else self._unpacker.unconsumed_tail
            has_more = len(piece) == _LARGEST_PIECE and not self._unpacker.eof
            yield self._packed(self._scrubber.feed(piece))

    def release(self) -> bytes:
        return self._packed(super().release())

    def finish(self) -> bytes:
        if self._unpacker is None:
            return b""
        if not self._unpacker.eof:
            raise zlib.error("the compressed body is cut short")
        return self._packer.compress(super().finish()) + self._packer.flush()

    def _packed(self, text: bytes) -> bytes:
        return self._packer.compress(text) + self._packer.flush(zlib.Z_SYNC_FLUSH) if text else b""
