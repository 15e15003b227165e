"""Validation of arguments against JSON Schemas, which may be malformed. Imported on first use."""

import contextlib
import functools
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from gym_host.tools.specs import ToolArgumentsError

_MAX_REPORTED_ERRORS = 5
_MAX_MESSAGE_LENGTH = 300


def check_arguments(schema: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Raise `ToolArgumentsError` unless `arguments` match `schema`. Invalid keywords are ignored."""
    errors: list[ValidationError] = []
    with contextlib.suppress(Unresolvable, RecursionError):  # an unresolvable or circular $ref
        errors.extend(islice(_build_validator(json.dumps(schema)).iter_errors(arguments), _MAX_REPORTED_ERRORS))
    if errors:
        raise ToolArgumentsError("; ".join(_describe_error(error) for error in errors))


def _describe_error(error: ValidationError) -> str:
    message = error.message
    if len(message) > _MAX_MESSAGE_LENGTH:  # it starts with the rejected value and ends with the rule
        message = f"{message[: _MAX_MESSAGE_LENGTH // 3]} ... {message[-2 * _MAX_MESSAGE_LENGTH // 3 :]}"
    field = ".".join(str(part) for part in error.absolute_path)
    return f"{field}: {message}" if field else message


@functools.lru_cache(maxsize=4096)
def _build_validator(schema_text: str) -> Validator:
    schema = json.loads(schema_text)
    if not isinstance(schema.get("$schema", ""), str):
        del schema["$schema"]
    _drop_invalid_uris(schema)
    draft = validators.validator_for(schema, default=Draft202012Validator)
    _drop_invalid_keywords(schema, draft)
    # An empty registry has no way to retrieve anything, so no $ref is ever fetched.
    validator: Validator = _ignore_unresolvable_refs(draft)(schema, registry=Registry())
    return validator


def _drop_invalid_uris(node: Any) -> None:
    if isinstance(node, dict):
        for keyword in ("$schema", "$id", "id", "$ref", "$dynamicRef"):
            try:
                urlsplit(node[keyword] if isinstance(node.get(keyword), str) else "")
            except ValueError:
                del node[keyword]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _drop_invalid_uris(child)


def _drop_invalid_keywords(schema: dict[str, Any], draft: Any) -> None:
    meta = draft(draft.META_SCHEMA, format_checker=draft.FORMAT_CHECKER)
    while error := next(meta.iter_errors(schema), None):
        owner, keyword = schema, None
        node: Any = schema
        for step in error.absolute_path:
            if isinstance(node, dict):
                owner, keyword = node, step
            node = node[step]
        if keyword is None:
            schema.clear()
        else:
            del owner[str(keyword)]


@functools.cache
def _ignore_unresolvable_refs(draft: Any) -> Any:
    validate_ref = draft.VALIDATORS["$ref"]

    def validate_resolvable_ref(validator: Any, target: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
        with contextlib.suppress(Unresolvable):
            yield from validate_ref(validator, target, instance, schema)

    return validators.extend(draft, {"$ref": validate_resolvable_ref})  # type: ignore[no-untyped-call]
