"""The rows of a CSV or TSV file, exported from a spreadsheet or written by hand."""

import csv
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

from gym_host.datasets.cells import Cells, normalize_name
from gym_host.datasets.file_content import Lines
from gym_host.errors import ConfigurationError

_Record = tuple[int, list[str]]
"""A row's first line number, and its cells."""

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\ud800"  # no decoded text has it
_SAMPLE_LINES = 200
_TITLE_ROWS = 10
_NAME = re.compile(r"\s*[^\W\d][\w .-]*")
_TOTALS_LABEL = re.compile(r"[^\w?]*(grand total|totals?|sum)[^\w?]*", re.IGNORECASE)
_NUMBER = re.compile(r"\W*\d[\W\d]*|-")
_MAX_CELL_CHARACTERS = 2**31 - 1
_FIELD_SIZE_LOCK = threading.RLock()
_NO_HEADER_HINT = "If the file has no header, give --columns."
_TITLE_HINT = "the first row must name the columns, so remove any title above it"


def read_table_rows(
    lines: Lines, path: Path, fields: Collection[str], columns: Sequence[str] | None = None
) -> Iterator[tuple[str, Cells]]:
    """Yield `(location, cells)` pairs. `lines` starts with a non-blank line. `fields` are the task class's.

    `columns` are the names from `--columns`, for a file that has no header.
    """
    known_names = {normalize_name(field) for field in fields}
    sample = list(islice(lines, _SAMPLE_LINES))
    if declaration := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', sample[0][1], re.IGNORECASE):
        separator, sample = declaration[1], sample[1:]
    elif columns is None:
        separator = _detect_separator(sample, path, known_names)
    else:
        separator = _find_headerless_separator(sample, path, len(columns))
    first_rows = _parse_sample(sample, separator)
    if columns is not None:
        _reject_header(first_rows, path, known_names.union(map(normalize_name, columns)))
        _reject_headerless_title(first_rows, path)
        padded = bool(first_rows) and all(_is_padded(cells) for _, cells in first_rows)
        yield from _build_headerless_rows(columns, _parse_records(chain(sample, lines), separator, path, padded), path)
        return
    _reject_title(first_rows, path, known_names)
    padded = _is_padded(first_rows[0][1]) if first_rows else False
    records = _parse_records(chain(sample, lines), separator, path, padded)
    if (header := next(records, None)) is not None:
        yield from _build_named_rows(header, records, path)


def _build_headerless_rows(
    columns: Sequence[str], records: Iterator[_Record], path: Path
) -> Iterator[tuple[str, Cells]]:
    first_width = None
    for line_number, cells in records:
        # As under a header, rows may end in additional empty cells only if all do.
        first_width = first_width or len(cells)
        if len(cells) != first_width or not _has_width(cells, len(columns)):
            raise _build_width_error(path, (line_number, cells), len(columns))
        yield f"{path}, line {line_number}", Cells(zip(columns, cells, strict=False))
    if first_width is not None:
        _reject_totals((line_number, cells), path)


