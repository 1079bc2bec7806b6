"""What the encoder and the decoder agree on."""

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
