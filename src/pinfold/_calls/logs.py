"""How log records reach the application. Its levels decide what is sent, and its handlers what is shown."""

import logging
from collections.abc import Callable

from pinfold._errors import SandBoxProtocolError

Levels = dict[str, int]

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_SCALARS = (type(None), bool, int, float, str)


def levels() -> Levels:
    loggers = list(logging.root.manager.loggerDict.items())
    found = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level}
    return {name: int(level) for name, level in (found | {"": logging.root.level}).items()}


class Forwarder(logging.Handler):
    """The one handler inside a worker."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send
        self._levels: Levels = {}
        logging.root.addHandler(self)

    def adopt(self, levels: Levels) -> None:
        if levels != self._levels:
            for name, level in (dict.fromkeys(self._levels, logging.NOTSET) | levels).items():
                logging.getLogger(name).setLevel(level)
            self._levels = levels

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
            details = record.exc_info and logging.Formatter().formatException(record.exc_info)
            extra = {
                name: value if type(value) in _SCALARS else repr(value)
                for name, value in vars(record).items()
                if name not in _STANDARD
            }
            place = record.pathname, record.lineno, record.funcName or ""
            self._send((record.name, record.levelno, *place, message, details or "", extra))
        except Exception:
            self.handleError(record)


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
                        and type(value) in _SCALARS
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
