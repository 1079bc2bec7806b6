"""Sends a worker's log records to the application, whose levels decide which are made.

Importing `logging` would slow every start and every fork, so this waits until the program imports it.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

from pinfold._workers.wire.protocol import LOG_EXTRA_TYPES, Levels, LogRecord

if TYPE_CHECKING:
    import logging


class Forwarder:
    def __init__(self, send: Callable[[LogRecord], None]) -> None:
        self._send = send
        self._wanted: Levels = {}
        self._applied: Levels | None = None  # None until there is a handler.
        self._is_waiting = False

    def adopt(self, levels: Levels) -> None:
        self._wanted = levels
        if "logging" in sys.modules:
            self._apply()
        elif not self._is_waiting:
            self._is_waiting = True
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "logging" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_apply(module: ModuleType) -> None:
                execute(module)
                self._applied = None
                self._apply()

            vars(spec.loader)["exec_module"] = execute_and_apply
        return spec

    def _apply(self) -> None:
        if self._applied == self._wanted:
            return
        import logging

        if self._applied is None:
            logging.root.addHandler(self._make_handler())
        for name, level in (dict.fromkeys(self._applied or (), logging.NOTSET) | self._wanted).items():
            logging.getLogger(name).setLevel(level)
        self._applied = self._wanted

    def _make_handler(self) -> "logging.Handler":
        import logging

        send, standard = self._send, {*vars(logging.makeLogRecord({})), "message", "asctime"}

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                try:
                    details = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
                    extra = {
                        name: value if type(value) in LOG_EXTRA_TYPES else repr(value)
                        for name, value in vars(record).items()
                        if name not in standard
                    }
                    place = record.pathname, record.lineno, record.funcName or ""
                    send(LogRecord(record.name, record.levelno, *place, record.getMessage(), details, extra))
                except Exception:
                    self.handleError(record)

        return Handler()
