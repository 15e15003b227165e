"""Redacts secrets from rollouts files, which users share."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel

from gym_host.episodes.attachments import decode_content, encode_content, get_attachments
from gym_host.episodes.outcomes import Outcome
from gym_host.models.token_ids import NEMO_FIELDS
from gym_host.serialization import encode
from gym_host_eval.redaction.credentials import MIN_REDACTED_LENGTH, URL_USERINFO, find_credentials

_NAME = r"(?:key|token|secret|password|passwd|pwd|credentials?|authorization|auth)"
# These three decide the digests in `run.setup`: if one changes, the files that were written with it do not resume.
_SECRET_NAME = re.compile(
    r"((^|api|access|auth|secret|private|bearer|model|hf)[_-]?(key|token)|^auth"
    r"|secret|password|passwd|pwd|credentials?|authorization)$",
    re.IGNORECASE,
)
_NAMED_VALUE = re.compile(rf"({_NAME}\s*=\s*|--[\w-]*{_NAME}\s+|bearer\s+)([^\s&;]+)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*):(\S*)@")
_QUERY_VALUE = re.compile(rf"([?&][\w-]*{_NAME}=)[^\s&'\"]+", re.IGNORECASE)
_CREDENTIAL = r"gh[a-z]_[\w-]{1,100}\.[0-9a-f]{24}\.[\w-]*\.[\w-]{43}"
"""An episode's token or handle."""

REDACTED = "[secret]"
_MIN_REDACTED_LENGTH_IN_ERRORS = 4
_TRANSCRIPT_FIELDS = ("responses_create_params", "response")
_TOKEN_FIELDS = frozenset({"token_ids", "response_token_ids", "logprobs", *NEMO_FIELDS})
"""Fields that encode text as tokens, where a search for a secret cannot find it."""

_MAX_TRANSIENT_STRINGS = 4096


class _Registry:
    """Named strings with secrets that are in no settings model."""

    def __init__(self) -> None:
        self.permanent: set[tuple[str, str]] = set()
        self.transient: dict[tuple[str, str], None] = {}
        self.version = 0


_registry = _Registry()


def register_secrets(value: Any, *, is_permanent: bool = False) -> None:
    """Make every `Secrets` of this process redact the secrets in `value`.

    Each episode may register its own, so unless `is_permanent`, the least recently registered ones are dropped.
    """
    for pair in _iter_named_strings(value):
        if pair in _registry.permanent or not any(find_credentials(*pair)):
            continue
        _registry.version += pair not in _registry.transient
        _registry.transient.pop(pair, None)
        if is_permanent:
            _registry.permanent.add(pair)
        else:
            _registry.transient[pair] = None
        if len(_registry.transient) > _MAX_TRANSIENT_STRINGS:
            del _registry.transient[next(iter(_registry.transient))]


