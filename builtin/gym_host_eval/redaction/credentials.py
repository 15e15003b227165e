"""Detects credentials by name and by format."""

import re
from collections.abc import Iterator

# Names are matched in the form `lower_case_with_underscores`.
_PASSWORD_NAME = re.compile(r"pass(word|wd|phrase)$")
_CREDENTIAL_NAME = re.compile(
    r"((^|api|access|auth|secret|private|model|hf|openai|master|admin|signing|encryption|license|subscription)_?key"
    r"|^gym_host_\w*key|(api|secret)_?keys|token|secret|_pass|pwd|credentials?|authorization|^auth)$"
)
_DATA_NAME = re.compile(
    r"(^|_)((sort|partition|range|cache|foreign|row|group|join|idempotency|object|answer|public)_?key"
    r"|(mon|don|tur|hoc|joc|whis|hot)key)$"
)
_TOKENIZER_NAME = re.compile(
    r"(^|_)(eo[sdt]|bos|pad|unk|sep|cls|mask|stop|start|end|special|image|think|answer)_?token$"
)
_AMBIGUOUS_NAME = re.compile(r"(key|auth)$|(^|_)(keys?|tokens?|secrets?|password|pass|pat|sig|signature)(_|$)")

_ISSUED_KEY = re.compile(r"(sk-|[sr]k_(live|test)_|gh[opsur]_|github_pat_|glpat-|hf_|xox[a-z]-|nvapi-|AIza)[\w-]{16,}")
_PATH = re.compile(r"(~|\.{0,2})/[\w ./@+-]*|[A-Za-z]:\\.*|[\w./-]+\.(json|pem|key|p12|txt|ya?ml|toml)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{20,}=*")
_MARKUP = re.compile(r"<[^<>]*>|\[[A-Z_/]*\]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_PRONOUNCEABLE = re.compile(r"(?=.*[aeiouy])(?!.*[^aeiouy]{5}).{3,15}", re.IGNORECASE)
_WORDS_AND_NUMBER = re.compile(r"\d{1,8}|\w{1,3}|([A-Z]+|[A-Z]?[a-z]+([A-Z][a-z]{2,})*(I[dD])?)\d{0,4}")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(?:(?P<flag>--[\w-]+)\s+(?!-)|(?P<name>[\w-]+)["']?\s*(?P<sign>[=:])\s*)"""
    r"""(?P<value>"[^"]*"|'[^']*'|[^\s&;]+))"""
)
_BEARER = re.compile(r"""bearer\s+([^\s&;,"']+)""", re.IGNORECASE)
URL_USERINFO = re.compile(r"://(?P<user>[^/:@\s]*)(?::(?!\d+/)(?P<password>(?:(?!://)\S)*))?@")

MIN_REDACTED_LENGTH = 16  # a short password such as "postgres" is also an ordinary word in transcripts
_MIN_RANDOM_LENGTH = 8
_MAX_PRONOUNCEABLE_FRACTION = 0.6


def find_credentials(name: str, text: str) -> Iterator[str]:
    """Yield `text` if it is a credential, and any credentials embedded in it, as in a URL or a command line."""
    candidates = [(name, text.strip())]
    for match in _ASSIGNMENT.finditer(text):
        value = match["value"].rstrip(",}").strip("'\"")
        if match["sign"] != ":" or _is_random_looking(value):  # prose has colons too
            candidates.append((match["flag"] or match["name"], value))
    for candidate_name, value in candidates:
        if _is_credential(candidate_name, value):
            yield value
            yield from filter(_is_random_looking, value.split(","))
    yield from _BEARER.findall(text)
    for login in URL_USERINFO.finditer(text):
        if login["password"]:
            yield login["password"]
        if len(login["user"]) >= MIN_REDACTED_LENGTH and _is_random_looking(login["user"]):
            yield login["user"]


def _is_credential(name: str, value: str) -> bool:
    """Classify by `name` if it is unambiguous. For names such as `STRIPE_KEY` and `LOOKUP_KEY`, `value` decides."""
    name = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()
    is_issued = _ISSUED_KEY.fullmatch(value) is not None
    if _PASSWORD_NAME.search(name) or (is_issued and _is_random_looking(value)):
        return True
    is_path = _PATH.fullmatch(value) and not (_BASE64.fullmatch(value) and _is_random_looking(value))
    if is_path or _MARKUP.fullmatch(value) or _DATA_NAME.search(name):
        return False
    if _CREDENTIAL_NAME.search(name) and not _TOKENIZER_NAME.search(name):
        return True
    if name.endswith(("key", "auth")) and (is_issued or re.search("secret|passw", value, re.IGNORECASE)):
        return True
    return _AMBIGUOUS_NAME.search(name) is not None and _is_random_looking(value)


def _is_random_looking(text: str) -> bool:
    """Return `False` for joined words and small numbers, such as `customer_lifetime_value`, `orderDate2024`."""
    pieces = re.findall(r"[A-Za-z0-9]+", text)
    if not all(map(_WORDS_AND_NUMBER.fullmatch, pieces)):
        return True
    words = _WORD.findall(text)
    pronounceable_length = sum(len(word) for word in words if _PRONOUNCEABLE.fullmatch(word))
    return (
        len(text) >= _MIN_RANDOM_LENGTH
        and bool(pieces)
        and pronounceable_length <= sum(map(len, words)) * _MAX_PRONOUNCEABLE_FRACTION
    )
