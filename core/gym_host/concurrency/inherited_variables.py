"""The environment variables that an outside program inherits from the host."""

import os
import re

_DEFAULT_NAMES = frozenset(
    {"PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE"}
    | {"SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"}
)
_LOCALE_NAME = re.compile(
    "LC_(ALL|ADDRESS|COLLATE|CTYPE|IDENTIFICATION|MEASUREMENT|MESSAGES|MONETARY|NAME|NUMERIC|PAPER|TELEPHONE|TIME)"
)


def get_default_variables() -> dict[str, str]:
    """Return the variables that a program needs in order to run on this machine. None holds a credential."""
    return {name: value for name, value in os.environ.items() if name in _DEFAULT_NAMES or _LOCALE_NAME.fullmatch(name)}
