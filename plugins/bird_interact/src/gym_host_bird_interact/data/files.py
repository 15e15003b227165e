"""Readers for text, JSON and JSON Lines files. Their errors name the file and the line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from gym_host import ConfigurationError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path} ({error.strerror}): check data_dir and ground_truth.") from None
    except UnicodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text: save it as UTF-8.") from None


def read_object(path: Path) -> dict[str, Any]:
    return _parse(read_text(path), str(path))


def read_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location, object) for each line of a JSON Lines file. The location is for error messages."""
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            location = f"{path}, line {line_number}"
            yield location, _parse(line, location)


def validate_row[ModelT: BaseModel](model: type[ModelT], row: dict[str, Any], location: str) -> ModelT:
    """Validate `row` as `model`. Errors name the field but omit its value, which may be ground truth."""
    try:
        return model.model_validate(row)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise ConfigurationError(f"{location}: fix the field {field} ({first_error['msg']}).") from None


def _parse(text: str, location: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{location} is not valid JSON ({error}): fix it or download it again.") from None
    if not isinstance(value, dict):
        raise ConfigurationError(f"{location} must contain a JSON object: fix it or download it again.")
    return value
