"""Confines part of a program: `sandbox`, `Interpreter`, `Executor` and `isolate`, all on one mechanism.

    host/    runs in the application, and reads hostile bytes
    guest/   runs in the sandbox, and is untrusted
    wire/    is what both need: the protocol, and how values and exceptions become data

`host` and `guest` never import each other. Start with `wire/protocol.py`. A program may use `@sandbox` and `sandboxes`
on either side, so `decorator.py` and `blocks.py` check their arguments and then hand over to one half or the other.
"""
