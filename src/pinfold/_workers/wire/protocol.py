"""The conversation between the application and a sandbox. Each request gets one final answer.

A request is the size of its head, the head (verb, options, sizes), and a pickle with its buffers.
The head is a pickle of built-in values, which cannot fail to load.
An answer is a message of `wire`.
"""

import pickle
import struct
from collections.abc import Sequence

HEAD_SIZE = struct.Struct("<I")

# The kinds of answer. LOG and TOOL come before the final one.
RESULT, ERROR, YIELD, LOG, TOOL = range(5)

# Once started, a template takes only these commands, each for one worker, and replies with a number.
COMMAND = struct.Struct("<cQ")
FORK = b"f"  # Comes with the worker's channel, stdout and stderr. The reply is 0 or an errno.
INTERRUPT = b"i"
END = b"e"  # The reply is the worker's exit status, as a returncode.
REPLY = struct.Struct("<i")

Request = list[bytes | memoryview]


def request(verb: str, options: object = None, pickled: Sequence[bytes | memoryview] = ()) -> Request:
    head = pickle.dumps((verb, options, list(map(len, pickled))))
    return [HEAD_SIZE.pack(len(head)) + head, *pickled]
