"""Hands the log records of a worker's `Forwarder` to the application's own handlers."""

import logging

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire.protocol import LOG_EXTRA_TYPES, Levels

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def levels() -> Levels:
    loggers = list(logging.root.manager.loggerDict.items())
    found = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level}
    return {name: int(level) for name, level in (found | {"": logging.root.level}).items()}


def replay(data: object) -> None:
    match data:
        case (str(name), int(level), str(path), int(line), str(function), str(message), str(details), dict(extra)) if (
            0 <= level < 1000 and 0 <= line < 2**31
        ):
            logger = _nearest_logger(name)
            if logger.isEnabledFor(level):
                record = logging.LogRecord(name, level, path, line, message, None, None, function)
                record.exc_text = details or None
                for key, value in extra.items():
                    if (
                        type(key) is str
                        and type(value) in LOG_EXTRA_TYPES
                        and key not in _STANDARD
                        and not hasattr(record, key)
                    ):
                        setattr(record, key, value)
                logger.handle(record)
        case _:
            raise SandBoxProtocolError("the sandbox sent an invalid log record")


def _nearest_logger(name: str) -> logging.Logger:
    """Loggers are never freed, so a worker's names must not create any."""
    name = name[:1000]
    while name and not isinstance(logging.root.manager.loggerDict.get(name), logging.Logger):
        name = name.rpartition(".")[0]
    return logging.getLogger(name)
