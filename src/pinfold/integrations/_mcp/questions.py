"""A refusal as an elicitation: the form that the user sees, and what their reply means."""

from mcp import types
from mcp.server import ServerRequestContext

from pinfold import Denial
from pinfold._denial import printable, verb_of

_FORM = {
    "type": "object",
    # A field, and not the bare "accept", which a client might give by itself to a form that asks for nothing.
    "properties": {"allow": {"type": "boolean", "title": "Allow it", "default": False}},
    "required": ["allow"],
}


def can_be_asked(request: ServerRequestContext) -> bool:
    """A client that names no mode of elicitation has forms. In mcp 2.0, the SDK's own check ignores the modes."""
    capabilities = request.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def form_for(denial: Denial) -> types.ElicitRequestFormParams:
    """The rule comes first, so that no name which the code chose can push it out of sight."""
    message = (
        f"Allow this rule until the server ends?\n{printable(denial.suggestion)}\n"
        f"The sandboxed code wants to {verb_of(denial.action)} '{printable(denial.target)}'."
    )
    return types.ElicitRequestFormParams(message=message, requested_schema=_FORM)


def answer_in(reply: object) -> bool | None:
    """None if the user dismissed the form. That is a refusal too, but the question may be asked again."""
    if not isinstance(reply, types.ElicitResult) or reply.action == "cancel":
        return None
    return reply.action == "accept" and (reply.content or {}).get("allow") is True
