"""Checks the shape of a worker's answers, and turns them into what the caller gets."""

from collections.abc import Callable
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._policy import Policy
from pinfold._workers.host import records
from pinfold._workers.host.channel import Message
from pinfold._workers.host.limits import name_limit
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.protocol import Answer, Callback
from pinfold._workers.wire.tables import Tables


def value_of(
    message: Message, function: object, policy: Policy, *, hint_of: Callable[[Any], Any] = lambda hint: hint
) -> Any:
    """What `function` returned, rebuilt by its annotation. Raises what it raised."""
    if message.kind == Answer.ERROR:
        failure = rebuild(message.value)
        name_limit(failure, policy)
        raise failure
    if not message.has_records:
        return message.value
    try:
        return records.rebuild(message.value, hint_of(records.return_hint(function)), Tables())
    except Unsendable as error:
        raise SandBoxProtocolError(str(error)) from None
    except Exception as error:
        raise SandBoxProtocolError(f"the result does not fit the return annotation: {error}") from error


def callback_of(message: Message) -> Callback:
    match message.value:
        case (int(number), str(name), tuple(args), dict(kwargs)) if not message.has_records:
            return Callback(number, name, args, kwargs)
    raise SandBoxProtocolError("the sandbox sent an invalid call of a tool")
