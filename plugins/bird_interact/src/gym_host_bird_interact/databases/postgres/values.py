"""Conversion of PostgreSQL text values to the Python values of psycopg2, which the benchmark's tests expect."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, Transformer
from psycopg.pq import Format
from psycopg.pq.abc import PGresult
from psycopg.types.range import Range

from gym_host_bird_interact.databases.base import Row

_TYPES = psycopg.adapters.types
_FIXED_WIDTH_OID = _TYPES["bpchar"].oid
_UNSORTABLE_OIDS = frozenset(
    oid
    for name in ("json", "jsonpath", "xml", "point", "line", "lseg", "box", "path", "polygon", "circle")
    for oid in (_TYPES[name].oid, _TYPES[name].array_oid)
)

_INTERVAL = re.compile(
    r"(?:([-+]?\d+) years? ?)?(?:([-+]?\d+) mons? ?)?(?:([-+]?\d+) days? ?)?(?:([-+]?)(\d+):(\d+):([\d.]+))?"
)


class _Binary(bytes):
    """Bytes that unpickle as a memoryview for test code. The host keeps bytes, which have a readable `str`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (bytes(self),)


class _Range(Range[Any]):
    """A range with psycopg2's class name. It unpickles as a plain `Range`: test code cannot import this module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Range, (self.lower, self.upper, self.bounds, self.isempty)


def _parse_date(text: str) -> date:
    return {"infinity": date.max, "-infinity": date.min}.get(text) or date.fromisoformat(text)


def _parse_timestamp(text: str) -> datetime:
    """Keep the server's UTC offset, so that the result does not depend on the local time zone database."""
    infinite = {"infinity": datetime.max, "-infinity": datetime.min}
    return infinite.get(text) or datetime.fromisoformat(text)


def _parse_timestamptz(text: str) -> datetime:
    timestamp = _parse_timestamp(text)
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _parse_time(text: str) -> time:
    return time.fromisoformat(re.sub("^24", "00", text))


def _parse_interval(text: str) -> timedelta:
    if (parts := _INTERVAL.fullmatch(text)) is None:
        raise ValueError("not in PostgreSQL's default style")
    years, months, days, sign, hours, minutes, seconds = parts.groups("0")
    time_part = timedelta(hours=int(hours), minutes=int(minutes), microseconds=int(Decimal(seconds).scaleb(6)))
    return timedelta(days=int(years) * 365 + int(months) * 30 + int(days)) + (-time_part if sign == "-" else time_part)


def _decode_text(data: Buffer) -> str:
    return str(data, errors="replace")


def _make_text_loader(parse: Callable[[str], Any]) -> type[Loader]:
    class TextLoader(Loader):
        def load(self, data: Buffer) -> Any:
            return parse(_decode_text(data))

    return TextLoader


def _wrap_loader(name: str, wrap: Callable[[Any], Any]) -> type[Loader]:
    """Return a loader that applies `wrap` to the values of psycopg's loader for the type `name`."""
    original = psycopg.adapters.get_loader(_TYPES[name].oid, Format.TEXT)

    class WrappedLoader(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            assert original is not None
            self._original = original(oid, context)

        def load(self, data: Buffer) -> Any:
            return wrap(self._original.load(data))

    return WrappedLoader


def _make_range_loader(name: str, class_name: str) -> type[Loader]:
    range_class = type(class_name, (_Range,), {})
    return _wrap_loader(name, lambda value: range_class(value.lower, value.upper, value.bounds, value.isempty))


_SAME_IN_PSYCOPG = (
    *("bool", "int2", "int4", "int8", "oid", "float4", "float8", "numeric", "json", "jsonb"),
    *("text", "varchar", "bpchar", "name", '"char"'),
)
_ONLY_IN_ARRAYS = ("int2vector", "oidvector")
_LOADERS = {
    "date": _make_text_loader(_parse_date),
    "timestamp": _make_text_loader(_parse_timestamp),
    "timestamptz": _make_text_loader(_parse_timestamptz),
    "time": _make_text_loader(_parse_time),
    "timetz": _make_text_loader(_parse_time),
    "interval": _make_text_loader(_parse_interval),
    "bytea": _wrap_loader("bytea", _Binary),
    **{name: _make_text_loader(int) for name in _ONLY_IN_ARRAYS},
    **{name: _make_text_loader(str) for name in ("inet", "cidr", "macaddr")},
    **{name: _make_range_loader(name, "NumericRange") for name in ("int4range", "int8range", "numrange")},
    "daterange": _make_range_loader("daterange", "DateRange"),
    "tsrange": _make_range_loader("tsrange", "DateTimeRange"),
    "tstzrange": _make_range_loader("tstzrange", "DateTimeTZRange"),
}
_CONVERTED_OIDS = frozenset(
    oid for name in (*_SAME_IN_PSYCOPG, *_LOADERS) for oid in (_TYPES[name].oid, _TYPES[name].array_oid)
) - {_TYPES[name].oid for name in _ONLY_IN_ARRAYS}
"""psycopg2 converts these types and their arrays. Any other, such as a multirange or `uuid[]`, stays one string."""


def _build_adapters() -> AdaptersMap:
    adapters = AdaptersMap(psycopg.adapters)
    for name, loader in _LOADERS.items():
        adapters.register_loader(name, loader)
    return adapters


_ADAPTERS = _build_adapters()


@cache
def _get_loader(oid: int) -> Callable[[Buffer], Any]:
    return Transformer(_ADAPTERS).get_loader(oid, Format.TEXT).load


class RowReader:
    """Converts the rows of one statement, independently of the connection's settings, which SQL can change."""

    def __init__(self, result: PGresult) -> None:
        types = [result.ftype(index) for index in range(result.nfields)]
        self.columns = tuple(_decode_text(result.fname(index) or b"") for index in range(result.nfields))
        self.padded_columns = frozenset(index for index, oid in enumerate(types) if oid == _FIXED_WIDTH_OID)
        self.unsortable_columns = frozenset(index for index, oid in enumerate(types) if oid in _UNSORTABLE_OIDS)
        self._loaders = [_get_loader(oid) if oid in _CONVERTED_OIDS else _decode_text for oid in types]

    def convert(self, cells: list[bytes | None]) -> Row:
        return tuple(map(_convert_cell, self._loaders, cells, strict=False))


def _convert_cell(load: Callable[[bytes], Any], cell: bytes | None) -> Any:
    if cell is None:
        return None
    try:
        return load(cell)
    except psycopg.Error, ValueError, ArithmeticError, RecursionError:
        # Python cannot represent some values, such as a date before year 1. psycopg2 raises an error for them.
        return _decode_text(cell)
