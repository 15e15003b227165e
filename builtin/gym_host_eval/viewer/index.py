"""The index of a rollouts file: its summary, its table, and the offset of each rollout's line."""

import copy
import os
import time
import zlib
from array import array
from bisect import bisect_left
from contextlib import suppress
from pathlib import Path
from typing import Any

from gym_host.errors import ConfigurationError, HostError
from gym_host.serialization import encode
from gym_host_eval.rollouts.reader import Rollout, parse_rollout, wrap_read_errors
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.stored_metrics import Metrics, compute_file_digest, load_metrics, load_summary_options
from gym_host_eval.viewer.distribution import build_histogram
from gym_host_eval.viewer.lines import SkippedLines, check_empty_file, open_seekable
from gym_host_eval.viewer.models import ModelScores
from gym_host_eval.viewer.search import TextSearch
from gym_host_eval.viewer.table import Table

_MAX_SEARCHES = 8
_SEARCH_BLOCK_BYTES = 1 << 16
_SEARCH_SLICE_SECONDS = 0.1
_REWRITTEN = "The file has been rewritten since it was read; refresh."


class Index:
    """Keeps the file open, so its rows stay readable after another file is renamed to its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = Table()
        self._searches: dict[str, TextSearch] = {}
        self.skipped = self._permanently_skipped = SkippedLines()
        self._offsets, self._lengths, self._checksums = array("Q"), array("Q"), array("I")
        self._end_offset = self._line_count = 0
        """The offset after the last complete line, and the number of line breaks before it."""
        self._is_rewritten = False
        self._digest: str | None = None
        self._cached_report: tuple[Metrics, dict[str, Any]] | None = None
        with wrap_read_errors(path):
            self._last_stat = path.stat()
            self._file, self._is_copy = open_seekable(path)
        try:
            self.scores = ModelScores(self._load_options() or SummaryOptions())
            self._read_from_end_offset()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read_appended_lines(self) -> bool:
        """Read the lines that have been added. Return `False` if the file has changed in another way."""
        with suppress(OSError, ConfigurationError):  # building a new index reports the error
            current_stat, last_stat = self.path.stat(), self._last_stat
            if self._is_rewritten or not os.path.samestat(current_stat, last_stat):
                return False
            if (current_stat.st_size, current_stat.st_mtime_ns) == (last_stat.st_size, last_stat.st_mtime_ns):
                return True
            if (
                current_stat.st_size > last_stat.st_size
                and not self._is_copy
                and self.table
                and self._read_line(len(self.table) - 1)
            ):
                self._digest = None
                self._read_from_end_offset()
                self._last_stat = current_stat
                return True
        return False

    def has_outdated_options(self) -> bool:
        """Return whether `eval` has stored other summary options since the file was indexed."""
        return self._load_options() not in (None, self.scores.options)

    def advance_search(self, text: str) -> TextSearch:
        """Continue the search for `text` for `_SEARCH_SLICE_SECONDS`, so that other requests are served in between."""
        search = self._searches.pop(text) if text in self._searches else TextSearch(text)
        self._searches[text] = search
        if len(self._searches) > _MAX_SEARCHES:
            del self._searches[next(iter(self._searches))]
        deadline = time.monotonic() + _SEARCH_SLICE_SECONDS
        while (first := search.scanned_count) < len(self.table) and time.monotonic() < deadline:
            start = self._offsets[first]
            end = bisect_left(self._offsets, start + _SEARCH_BLOCK_BYTES, first)
            self._seek(start)
            if search.may_match(block := self._file.read(self._offsets[end - 1] + self._lengths[end - 1] - start)):
                for row in range(first, end):
                    offset = self._offsets[row] - start
                    if search.may_match(line := block[offset : offset + self._lengths[row]]):
                        if zlib.crc32(line) != self._checksums[row]:
                            self._is_rewritten = True
                            raise HostError(409, _REWRITTEN)
                        search.scan_line(row, line)
            search.scanned_count = end
        return search

    def get_row(self, row: int) -> dict[str, Any]:
        """Return the table's row. Its `checksum` tells a page whether the rollout that it shows has been replaced."""
        return {**self.table.get_row(row), "checksum": self._checksums[row]}

    def read_rollout(self, row: int) -> bytes:
        """Return a rollout's JSON as stored, unless the page needs a field that a migration adds."""
        if not 0 <= row < len(self.table):
            raise HostError(404, f"The file has {len(self.table)} rollouts, and none at that index.")
        if (line := self._read_line(row)) is None:
            raise HostError(409, _REWRITTEN)
        response = (rollout := parse_rollout(line) or {}).get("response")
        if isinstance(response, dict) and response.get("unknown_tool_calls"):
            return encode(rollout)
        return line.decode("utf-8-sig").strip().encode()

    def build_overview(self) -> dict[str, Any]:
        metrics, no_metrics = load_metrics(self.path, self._get_file_digest)
        if self._cached_report is None or self._cached_report[0] != metrics:
            combined, names = self._build_report("", metrics), sorted(self.scores.by_model)
            models = {name: self._build_report(name, {}) if len(names) > 1 else combined for name in names}
            self._cached_report = metrics, {**combined, "models": models}
        return {
            "file": self.path.name,
            "path": str(self.path),
            "setup": next(iter(self.scores.setups), {}),
            "setups": self.scores.setups,
            "mixed_settings": self.scores.find_mixed_settings(),
            "copies": self.table.count_duplicates(),
            "truncated_lines": self.skipped.truncated,
            "stray_lines": self.skipped.stray,
            "skipped_lines": self.skipped.first,
            "no_metrics": no_metrics,
            **self._cached_report[1],
        }

    def _build_report(self, model: str, metrics: Metrics) -> dict[str, Any]:
        summary = self.scores.get_run(model).summary
        report = summary.report(metrics)
        for name, statistics in [("", report), *report["environments"].items()]:
            statistics["distribution"] = build_histogram(self.table.get_graded_rewards(name, model))
            statistics["agent_tools"] = self.table.count_agent_calls(name, model)
        return {**report, "failure_examples": summary.failure_examples}

    def _load_options(self) -> SummaryOptions | None:
        return load_summary_options(self.path, self._get_file_digest)

    def _get_file_digest(self) -> str:
        if self._digest is None:
            self._file.seek(0, os.SEEK_END)
            self._digest = compute_file_digest(self._file)
        return self._digest

    def _read_line(self, row: int) -> bytes | None:
        self._seek(self._offsets[row])
        line = self._file.read(self._lengths[row])
        self._is_rewritten = self._is_rewritten or zlib.crc32(line) != self._checksums[row]
        return None if self._is_rewritten else line

    def _seek(self, offset: int) -> None:
        self._file.seek(0, os.SEEK_END)  # drops the buffer, which may hold bytes that have since changed
        self._file.seek(offset)

    def _read_from_end_offset(self) -> None:
        self._cached_report, self.skipped = None, self._permanently_skipped
        self._seek(self._end_offset)
        for data in self._file:
            is_complete = data.endswith(b"\n")
            try:
                if (rollout := parse_rollout(data)) is not None:
                    self._add(rollout, data)
            except ValueError as error:
                if not is_complete:  # the writer may still complete it
                    self.skipped = copy.deepcopy(self.skipped)
                self.skipped.add(self._line_count + 1, data, error)
                if not is_complete:
                    break
            self._end_offset += len(data)
            self._line_count += is_complete
        if not self.table:
            check_empty_file(self._file, self.path)

    def _add(self, rollout: Rollout, data: bytes) -> None:
        self.scores.add(rollout)
        self.table.add(rollout)
        self._offsets.append(self._end_offset)
        self._lengths.append(len(data))
        self._checksums.append(zlib.crc32(data))


class FollowedFile:
    """The index of the file that is currently at a path."""

    def __init__(self, path: Path) -> None:
        self.index = Index(path)

    def refresh(self) -> None:
        """Raises `ConfigurationError` if the file can no longer be read, and keeps the previous index."""
        if not self.index.read_appended_lines() or self.index.has_outdated_options():
            old, self.index = self.index, Index(self.index.path)
            old.close()

    def close(self) -> None:
        self.index.close()
