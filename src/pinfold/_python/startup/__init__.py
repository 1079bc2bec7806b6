"""The Python layer, inside the sandbox. It is advisory: it explains denials and stops mistakes and misuse.

Guards hold no rules. They find out what is being done and by whom, and ask the policy. Each interpreter pays for the
modules imported here, so whatever only a denial, a socket or a child process needs is loaded on first use.
"""

import errno

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from pinfold._session import Session

_LIMIT_BEHIND = {errno.EMFILE: "limit-open-files", errno.EFBIG: "limit-file-size"}
_IDS_BEFORE_SPEEDING_UP = 20_000


def install(session: "Session") -> None:
    from pinfold._python import calls, environment, files, hook, imports, wrapping
    from pinfold._python.calls import dynamic_code

    def guard_sockets(module: "ModuleType") -> None:
        from pinfold._python import network

        network.patch(module)

    ids = iter(range(_IDS_BEFORE_SPEEDING_UP))

    def count_id(_: object) -> None:
        if next(ids, None) is None:
            hook.off("builtins.id", count_id)
            try:
                from pinfold._python.startup.quiet_id import quiet_id
            except (ImportError, AttributeError, OSError):
                return  # Without ctypes, deepcopy is only slower.
            wrapping.on_load("copy", lambda module: vars(module).update(id=quiet_id))

    wrapping.install()
    files.install(session)
    environment.install(session)
    imports.install(session)
    hook.on("sys.excepthook", lambda arguments: _explain_uncaught(session, arguments[2]))
    hook.on("builtins.id", count_id)
    dynamic_code.install(session)
    hook.install()
    calls.install()  # After the hook, because sys.addaudithook is one of them.
    wrapping.on_load("_socket", guard_sockets)


def _explain_uncaught(session: "Session", error: object) -> None:
    if not isinstance(error, Exception) or hasattr(error, "denial"):
        return
    number = error.errno if isinstance(error, OSError) else None
    # These come first, because without a descriptor no module can be loaded.
    if isinstance(number, int) and (rule := session.policy.rule_for(_LIMIT_BEHIND.get(number, ""))):
        error.add_note(f"pinfold: the limit is '{rule.text}' ({rule.origin}); raise it to allow more")
    elif session.kernel:
        try:
            from pinfold._python.uncaught import note_for
        except (ImportError, OSError):
            return
        if note := note_for(error, session):
            error.add_note(note)
