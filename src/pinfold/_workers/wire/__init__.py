"""What the application and the sandbox both need. Nothing here does I/O.

protocol, interpreter, isolate          the messages, and the order in which they may come
framing                                 where a message begins and ends
format, encode, decode, tables          values as data, never as code
plain_msgpack                           the parser of a message's body, for a Python without msgspec
values/                                 the types that can cross
fingerprint                             whether two processes have the same value
interpreter_signatures                  a tool's signature, made from its text
arguments                               checks of the public interface
error_description, error_rebuilding     exceptions as data
"""
