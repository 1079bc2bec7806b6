"""What the sandbox backends of all frameworks share: commands and files, in one `AsyncInterpreter`.

    sandbox.py   runs in the application, and believes nothing that comes out
    inside.py    runs in the sandbox

The frameworks expect file operations to follow links, to respect permissions and to take any path that a command can
take. So none is done by the application. Each is a run of a function of `inside.py`, to which the policy applies as it
does to a command, and the application sees only bytes. Commands are concurrent, so the interpreter is free for that.
"""
