"""Puts secrets into the headers of a request, and takes them out of a response.

A placeholder is as long as its secret, so a response keeps its length and its ranges.
"""

import base64
import binascii
import ctypes
import json
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote_from_bytes

from pinfold._policy.language.http_rules import Origin

Headers = list[tuple[bytes, bytes]]
# What must not reach the sandbox, and the text of the same length that takes its place.
Swaps = dict[bytes, bytes]

# A server takes these for a URL, for the length of a message, or for a part of the response to send.
_NEVER_FILLED = frozenset(
    b"host referer origin destination link location content-location content-length transfer-encoding range".split()
)
_TOKEN_CHARACTERS = (string.ascii_letters + string.digits + "-_.~+/=%\\").encode()
# What Go, Gson and .NET escape in JSON although they need not, and how.
_JSON_ESCAPES = ((b"<>&", "\\u%04x"), (b"<>&='", "\\u%04x"), (b"<>&'+\"`", "\\u%04X"))
_SHORTEST_ENCODED = 12  # A shorter piece of base64 would turn up by chance.
# Every byte of a download is searched for each spelling, and the C library does that three times as fast as `bytes`.
_memmem = ctypes.CDLL(None).memmem
_memmem.argtypes, _memmem.restype = (ctypes.c_char_p, ctypes.c_size_t) * 2, ctypes.c_void_p
_WORTH_A_C_CALL = 8192


class Secret(NamedTuple):
    value: bytes
    placeholder: bytes
    origins: Sequence[Origin]


class Secrets:
    def __init__(self, secrets: Iterable[Secret]) -> None:
        self._secrets = list(secrets)
        self.swaps: Swaps = dict(pair for secret in self._secrets for pair in _spellings(secret))

    def fill(self, origin: Origin, headers: Headers) -> tuple[Headers, Swaps]:
        """The headers with this origin's secrets in them, and what to take out of the response."""
        own = {secret.placeholder: secret.value for secret in self._secrets if origin in secret.origins}
        if not own:
            return headers, self.swaps
        filled, swaps = [], self.swaps
        for name, value in headers:
            scheme, _, credentials = value.partition(b" ")
            if name.lower() == b"authorization" and scheme.lower() == b"basic":
                given = _from_base64(credentials.strip())
                if (real := swapped(given, own)) != given:
                    swaps = {base64.b64encode(real): base64.b64encode(given), **swaps}
                    value = b"Basic " + base64.b64encode(real)
            holds_url = b"://" in value and name.lower() not in (b"authorization", b"cookie")
            filled.append((name, value if holds_url or name.lower() in _NEVER_FILLED else swapped(value, own)))
        return filled, swaps


def swapped(text: bytes, swaps: Swaps) -> bytes:
    for old, new in swaps.items():
        if len(text) < _WORTH_A_C_CALL or _memmem(text, len(text), old, len(old)):
            text = text.replace(old, new)
    return text


def _from_base64(text: bytes) -> bytes:
    try:
        return base64.b64decode(text + b"==")
    except binascii.Error:
        return b""


def _spellings(secret: Secret) -> list[tuple[bytes, bytes]]:
    """The secret as it is, and as a server would write it into a URL, into JSON or into base64."""
    value, placeholder = secret.value, secret.placeholder
    found = [(value, placeholder)]
    for safe in ("", "/"):
        escaped = [quote_from_bytes(bytes([byte]), safe).encode() for byte in value]
        alike = (
            b"%c" % byte if len(text) == 1 else b"%%%02X" % byte
            for text, byte in zip(escaped, placeholder, strict=True)
        )
        in_url = b"".join(alike)
        found.append((b"".join(escaped), in_url))
        found.append((b"".join(text if len(text) == 1 else text.lower() for text in escaped), in_url))
    in_json = json.dumps(value.decode("latin-1"))[1:-1].encode()
    texts = [in_json, in_json.replace(b"/", b"\\/")]
    for characters, form in _JSON_ESCAPES:
        each = (form % byte if byte in characters else json.dumps(chr(byte))[1:-1] for byte in value)
        texts.append("".join(each).encode())
    found += [(text, placeholder.ljust(len(text), b"_")) for text in texts]
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for lead in range(3):  # The characters that do not depend on the bytes around the secret.
            inner = slice((lead * 4 + 2) // 3, (lead + len(value)) * 4 // 3)
            if len(text := encode(bytes(lead) + value)[inner]) >= _SHORTEST_ENCODED:
                found.append((text, encode(bytes(lead) + placeholder)[inner]))
    return found


class Scrubber:
    """Swaps secrets in a stream, wherever its pieces are cut.

    The end of a piece may be the start of a secret, so it must wait for the next. If only a true start waited, code
    that has the server echo its guesses could learn a secret from what arrives late, a character at a time. So every
    end waits that could be a part of any token, until the server has gone quiet.
    """

    def __init__(self, swaps: Swaps) -> None:
        self._swaps = swaps
        self._longest = max(map(len, swaps))
        self._characters = _TOKEN_CHARACTERS + b"".join(swaps).translate(None, _TOKEN_CHARACTERS)
        self.held = b""

    def feed(self, data: bytes) -> bytes:
        text = swapped(self.held + data, self._swaps)
        end = text[len(text) - min(self._longest - 1, len(text)) :]
        return self._hold(text, len(end) - len(end.rstrip(self._characters)))

    def release(self) -> bytes:
        """For a stream that has gone quiet: all but what really is the start of a secret."""
        text = self.held
        starts = (at for at in range(len(text)) if any(secret.startswith(text[at:]) for secret in self._swaps))
        return self._hold(text, len(text) - next(starts, len(text)))

    def finish(self) -> bytes:
        return self._hold(self.held, 0)

    def _hold(self, text: bytes, size: int) -> bytes:
        self.held = text[len(text) - size :]
        return text[: len(text) - size]
