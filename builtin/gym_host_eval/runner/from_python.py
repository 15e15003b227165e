"""The implementation of `evaluate()`: it converts keywords to options, runs the evaluation and prints a result."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gym_host.cli.terminal import format_count, limit_log_records, print_notice, truncate_text
from gym_host.concurrency.open_files import raise_open_files_limit
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.errors import ConfigurationError, EpisodeError, find_closest_name
from gym_host.limits import Limits
from gym_host.runtime.host import NON_LIMIT_KEYWORDS, Tasks, build_options, build_setup
from gym_host.runtime.runtime import Setup
from gym_host_eval.rollouts.reader import Rollout, read_rollouts
from gym_host_eval.runner.evaluation import describe_excess_failures, resolve_output_path, run_evaluation
from gym_host_eval.runner.plan import EvalOptions
from gym_host_eval.statistics.options import SummaryOptions

_EVAL_OPTION_MODELS = (SelectionOptions, SummaryOptions, EvalOptions)
_SETUP_KEYWORDS = NON_LIMIT_KEYWORDS.union(Limits.model_fields)
_KEYWORDS_BY_FLAG = {"plugin": "plugins", "set": "settings", "role": "roles", "o": "output"}


async def run_from_keywords(
    plugins: Any,
    settings: Mapping[str, Any] | None,
    tasks: Tasks,
    output: str | os.PathLike[str] | None,
    url: str | None,
    keywords: Mapping[str, Any],
    *,
    quiet: bool,
) -> tuple[dict[str, Any], list[Rollout]]:
    provided = {name: value for name, value in keywords.items() if value is not None}
    known_keywords = _SETUP_KEYWORDS.union(*(model.model_fields for model in _EVAL_OPTION_MODELS))
    for name in keywords.keys() - known_keywords:
        suggestion = _KEYWORDS_BY_FLAG.get(name) or find_closest_name(
            name, [*known_keywords, *_KEYWORDS_BY_FLAG.values(), "tasks", "progress"]
        )
        raise ConfigurationError(
            f"evaluate() has no option {name!r}" + (f"; did you mean {suggestion!r}?" if suggestion else ".")
        )
    setup = build_setup(
        plugins, settings, tasks, {name: value for name, value in provided.items() if name in _SETUP_KEYWORDS}
    )
    setup, options = (
        replace(setup, choice=build_options(SelectionOptions, provided)),
        build_options(EvalOptions, provided),
    )
    if url is None and not _can_run_in_workers(setup):
        if provided.get("eval_workers"):
            raise ConfigurationError(
                "eval_workers needs plugins given by name or path, and settings and tasks that another process can "
                "load; leave it out, and they are played in this one."
            )
        options = options.model_copy(update={"eval_workers": 0})
    raise_open_files_limit()
    with resolve_output_path(output) as path, limit_log_records():
        summary_options = build_options(SummaryOptions, provided)
        report, failure_examples = await run_evaluation(setup, options, summary_options, path, url, quiet=quiet)
        rollouts = list(read_rollouts(path))
    reasons = [
        f"{format_count(count, 'rollout')} failed with {kind}: {truncate_text(failure_examples[kind], 300)}"
        for kind, count in report["failure_kinds"].items()
    ]
    if failure_rate_error := describe_excess_failures(report, options):
        raise EpisodeError(" ".join([failure_rate_error, *reasons]), kind="max_failure_rate")
    if not quiet:
        mean = "" if report["mean_reward"] is None else f", mean reward {report['mean_reward']:.3f}"
        for line in (f"{report['graded']:,} of {format_count(report['episodes'], 'rollout')} graded{mean}.", *reasons):
            print_notice(line)
    return report, rollouts


def _can_run_in_workers(setup: Setup) -> bool:
    """Return whether workers can load `setup`. A plugin object may depend on this process's state, so they cannot."""
    if not all(isinstance(plugin, str | os.PathLike) for plugin in setup.plugins):
        return False
    try:
        return b"__main__" not in pickle.dumps(setup)  # a worker cannot import the caller's script or notebook
    except pickle.PicklingError, TypeError, AttributeError:
        return False
