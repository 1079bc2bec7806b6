"""The server behind `pinfold mcp`: one `Interpreter`, served over stdio.

The sandbox has neither of this process's stdin and stdout, so nothing that the code does can reach the protocol.
"""

import base64
import contextlib
from collections.abc import Sequence

from pinfold import AsyncInterpreter, Policy, SandBoxError, __version__
from pinfold._workers.host.interpreter.result import shorten
from pinfold.integrations import _for_models
from pinfold.integrations._extras import needs_extra

with needs_extra("mcp"):
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent

_MAX_FIGURES = 10
_MAX_FIGURE_BYTES = 3_000_000
_RUN_PYTHON = "Run Python code. Returns what it prints, the value of its last expression, and its matplotlib figures."


async def serve(policy: Policy, preload: Sequence[str]) -> None:
    """A host that cannot confine is an error here, before any client is answered."""
    policy, seconds = _for_models.policy_and_timeout(policy)
    async with contextlib.AsyncExitStack() as stack:
        try:
            interpreter = await stack.enter_async_context(AsyncInterpreter(policy, timeout=seconds, preload=preload))
        except SandBoxError:
            raise
        except Exception as error:  # Whatever a preloaded module raises.
            raise SandBoxError(f"cannot start the interpreter: {type(error).__name__}: {error}") from error
        await _make_server(interpreter).run_stdio_async()


def _make_server(interpreter: AsyncInterpreter) -> MCPServer:
    server: MCPServer = MCPServer("pinfold", version=__version__, log_level="WARNING")

    async def run_python(code: str) -> CallToolResult:
        try:
            result = await interpreter.run(code)
        except SandBoxError as error:  # The SDK would withhold the cause.
            raise ToolError(shorten(str(error))) from error
        text = TextContent(type="text", text=result.text)
        return CallToolResult(content=[text, *_figures(result.images)], is_error=result.error is not None)

    async def reset_python() -> str:
        """Forget all variables, imports and functions of earlier run_python calls, and their temporary files."""
        await interpreter.reset()
        return "The interpreter was reset."

    server.add_tool(run_python, description=f"{_RUN_PYTHON}\n{interpreter.instructions}")
    server.add_tool(reset_python, structured_output=False)
    return server


def _figures(images: list[bytes]) -> list[ContentBlock]:
    shown = [image for image in images if len(image) <= _MAX_FIGURE_BYTES][:_MAX_FIGURES]
    blocks: list[ContentBlock] = [
        ImageContent(type="image", data=base64.b64encode(image).decode(), mime_type="image/png") for image in shown
    ]
    if left_out := len(images) - len(shown):
        limits = f"a run returns at most {_MAX_FIGURES}, of at most {_MAX_FIGURE_BYTES:,} bytes each"
        blocks.append(TextContent(type="text", text=f"Figures left out: {left_out}; {limits}."))
    return blocks
