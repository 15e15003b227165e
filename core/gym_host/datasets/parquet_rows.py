"""The rows of a Parquet file, converted to JSON values, since tasks are listed and recorded as JSON."""

import base64
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_jsonable_python

from gym_host.errors import ConfigurationError
from gym_host.serialization import decode

_Converter = Callable[[Any], Any]

_BATCH_ROWS = 256
_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")
_MEDIA_TYPES = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"%PDF-": "application/pdf",
}


def read_parquet_rows(source: IO[bytes], path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(location, row)` pairs. `source` must be seekable."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigurationError(
            f"{path} is Parquet, which needs pyarrow ({error}); install the extra gym-host[parquet], or pyarrow."
        ) from None
    number = 0
    try:
        file = pyarrow.parquet.ParquetFile(source, page_checksum_verification=True)
        names = file.schema_arrow.names
        for name, count in Counter(names).items():
            if count > 1:
                raise ConfigurationError(f"{path}: {count} columns are named {name!r}; rename all but one.")
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            columns = [_read_column(batch.column(name), name, path, number) for name in names]
            for values in zip(*columns, strict=True):
                number += 1
                yield f"{path}, row {number}", dict(zip(names, values, strict=True))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(
            f"{path} is a Parquet file that is damaged or cut short ({str(error).strip()}); download or write it again."
        ) from None


def _read_column(column: Any, name: str, path: Path, row_offset: int) -> list[Any]:
    arrow_type, convert = _get_conversion(column.type)
    values: list[Any] = []
    try:
        for scalar in column.cast(arrow_type):
            values.append(convert(scalar.as_py()))
    except (ValueError, OverflowError, NotImplementedError) as error:
        location = f"{path}, row {row_offset + len(values) + 1}"
        raise ConfigurationError(f"{location}: the column {name!r} cannot be read: {error}.") from None
    return values


def _get_conversion(arrow_type: Any) -> tuple[Any, _Converter]:
    """Return the Arrow type to cast to, and the function that converts a cast value to JSON."""
    arrow_type, convert = _get_non_null_conversion(arrow_type)
    return arrow_type, lambda value: None if value is None else convert(value)


def _get_non_null_conversion(arrow_type: Any) -> tuple[Any, _Converter]:
    import pyarrow
    from pyarrow import types

    if types.is_struct(arrow_type):
        members = {field.name: _get_conversion(field.type) for field in arrow_type}
        if len(members) < arrow_type.num_fields:
            return arrow_type, to_jsonable_python  # duplicate field names: pyarrow raises when they are read
        return (
            pyarrow.struct([(name, inner) for name, (inner, _) in members.items()]),
            lambda value: {name: convert(value[name]) for name, (_, convert) in members.items()},
        )
    if types.is_map(arrow_type):
        (keys, key), (items, item) = _get_conversion(arrow_type.key_type), _get_conversion(arrow_type.item_type)
        return pyarrow.map_(keys, items), lambda pairs: _build_object([(str(key(k)), item(v)) for k, v in pairs])
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        items, item = _get_conversion(arrow_type.value_type)
        return pyarrow.large_list(items), lambda values: [item(value) for value in values]
    if types.is_dictionary(arrow_type):
        return _get_conversion(arrow_type.value_type)
    if isinstance(arrow_type, pyarrow.BaseExtensionType) and arrow_type.extension_name != "arrow.uuid":
        if arrow_type.extension_name == "arrow.json":
            return arrow_type.storage_type, lambda text: decode(text.encode())
        return _get_conversion(arrow_type.storage_type)
    if types.is_timestamp(arrow_type):  # `datetime` has no nanoseconds, and the time zone may not be installed
        return pyarrow.int64(), lambda ticks: _format_timestamp(ticks, arrow_type.unit) + ("Z" if arrow_type.tz else "")
    if types.is_time(arrow_type):
        return pyarrow.string(), _strip_trailing_zeros
    if types.is_floating(arrow_type):  # via a string, float32 0.1 does not become 0.10000000149
        return pyarrow.string() if types.is_float32(arrow_type) else arrow_type, _convert_float
    if types.is_decimal(arrow_type):
        return arrow_type, lambda value: format(value, "f")
    return arrow_type, _convert_scalar


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a map has one key twice")
    return members


def _format_timestamp(ticks: int, unit: str) -> str:
    digits = _FRACTION_DIGITS[unit]
    seconds, fraction = divmod(ticks, 10**digits)
    return _strip_trailing_zeros(
        f"{(datetime(1970, 1, 1) + timedelta(seconds=seconds)).isoformat()}.{fraction:0{digits}}"
    )


def _strip_trailing_zeros(time: str) -> str:
    """Strip trailing fractional zeros, so that the result is independent of the column's time unit."""
    return time.rstrip("0").removesuffix(".") if "." in time else time


def _convert_float(value: Any) -> float | str | None:
    """NaN is how pandas writes a missing number."""
    if math.isnan(number := float(value)):
        return None
    return number if math.isfinite(number) else str(number)


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    return _convert_bytes(value) if isinstance(value, bytes) else to_jsonable_python(value)


def _convert_bytes(data: bytes) -> str:
    """Some programs write text as bytes. Other bytes become a data URL."""
    media_type = next((name for start, name in _MEDIA_TYPES.items() if re.match(start, data, re.DOTALL)), None)
    if media_type is None and not _CONTROL.search(data):
        with suppress(UnicodeDecodeError):
            return data.decode()
    return f"data:{media_type or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"
