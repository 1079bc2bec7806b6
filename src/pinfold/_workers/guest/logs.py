"""Sends a worker's log records to the application, whose levels decide which are made.

No handler is added for this. The program finds `logging` unconfigured, so `basicConfig` and its kin work as in a new
process. Importing `logging` would slow every start and every fork, so this waits until the program imports it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from pinfold._workers.guest.after_import import after_import
from pinfold._workers.wire.protocol import LOG_EXTRA_TYPES, Handled, Levels, LogRecord


class Forwarder:
    def __init__(self, send: Callable[[LogRecord], None], may_send: Callable[[], bool]) -> None:
        self._send = send
        self._may_send = may_send
        self._wanted: Levels = {}
        self._applied: Levels | None = None  # None until `logging` is connected.
        self._is_waiting = False

    def adopt(self, levels: Levels) -> None:
        self._wanted = levels
        if "logging" in sys.modules:
            self._apply()
        elif not self._is_waiting:
            self._is_waiting = True
            after_import("logging", self._on_import)

    def _on_import(self, logging: object) -> None:
        self._applied = None
        self._apply()

    def _apply(self) -> None:
        """Only what the application has changed, so that a level which the program has set here stays."""
        if self._applied == self._wanted:
            return
        logging = sys.modules["logging"]
        if self._applied is None:
            self._connect(logging)
            self._applied = {"": logging.WARNING}
        for name in self._applied.keys() | self._wanted.keys():
            if self._applied.get(name) != self._wanted.get(name):
                logging.getLogger(name).setLevel(self._wanted.get(name, logging.NOTSET))
        self._applied = self._wanted

    def _connect(self, logging: Any) -> None:
        call_handlers, configure = logging.Logger.callHandlers, logging.basicConfig
        standard = {*vars(logging.makeLogRecord({})), "message", "asctime"}

        def call_handlers_and_forward(logger: Any, record: Any) -> None:
            handlers, ancestor = [], logger
            while ancestor:
                handlers += ancestor.handlers
                last, ancestor = ancestor, ancestor.propagate and ancestor.parent
            is_forwarded = last is logging.root and self._may_send()
            if handlers or not is_forwarded:
                call_handlers(logger, record)
            if is_forwarded:
                is_shown = any(_is_console(each) and record.levelno >= each.level for each in handlers)
                handled = Handled.ON_THE_CONSOLE if is_shown else Handled.ELSEWHERE if handlers else Handled.NOT
                try:
                    self._send(_as_data(record, standard, handled))
                except Exception:
                    logging.Handler().handleError(record)

        @functools.wraps(configure)
        def configure_if_asked(**options: object) -> None:
            """`logging.warning` and its kin call it when there is no handler, but the application may have one."""
            if sys._getframe(1).f_globals is not vars(logging):
                configure(**options)

        logging.Logger.callHandlers, logging.basicConfig = call_handlers_and_forward, configure_if_asked


def _is_console(handler: object) -> bool:
    stream = getattr(handler, "stream", None)
    return stream is sys.stderr or stream is sys.stdout


def _as_data(record: Any, standard: set[str], handled: Handled) -> LogRecord:
    traceback = sys.modules["logging"].Formatter().formatException(record.exc_info) if record.exc_info else ""
    traceback = "\n".join(filter(None, (traceback, record.stack_info)))  # As a formatter writes them.
    extra = {
        name: value if type(value) in LOG_EXTRA_TYPES else repr(value)
        for name, value in vars(record).items()
        if name not in standard
    }
    place = record.pathname, record.lineno, record.funcName or ""
    return LogRecord(record.name, int(record.levelno), *place, record.getMessage(), traceback, extra, int(handled))