class Secrets:
    """The secrets among this process's variables, in `settings` and registered, and episodes' tokens and handles."""

    def __init__(self, settings: Iterable[Any] = ()) -> None:
        variables = {name: value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")}
        self._texts = list(_iter_named_strings([variables, *settings]))
        self._version = -1

    def _compile_patterns(self) -> None:
        if self._version == _registry.version:
            return
        version, texts = _registry.version, [*self._texts, *_registry.permanent, *_registry.transient]
        found = {secret.strip() for name, text in texts for secret in find_credentials(name, text)}
        logins = [login for _, text in texts for login in URL_USERINFO.finditer(text) if login["password"]]
        spellings = {form for secret in found for form in (secret, unquote(secret), encode(secret)[1:-1].decode())}
        known = sorted(spellings, key=len, reverse=True)
        long = [secret for secret in known if len(secret) >= MIN_REDACTED_LENGTH]
        short = [secret for secret in known if _MIN_REDACTED_LENGTH_IN_ERRORS <= len(secret) < MIN_REDACTED_LENGTH]
        url_password_patterns = [
            rf"(?<=://{re.escape(login['user'])}:){re.escape(login['password'])}(?=@)" for login in logins
        ]
        patterns = [_CREDENTIAL, *url_password_patterns, *map(re.escape, long)]
        self._pattern = re.compile("|".join(patterns))
        self._error_pattern = re.compile(
            "|".join([*patterns, *(rf"(?<!\w){re.escape(secret)}(?!\w)" for secret in short)])
        )
        self._encoded = [encode(secret)[1:-1] for secret in [*long, *(login[0] for login in logins)]]
        self._encoded_credential = re.compile(_CREDENTIAL.encode())
        self._version = version

    def redact(self, value: Any) -> Any:
        """Return the JSON `value` with each secret replaced by `[secret]`."""
        return self._redact_recursively(value) if self.occur_in(encode(value)) else value

    def occur_in(self, data: bytes) -> bool:
        """Return whether the encoded JSON `data` contains a secret."""
        self._compile_patterns()
        return any(secret in data for secret in self._encoded) or self._encoded_credential.search(data) is not None

    def redact_outcome(self, outcome: Outcome) -> Outcome:
        """Redact `outcome`. Error messages often quote URLs, so they are redacted more aggressively than results."""
        self._compile_patterns()
        outcome = outcome.materialize()
        for call in (outcome.result or outcome.partial or {}).get("tool_calls", ()):
            call.update({key: self.redact_error_text(call[key]) for key in ("exception", "traceback") if key in call})
        for entry in get_attachments(outcome.result or outcome.partial or {}):
            if "base64" in entry:
                text = (decode_content(entry) or b"").decode(errors="surrogateescape")
                del entry["base64"]
                entry |= encode_content(self._pattern.sub(REDACTED, text).encode(errors="surrogateescape"))
        redacted = outcome.map_record(self.redact)
        if outcome.failure is None:
            return replace(redacted, result=_withhold_if_changed(outcome.result, redacted.result))
        reason = self.redact_error_text(outcome.failure["failure_reason"])
        failure = {**self.redact(outcome.failure), "failure_reason": reason}
        return replace(redacted, failure=failure, partial=_withhold_if_changed(outcome.partial, redacted.partial))

    def redact_error_text(self, text: str) -> str:
        self._compile_patterns()
        text = _QUERY_VALUE.sub(rf"\1{REDACTED}", _URL_PASSWORD.sub(rf"\1:{REDACTED}@", text))
        return self._error_pattern.sub(REDACTED, text)

    def _redact_recursively(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(REDACTED, value)
        if isinstance(value, dict):
            return {self._redact_recursively(key): self._redact_recursively(item) for key, item in value.items()}
        return [self._redact_recursively(item) for item in value] if isinstance(value, list) else value


def remove_token_ids(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a result or rollout without token ids and log-probabilities, marked if it had recorded any."""
    fields = {key: _remove_token_fields(result[key]) for key in ("response", "ng_agent_observations") if key in result}
    if result.get("response", {}).get("token_ids"):
        fields["response"]["token_ids_withheld"] = True
    return {**result, **fields}


def _withhold_if_changed(original: Any, redacted: Any) -> Any:
    """Return `redacted`, without its token ids if its transcript is not that of `original`."""
    if redacted is original or all(original.get(key) == redacted.get(key) for key in _TRANSCRIPT_FIELDS):
        return redacted
    return remove_token_ids(redacted)


def _remove_token_fields(value: Any) -> Any:
    if isinstance(value, dict):  # `tools` holds schemas, whose properties may have any name
        kept = ((key, item) for key, item in value.items() if key not in _TOKEN_FIELDS or not item)
        return {key: item if key == "tools" else _remove_token_fields(item) for key, item in kept}
    return list(map(_remove_token_fields, value)) if isinstance(value, list) else value


def is_redacted_form(recorded: Any, value: Any) -> bool:
    """Return whether `recorded` equals `value` apart from its redacted secrets."""
    if isinstance(recorded, str) and isinstance(value, str) and REDACTED in recorded:
        return fnmatch.fnmatchcase(value, "*".join(map(glob.escape, recorded.split(REDACTED))))
    if isinstance(recorded, dict) and isinstance(value, dict):
        keys = recorded if recorded.keys() == value.keys() else value  # else a key was redacted, and the order is kept
        return is_redacted_form([[key, item] for key, item in recorded.items()], [[key, value[key]] for key in keys])
    if isinstance(recorded, list) and isinstance(value, list):
        return len(recorded) == len(value) and all(map(is_redacted_form, recorded, value, strict=True))
    return bool(recorded == value)


def is_secret(name: object, value: Any) -> bool:
    by_name = _SECRET_NAME.search(str(name)) is not None and not isinstance(value, int | float)
    return by_name or hasattr(value, "get_secret_value")


def strip_passwords(text: str) -> str:
    """Return a URL or a command line without its passwords and keys."""
    return _NAMED_VALUE.sub(r"\1", _URL_PASSWORD.sub(r"\1@", text))


def _iter_named_strings(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in `value` with its name. Strings nested in a secret inherit that secret's name."""
    if hasattr(value, "get_secret_value"):
        yield from _iter_named_strings(value.get_secret_value(), "password")
    elif isinstance(value, BaseModel | Mapping):
        is_inside_secret = is_secret(name, None) or name.endswith("api_keys")
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _iter_named_strings(item, name if is_inside_secret else str(key))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _iter_named_strings(item, name)
    elif value is not None and not isinstance(value, int | float):
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)  # such as a PostgresDsn
        yield name, f"http://{text}" if name.lower().endswith("_proxy") and "://" not in text else text
