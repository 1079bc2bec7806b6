"""What the application and the sandbox both need. Nothing here does I/O.

protocol, interpreter, isolate          the messages, and the order in which they may come
framing                                 where a message begins and ends
format, encode, decode, tables          values as data, never as code
values/                                 the types that can cross
fingerprint                             whether two processes have the same value
arguments                               checks of the public interface
error_description, error_rebuilding     exceptions as data
"""