def _has_width(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _build_width_error(path: Path, row: _Record, column_count: int) -> ConfigurationError:
    return ConfigurationError(
        f"{path}, line {row[0]} has {_format_cell_count(row[1])}, and --columns names {column_count}; name every "
        "column, put quotes around a cell that holds a separator or a line break, and remove any title or note."
    )


def _format_cell_count(cells: list[str]) -> str:
    return "one cell" if len(cells) == 1 else f"{len(cells)} cells"


def _reject_header(rows: list[_Record], path: Path, known_names: set[str]) -> None:
    """A name of one letter is no evidence of a header, since an option or an answer may be `A`."""
    for line_number, cells in rows[:_TITLE_ROWS]:
        names = [cell.strip() for cell in cells if cell.strip()]
        known_count = sum(len(name) > 1 and normalize_name(name) in known_names for name in names)
        if known_count >= (1 if line_number == rows[0][0] else 2) and all(map(_NAME.fullmatch, names)):
            raise ConfigurationError(
                f"{path}, line {line_number} is a header, and --columns is for a file that has none; "
                "leave it out, and rename columns with --map FIELD=COLUMN."
            )


def _reject_headerless_title(rows: list[_Record], path: Path) -> None:
    """A spreadsheet pads a title with empty cells, so it is a leading row with one value where later rows have more."""
    value_counts = [sum(1 for cell in cells if cell.strip()) for _, cells in rows]
    later_counts = list(dropwhile(lambda count: count == 1, value_counts))
    if later_counts and value_counts[0] == 1 and 1 not in later_counts:
        raise ConfigurationError(
            f"{path}, line {rows[0][0]} has only one value; if it is a title, remove it, or else move it further down."
        )


def _reject_totals(last_row: _Record, path: Path) -> None:
    line_number, cells = last_row
    label, *values = (cell.strip() for cell in cells if cell.strip())
    if len(cells) > 1 and _TOTALS_LABEL.fullmatch(label) and all(map(_NUMBER.fullmatch, values)):
        raise ConfigurationError(
            f"{path}, line {line_number} is a row of totals; remove it, or if it is a task, move it above another row."
        )


def _build_named_rows(header: _Record, records: Iterator[_Record], path: Path) -> Iterator[tuple[str, Cells]]:
    header_line, names = header[0], [name.strip() for name in header[1]]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ConfigurationError(
                f"{path}, line {header_line}: {count} columns are named {name!r}; rename all but one. {_NO_HEADER_HINT}"
            )
    min_width = max(column_number for column_number, name in enumerate(names, start=1) if name)
    first: _Record | None = None
    for line_number, cells in records:
        location, first = f"{path}, line {line_number}", first or (line_number, cells)
        # A row may end in more empty cells than the header has, if all do. In one row they mean an unquoted separator.
        if len(cells) < min_width or any(map(str.strip, cells[len(names) :])):
            raise _build_ragged_row_error(path, (line_number, cells), header)
        if len(cells) != len(first[1]) and max(len(cells), len(first[1])) > len(names):
            raise _build_ragged_row_error(path, (line_number, cells) if len(cells) > len(names) else first, header)
        if min_width > 1 and cells == header[1]:
            raise ConfigurationError(f"{location} repeats the header; remove it.")
        if line_number == first[0] and all(re.fullmatch(r"\s*(:?-+:?)?\s*", cell) for cell in cells):
            raise ConfigurationError(f"{location} only underlines the header; remove it.")
        for column_number, (name, cell) in enumerate(zip(names, cells, strict=False), start=1):
            is_row_number = column_number == 1 and cell.strip().isdecimal()  # pandas and R write one
            if not name and cell.strip() and not is_row_number:
                raise ConfigurationError(
                    f"{location} has a value in column {column_number}, which has no name in line {header_line}; "
                    f"{_TITLE_HINT}, and name every column."
                )
        yield location, Cells((name, cell) for name, cell in zip(names, cells, strict=False) if name)
    if first is not None:
        _reject_totals((line_number, cells), path)


def _build_ragged_row_error(path: Path, row: _Record, header: _Record) -> ConfigurationError:
    return ConfigurationError(
        f"{path}, line {row[0]} has {_format_cell_count(row[1])}, and the header in line {header[0]} has "
        f"{len(header[1])}; give each row a cell for each column, put quotes around a cell that holds a separator "
        "or a line break, and remove any title or note."
    )


def _parse_records(lines: Lines, separator: str, path: Path, padded: bool = False) -> Iterator[_Record]:
    """Yield the non-empty records."""
    consumed: list[tuple[int, str]] = []
    pushback: list[tuple[int, str]] = []

    def read_line() -> str | None:
        if (line := pushback.pop() if pushback else next(lines, None)) is None:
            return None
        consumed.append(line)
        return line[1]

    while True:
        consumed.clear()
        try:
            if (cells := _read_record(iter(read_line, None), separator, padded)) is None:
                return
        except csv.Error as error:
            # Many programs write TSV with no quoting, and so do people who type one column.
            is_unclosed = "end of data" in str(error)
            if separator != "\t" and (separator != _NO_SEPARATOR or is_unclosed):
                problem = (
                    "is never closed" if is_unclosed else f"is closed in line {consumed[-1][0]} before its cell ends"
                )
                raise ConfigurationError(
                    f'{path}, line {consumed[0][0]}: a quote {problem}; put quotes around the whole cell, and write "" '
                    "for each quote in it."
                ) from None
            pushback.extend(reversed(consumed[1:]))
            cells = consumed[0][1].removesuffix("\n").split(separator)
        else:
            if (
                separator == "\t"
                and len(consumed) > 1
                and _are_complete_rows([line for _, line in consumed], len(cells))
            ):
                raise ConfigurationError(
                    f"{path}, lines {consumed[0][0]} to {consumed[-1][0]} can be one row with a quoted line break, or "
                    "several rows with plain quotes; save the file as CSV or JSON Lines."
                )
        if any(map(str.strip, cells)):
            yield consumed[0][0], [cell.strip(" ") for cell in cells] if padded else cells


def _read_record(lines: Iterator[str], separator: str, padded: bool) -> list[str] | None:
    """`csv` has one field size limit for the whole process, 128 KiB by default, so it is raised only for this call."""
    with _FIELD_SIZE_LOCK:
        previous_limit = csv.field_size_limit(_MAX_CELL_CHARACTERS)
        try:
            return next(csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True), None)
        finally:
            csv.field_size_limit(previous_limit)


