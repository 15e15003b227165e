"""Arguments that may be written `@FILE`."""

from pathlib import Path

from gym_host.paths import expand_path


def get_argument_path(argument: object) -> Path | None:
    """Return the file that a path or `@FILE` names. Text that is meant to begin with `@` is written `@@`."""
    if isinstance(argument, str) and argument.startswith("@") and not argument.startswith("@@"):
        return expand_path(argument[1:])
    return expand_path(argument) if isinstance(argument, Path) else None


def read_text_argument(argument: str | Path) -> str:
    """Return `argument`, or the content of the file that it names. Raises `ValueError`."""
    if (path := get_argument_path(argument)) is None:
        return str(argument).removeprefix("@")
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; for text that begins with @, write @@") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from None
    if not text:
        raise ValueError(f"{path} is empty")
    return text
