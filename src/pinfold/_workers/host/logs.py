"""Hands the log records of a worker's `Forwarder` to the application's own handlers."""

import logging
import sys

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire.protocol import LOG_EXTRA_TYPES, Handled, Levels

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def levels() -> Levels:
    loggers = list(logging.root.manager.loggerDict.items())
    found = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level}
    return {name: int(level) for name, level in (found | {"": logging.root.level}).items()}


def replay(data: object) -> None:
    match data:
        case (
            str(name),
            int(level),
            str(path),
            int(line),
            str(function),
            str(text),
            str(trace),
            dict(extra),
            int(done),
        ) if 0 <= level < 1000 and 0 <= line < 2**31:
            logger = _nearest_logger(name)
            if logger.isEnabledFor(level):
                record = logging.LogRecord(name, level, path, line, text, None, None, function)
                record.exc_text = trace or None
                for key, value in extra.items():
                    is_new = type(key) is str and key not in _STANDARD and not hasattr(record, key)
                    if is_new and type(value) in LOG_EXTRA_TYPES:
                        setattr(record, key, value)
                _handle(logger, record, done)
        case _:
            raise SandBoxProtocolError("the sandbox sent an invalid log record")


def _handle(logger: logging.Logger, record: logging.LogRecord, handled: int) -> None:
    """What a handler in the worker has written to the console is not written there again."""
    if handled == Handled.NOT or (handled == Handled.ELSEWHERE and logger.hasHandlers()):
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        ancestor: logging.Logger | None = logger
        while ancestor:
            for handler in ancestor.handlers:
                stream = getattr(handler, "stream", handler)
                if record.levelno >= handler.level and stream is not sys.stderr and stream is not sys.stdout:
                    handler.handle(record)
            ancestor = ancestor.parent if ancestor.propagate else None


def _nearest_logger(name: str) -> logging.Logger:
    """Loggers are never freed, so a worker's names must not create any."""
    name = name[:1000]
    while name and not isinstance(logging.root.manager.loggerDict.get(name), logging.Logger):
        name = name.rpartition(".")[0]
    return logging.getLogger(name)
