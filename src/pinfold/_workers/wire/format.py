"""How values leave a sandbox: as data, never as code. This is what the encoder and the decoder agree on.

A message is a header, a body and blobs. The body is flat MessagePack, a list of steps and a list of atoms, so the
parser never recurses and the steps say how to nest the atoms. Blobs hold the contents of bytes and arrays.

The decoder builds only the types that this package lists, and its time and memory are bounded by the limits below.
"""

import struct

MAX_SIZE = 256 * 2**20  # Bytes in one message.
MAX_VALUES = 10_000_000  # Values in one message. An array or a string counts once.
MAX_DEPTH = 100
MAX_DECODED = 2**30  # Bytes that the decoded values may occupy, by a cautious estimate.

HEADER = struct.Struct("<BII")  # The kind of message, the size of the body, and the size of body and blobs.
ALIGNMENT = 16  # Of each blob, so that an array can use it in place.

# A step, and what follows it. A sequence is its length and then, if that is negative, a step for each item; if it is
# not, the items are all atoms.
ATOM = 0
LIST = 1  # a sequence
TUPLE = 2  # a sequence
SET = 3  # a sequence
FROZENSET = 4  # a sequence
DICT = 5  # a sequence of keys and one of values
BYTES = 6  # the size of a blob
ARRAY = 7  # a sequence of the dtype and the dimensions; the size of a blob
VALUE = 8  # a sequence of the name of a `Kind` and its parts
RECORD = 9  # a sequence of the fields of a `Record`


class Unsendable(TypeError):
    """A value that is not data, or is past a limit."""


class Malformed(ValueError):
    """A message that no encoder wrote, or that is past a limit."""


class Record:
    """An instance of a class of the program's. If `is_plain`, its content may stand in for it."""

    __slots__ = ("content", "is_plain", "name")

    def __init__(self, name: object, is_plain: object, content: object) -> None:
        if not isinstance(name, str) or not isinstance(is_plain, bool):
            raise Malformed("a record without a name")
        self.name, self.is_plain, self.content = name, is_plain, content
