"""The environment variables that point a program at the proxy, and withhold the model's API key from it."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, urlsplit

from gym_host.models.settings import ModelSettings

PATH = "/v1/model-proxy"

_OVERRIDING_VARIABLES = ("OPENAI_API_BASE", "ANTHROPIC_API_KEY", "CODEX_API_KEY")
"""Some clients prefer these to the variables that the proxy sets."""
_KEY_NAME = re.compile("key|token|secret|pass|auth", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8
_MIN_QUERY_SECRET_LENGTH = 16


def build_program_variables(
    inherited: Mapping[str, str], model: ModelSettings, url: str, key: str, name: str
) -> dict[str, str]:
    query = urlsplit(str(model.url)).query
    values = [*(pair.partition("=")[2] for pair in query.split("&")), *(value for _, value in parse_qsl(query))]
    secrets = [value for value in values if len(value) >= _MIN_QUERY_SECRET_LENGTH]
    if model.api_key and (api_key := model.api_key.get_secret_value().strip()):
        secrets.append(api_key)
    filtered = {
        variable: value
        for variable, value in inherited.items()
        if variable not in _OVERRIDING_VARIABLES
        and not any(_contains_secret(variable, value, secret) for secret in secrets)
    }
    openai = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    return {**filtered, **openai, "ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": key, "GYM_HOST_MODEL": name}


def _contains_secret(variable: str, value: str, secret: str) -> bool:
    """Return whether `value` leaks `secret`. A short key, as local servers have, can occur in `PATH` by chance."""
    return secret in value and (len(secret) >= _MIN_SECRET_LENGTH or _KEY_NAME.search(variable) is not None)