def _are_complete_rows(lines: list[str], width: int) -> bool:
    return width > 1 and all(line.count("\t") == width - 1 and not line.startswith("\t") for line in lines)


def _is_padded(header: list[str]) -> bool:
    """Return whether a space follows each separator, as in `prompt, answer`."""
    return any(header[1:]) and all(name.startswith(" ") for name in header[1:] if name)


def _parse_sample(sample: list[tuple[int, str]], separator: str) -> list[_Record]:
    """Return the records before the first parse error, which may only mean that `sample` ends inside a cell."""
    rows: list[_Record] = []
    with suppress(ConfigurationError):
        for row in _parse_records(iter(sample), separator, Path()):
            rows.append(row)
    return rows


def _detect_separator(sample: list[tuple[int, str]], path: Path, known_names: set[str]) -> str:
    """Return the separator that splits the header. Ties are broken by uniform row width, then by `known_names`."""
    tables = {separator: _parse_sample(sample, separator) for separator in _SEPARATORS}
    ranks = {
        separator: (
            all(len(cells) == len(rows[0][1]) for _, cells in rows),
            sum(normalize_name(name) in known_names for name in rows[0][1]),
            separator == "\t",
            not any(name.startswith(" ") for name in rows[0][1]),
        )
        for separator, rows in tables.items()
        if rows and len(rows[0][1]) > 1
    }
    if ranks:
        return _select_separator(ranks, f"{path}, line {sample[0][0]}")
    if normalize_name(sample[0][1].replace('"', "")) not in known_names:
        for rows in tables.values():
            _reject_title(rows, path, known_names)
            _reject_single_cell_header(rows, path)
    return _NO_SEPARATOR


def _find_headerless_separator(sample: list[tuple[int, str]], path: Path, column_count: int) -> str:
    """Return the separator that splits the most rows into `column_count` cells."""
    tables = {separator: rows for separator in _SEPARATORS if (rows := _parse_sample(sample, separator))}
    # A separator that gives every row the same width is the file's, even if --columns has another number of names.
    uniform = [
        separator
        for separator, rows in tables.items()
        if len(rows[0][1]) > 1 and len({len(cells) for _, cells in rows}) == 1 and (len(rows) > 1 or separator == "\t")
    ]
    if "\t" in uniform:
        return "\t"
    ranks = {
        separator: (match_count, not any(cell.startswith(" ") for _, cells in rows for cell in cells[1:]))
        for separator, rows in tables.items()
        if column_count > 1 and (match_count := sum(_has_width(cells, column_count) for _, cells in rows))
    }
    if ranks and (not uniform or not ranks.keys().isdisjoint(uniform)):
        return _select_separator(ranks, f"{path}, line {sample[0][0]}")
    if uniform:
        return uniform[0]
    # No row fits, so the separator only decides the error message.
    return _NO_SEPARATOR if column_count == 1 else max(_SEPARATORS, key=sample[0][1].count)


def _select_separator(ranks: Mapping[str, tuple[int, ...]], location: str) -> str:
    best = [separator for separator, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise ConfigurationError(
            f"{location}: both {best[0]!r} and {best[1]!r} can be the separator; add a first line such as sep={best[1]}"
        )
    return best[0]


def _reject_title(rows: list[_Record], path: Path, known_names: set[str]) -> None:
    """Raise `ConfigurationError` if a later row has the task's field names, which makes the first row a title."""
    header_candidates = [row for row in rows if any(normalize_name(cell) in known_names for cell in row[1])]
    if len(header_candidates) == 1 and header_candidates[0] in rows[1:_TITLE_ROWS]:
        line_number, cells = header_candidates[0]
        if all(_NAME.fullmatch(cell) for cell in cells if cell) and not _are_identifiers(rows[0][1], len(cells)):
            raise ConfigurationError(
                f"{path}, line {rows[0][0]} is above the header in line {line_number}; {_TITLE_HINT}."
            )


def _are_identifiers(names: list[str], count: int) -> bool:
    return len(names) == count and all(name.strip().isidentifier() for name in names)


def _reject_single_cell_header(rows: list[_Record], path: Path) -> None:
    for width, count in Counter(len(cells) for _, cells in rows[1:]).items():
        if width > 1 and 2 * count >= len(rows) - 1:
            line_number = next(line_number for line_number, cells in rows if len(cells) == width)
            raise ConfigurationError(
                f"{path}, line {rows[0][0]} has one cell, and line {line_number} has {width}; {_TITLE_HINT}. "
                "If the file has only one column, put quotes around its cells."
            )
