"""The server behind `pinfold mcp`: one `Interpreter`, served over stdio.

`server.py` answers requests, `runs.py` follows a run while it lasts, `questions.py` words its questions,
`content.py` words its result, and `resources.py` serves the files. The sandbox has neither of this process's stdin and
stdout, so the code cannot reach the protocol.
"""

from pinfold.integrations._extras import needs_extra

with needs_extra("mcp"):
    from pinfold.integrations._mcp.server import serve

__all__ = ["serve"]
