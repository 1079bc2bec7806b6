"""What describes a type that can cross, and the time zones that several such types hold."""

import datetime as dt
import functools
from collections.abc import Callable
from typing import Any

from pinfold._workers.wire.format import Malformed

Zone = str | tuple[dt.timedelta, str | None] | None
ZONE = (str, tuple, type(None))


class Kind:
    """`build` is given only parts of exactly the listed types. `cost` estimates the bytes that its result holds."""

    def __init__(
        self,
        split: Callable[[Any], tuple[object, ...]],
        parts: tuple[type | tuple[type, ...], ...],
        build: Callable[..., object],
        cost: Callable[..., int] = lambda *parts: 256,
    ) -> None:
        self.split = split
        self.parts = [part if isinstance(part, tuple) else (part,) for part in parts]
        self.build = build
        self.cost = cost


def split_zone(zone: dt.tzinfo | None, moment: dt.datetime | None) -> Zone:
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz
    if isinstance(name, str):
        return name
    offset = zone.utcoffset(moment)
    if offset is None:
        return None
    name = zone.tzname(moment)
    return offset, None if name == dt.timezone(offset).tzname(None) else name


def build_zone(zone: Zone) -> dt.tzinfo | None:
    if zone is None:
        return None
    if isinstance(zone, tuple):
        offset, name = zone
        return dt.timezone(offset) if name is None else dt.timezone(offset, name)
    import zoneinfo

    if zone not in _zone_names():  # zoneinfo would turn any other name into a path and an import.
        raise Malformed("an unknown time zone")
    return zoneinfo.ZoneInfo(zone)


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()
