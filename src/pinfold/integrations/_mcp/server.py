"""The tools and the handlers. The SDK's low-level server is used because the list of resources keeps changing."""

import contextlib
from collections.abc import Sequence

from mcp import types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourcesListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS, is_version_at_least

from pinfold import AsyncInterpreter, Policy, RunResult, SandBoxError, __version__
from pinfold._workers.host.interpreter.result import shorten
from pinfold.integrations import _for_models
from pinfold.integrations._mcp.content import content_of
from pinfold.integrations._mcp.questions import can_be_asked
from pinfold.integrations._mcp.resources import Resources
from pinfold.integrations._mcp.runs import Runs

_RUN_PYTHON = "Run Python code. Returns what it prints, the value of its last expression, and its matplotlib figures."
_WITH_WORKSPACE = " Files that it writes in its working directory are handed to the user."
_WITH_ASKING = " If the code needs more than is allowed below, just run it: the user is asked, and may allow it."
_RESET_PYTHON = "Forget all variables, imports and functions of earlier run_python calls, and their temporary files."
_CODE = {"type": "string", "description": "The Python source to run."}
_FIRST_VERSION_WITH_LINKS = "2025-06-18"


async def serve(policy: Policy, preload: Sequence[str], workspace: str | None, *, ask: bool) -> None:
    """A host that cannot confine is an error here, before any client is answered."""
    policy, seconds = _for_models.policy_and_timeout(policy)
    runs = Runs()
    async with contextlib.AsyncExitStack() as stack:
        try:
            interpreter = AsyncInterpreter(
                policy, timeout=seconds, preload=preload, workspace=workspace, on_denial=runs.ask if ask else None
            )
            await stack.enter_async_context(interpreter)
        except SandBoxError:
            raise
        except Exception as error:  # Whatever a preloaded module raises.
            raise SandBoxError(f"cannot start the interpreter: {type(error).__name__}: {error}") from error
        stack.callback(runs.withdraw_question)
        await _Handlers(interpreter, runs, ask).serve()


class _Handlers:
    def __init__(self, interpreter: AsyncInterpreter, runs: Runs, ask: bool) -> None:
        self._runs = runs
        self._asks = ask and not interpreter.policy.locked
        self._interpreter = interpreter
        self._resources = Resources(interpreter)
        self._listeners = InMemorySubscriptionBus()

    async def serve(self) -> None:
        server = Server(
            "pinfold",
            version=__version__,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_templates,
            on_read_resource=self._read_resource,
            on_subscriptions_listen=ListenHandler(self._listeners),
        )
        options = server.create_initialization_options(NotificationOptions(resources_changed=True))
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, options)

    async def _list_tools(self, request: ServerRequestContext, _: object) -> types.ListToolsResult:
        purpose = _RUN_PYTHON + (_WITH_WORKSPACE if self._interpreter.workspace else "")
        purpose += _WITH_ASKING if self._asks and can_be_asked(request) else ""
        run_python = types.Tool(
            name="run_python",
            description=f"{purpose}\n{self._interpreter.instructions}",
            input_schema={"type": "object", "properties": {"code": _CODE}, "required": ["code"]},
        )
        no_arguments = {"type": "object", "properties": {}}
        reset_python = types.Tool(name="reset_python", description=_RESET_PYTHON, input_schema=no_arguments)
        return types.ListToolsResult(tools=[run_python, reset_python])

    async def _call_tool(
        self, request: ServerRequestContext, call: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            match call.name, call.arguments:
                case "run_python", {"code": str(code)}:
                    outcome = await self._runs.call(request, call, self._interpreter, code)
                    return await self._answer(request, outcome) if isinstance(outcome, RunResult) else outcome
                case "run_python", _:
                    return _text("run_python needs the argument 'code', which is a string.", is_error=True)
                case "reset_python", _:
                    self._runs.withdraw_question()
                    await self._interpreter.reset()
                    return _text("The interpreter was reset.")
        except SandBoxError as error:  # The SDK would withhold the cause.
            return _text(str(error), is_error=True)
        return _text(f"Unknown tool {call.name!r}. There are run_python and reset_python.", is_error=True)

    async def _answer(self, request: ServerRequestContext, result: RunResult) -> types.CallToolResult:
        content = content_of(result, self._resources)
        if not is_version_at_least(request.protocol_version, _FIRST_VERSION_WITH_LINKS):
            content = [
                types.TextContent(text=f"Resource: {block.uri}") if isinstance(block, types.ResourceLink) else block
                for block in content
            ]
        if result.files and request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            await self._listeners.publish(ResourcesListChanged())
        elif result.files:
            await request.session.send_resource_list_changed()
        return types.CallToolResult(content=content, is_error=result.error is not None)

    async def _list_resources(
        self, request: ServerRequestContext, page: types.PaginatedRequestParams | None
    ) -> types.ListResourcesResult:
        return await self._resources.list(page.cursor if page else None)

    async def _list_templates(self, request: ServerRequestContext, _: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[])

    async def _read_resource(
        self, request: ServerRequestContext, wanted: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return types.ReadResourceResult(contents=[await self._resources.read(wanted.uri)])


def _text(text: str, *, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=shorten(text))], is_error=is_error)
