"""Reads suite directories and rollouts files into a report, and names each file's model and benchmark."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gym_host.errors import ConfigurationError
from gym_host_eval.report.data import Report, build_report
from gym_host_eval.rollouts.runs import get_setup, read_run
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.summary import Summary
from gym_host_eval.suite.layout import RunName, RunRecord, find_runs, get_run_name, get_stem, read_manifest

log = logging.getLogger(__name__)


@dataclass
class _Run:
    path: Path
    name: RunName
    summary: dict[str, Any]
    task_hashes: set[int] = field(default_factory=set)
    """Empty for a file of a suite, whose path gives its name."""


def read_report(paths: Sequence[Path], options: SummaryOptions | None = None, *, allow_changes: bool = False) -> Report:
    """Read each file once. Raises `ConfigurationError` as `summary` does."""
    return read_report_with_paths(paths, options, allow_changes=allow_changes)[0]


def read_report_with_paths(
    paths: Sequence[Path], options: SummaryOptions | None = None, *, allow_changes: bool = False
) -> tuple[Report, dict[RunName, Path]]:
    """Return the report, and the rollouts file of each of its results."""
    expected: list[RunName] = []
    runs: dict[Path, _Run] = {}
    for path in paths:
        expected += read_manifest(path)
        for file, record in _iter_files(path):
            if file.resolve() in runs:
                raise ConfigurationError(f"{file} is named twice; name it once.")
            runs[file.resolve()] = _read_file(file, record, options or SummaryOptions(), allow_changes)
    _name_benchmarks([run for run in runs.values() if run.task_hashes])
    ambiguous_models = _qualify_models([*runs.values()])
    summaries = {run.name: run.summary for run in runs.values()}
    report = build_report(summaries, (name for name in expected if name.model not in ambiguous_models))
    return report, {run.name: run.path for run in runs.values()}


def _iter_files(path: Path) -> Iterator[tuple[Path, RunRecord | None]]:
    """Yield each rollouts file with its record, which is `None` for a file that is not part of a suite."""
    for file in find_runs(path).values() if path.is_dir() else [path]:
        name = get_run_name(file)
        is_in_model_directory = file != path and file.parent != path
        default = RunRecord(name=name) if is_in_model_directory else None
        yield file, read_manifest(file.resolve().parent.parent).get(name, default)


def _read_file(path: Path, record: RunRecord | None, options: SummaryOptions, allow_changes: bool) -> _Run:
    recorded_options = record.summary_options if record else {}
    summary = Summary(options=SummaryOptions.model_validate(recorded_options | options.model_dump(exclude_unset=True)))
    setup: dict[str, Any] = {}
    task_hashes = set()
    for rollout in read_run([path], allow_changes=allow_changes):
        summary.add(rollout)
        if record is None:
            setup = setup or get_setup(rollout)
            task_hashes.add(hash((rollout["environment"], rollout["task_id"], str(rollout["task"].get("prompt")))))
    try:
        summary.check_fields()
    except ConfigurationError as error:  # other benchmarks may have the field
        log.warning("In %s, %s", path, error)
    report = {"planned": record and record.planned, **summary.report()}
    model = str(setup.get("model") or setup.get("agent") or get_stem(path))
    return _Run(path, record.name if record else RunName(model, "+".join(report["environments"])), report, task_hashes)


def _name_benchmarks(runs: Sequence[_Run]) -> None:
    """Files that share a task are one benchmark. If an environment has several, each is named after its first file."""
    first_runs = [next(other for other in runs if not other.task_hashes.isdisjoint(run.task_hashes)) for run in runs]
    leaders = {run.path: run for run in first_runs}
    benchmark_counts = Counter(run.name.benchmark for run in leaders.values())
    stem_counts = Counter(map(get_stem, leaders))
    names = {}
    for path, run in leaders.items():
        file_name = get_stem(path) if stem_counts[get_stem(path)] == 1 else str(path)
        names[path] = run.name.benchmark if benchmark_counts[run.name.benchmark] == 1 else file_name
    for run, first_run in zip(runs, first_runs, strict=True):
        run.name = run.name._replace(benchmark=names[first_run.path])


def _qualify_models(runs: Sequence[_Run]) -> set[str]:
    """Add the path to the name of each model that has two runs of one benchmark. Return the original names."""
    models = {name.model for name, count in Counter(run.name for run in runs).items() if count > 1}
    for run in runs:
        if run.name.model in models:
            origin = run.path if run.task_hashes else run.path.parent.parent
            run.name = run.name._replace(model=f"{run.name.model} ({origin})")
    return models
