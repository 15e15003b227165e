"""Environments' own metrics and the summary's options, kept so that the viewer shows the figures that `eval` printed.

They are in a hidden directory beside the rollouts file, so that a pattern such as `runs/*` matches only rollouts.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from io import BufferedIOBase
from pathlib import Path
from typing import Any, BinaryIO, cast

from pydantic import TypeAdapter, ValidationError

from gym_host_eval.statistics.options import SummaryOptions

log = logging.getLogger(__name__)

Metrics = dict[str, dict[str, Any]]
"""By environment."""

_METRICS_DIRECTORY = ".gym-host"


def store_metrics(path: Path, report: Mapping[str, Any]) -> None:
    """Store the metrics and the non-default options of `report`. Call it once the file has its final content."""
    metrics = {name: part["metrics"] for name, part in report["environments"].items() if part["metrics"]}
    options = {name: report[name] for name in SummaryOptions.model_fields if name in report}
    has_options = SummaryOptions(**options) != SummaryOptions()
    try:
        if not (metrics or has_options or _has_stored_files(path, "options")):
            return
        with path.open("rb") as file:
            digest = compute_file_digest(file)
        metrics_path, options_path = (_get_stored_path(path, kind, digest) for kind in ("metrics", "options"))
        metrics_path.parent.mkdir(exist_ok=True)
        if metrics:
            metrics_path.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
        if has_options or options_path.exists():
            options_path.write_text(json.dumps(options) + "\n", encoding="utf-8")
    except OSError as error:
        log.warning("cannot store the metrics beside %s (%s), so gym-host view will lack them.", path, error.strerror)


def load_metrics(path: Path, get_digest: Callable[[], str]) -> tuple[Metrics, str | None]:
    """Return the metrics stored for the digest of the decompressed file, and the reason if they are unreadable."""
    if not _has_stored_files(path, "metrics"):
        return {}, None
    metrics_path = _get_stored_path(path, "metrics", get_digest())
    try:
        return TypeAdapter(Metrics).validate_json(metrics_path.read_bytes()), None
    except FileNotFoundError:
        return {}, None
    except OSError, ValidationError:
        return {}, f"{_METRICS_DIRECTORY}/{metrics_path.name} cannot be read"


def load_summary_options(path: Path, get_digest: Callable[[], str]) -> SummaryOptions | None:
    """Return the options stored for the digest of the decompressed file, if there are any."""
    if not _has_stored_files(path, "options"):
        return None
    try:
        return SummaryOptions.model_validate_json(_get_stored_path(path, "options", get_digest()).read_bytes())
    except OSError, ValidationError:
        return None


def compute_file_digest(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()


def _has_stored_files(path: Path, kind: str) -> bool:
    """Return whether any rollouts file in the directory has a stored file of this `kind`. That needs no digest."""
    return any((path.parent / _METRICS_DIRECTORY).glob(f"{kind}-*.json"))


def _get_stored_path(path: Path, kind: str, file_digest: str) -> Path:
    return path.parent / _METRICS_DIRECTORY / f"{kind}-{file_digest}.json"
