"""A suite's directory: its report, and the runs that the report's cells open."""

from pathlib import Path

from gym_host.errors import HostError
from gym_host_eval.report.data import Report
from gym_host_eval.report.sources import read_report_with_paths
from gym_host_eval.suite.layout import RunName, find_runs
from gym_host_eval.viewer.files import Files
from gym_host_eval.viewer.index import FollowedFile

_MAX_OPEN_RUNS = 4


class Suite:
    """A run is named by its file's path below the directory. Methods raise `ConfigurationError` as `report` does."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._report: Report = {}
        self._file_versions: list[tuple[Path, int, int]] = []
        self._paths: dict[str, Path] = {}
        self._open_runs: dict[str, tuple[FollowedFile, Files]] = {}
        """The most recently used is last."""
        self.read_report()

    def close(self) -> None:
        for file, _ in self._open_runs.values():
            file.close()

    def read_report(self) -> Report:
        """Return the report, in which each result has its `run`. The files are read again only if one has changed."""
        stats = {path: path.stat() for path in find_runs(self.directory).values()}
        if (
            versions := [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]
        ) != self._file_versions:
            report, paths = read_report_with_paths([self.directory], allow_changes=True)
            runs = {name: path.relative_to(self.directory).as_posix() for name, path in paths.items()}
            for result in report["results"]:
                result["run"] = runs[RunName(result["model"], result["benchmark"])]
            self._report = {**report, "directory": self.directory.resolve().name}
            self._paths, self._file_versions = {runs[name]: path for name, path in paths.items()}, versions
        return self._report

    def open_run(self, run: str) -> Files:
        if run not in self._paths:
            raise HostError(404, f"The suite has no run {run[:200]!r}.")
        if (opened := self._open_runs.pop(run, None)) is None:
            file = FollowedFile(self._paths[run])
            opened = file, Files([file])
        self._open_runs[run] = opened
        if len(self._open_runs) > _MAX_OPEN_RUNS:
            self._open_runs.pop(next(iter(self._open_runs)))[0].close()
        return opened[1]
