"""`gym-host replay`: play a file's rollouts to a fresh environment, and report what differs."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack, aclosing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gym_host.agents.options import AgentOptions
from gym_host.cli.options import with_options
from gym_host.cli.terminal import escape_unprintable, format_count, print_notice, report_progress, truncate_text
from gym_host.episodes.environment import get_lowest_reward
from gym_host.errors import ConfigurationError, HostError
from gym_host.paths import expand_path
from gym_host.runtime.auto_settings import get_auto_settings, resolve_auto_settings, restore_auto_settings
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.serialization import encode
from gym_host.server.listener import serve_runtime_tools
from gym_host_eval.cli.batch import run_batch
from gym_host_eval.replay.regrading import (
    apply_regrade,
    get_ungraded_reason,
    is_retryable_failure,
    open_regraded_file,
    replay_all,
)
from gym_host_eval.replay.replay import Replay
from gym_host_eval.replay.replayer import Difference
from gym_host_eval.rollouts.attachments import copy_attachments
from gym_host_eval.rollouts.fingerprints import collect_task_files
from gym_host_eval.rollouts.migrations import has_unresolved_auto_settings
from gym_host_eval.rollouts.provenance import describe_environment_setup, format_value
from gym_host_eval.rollouts.reader import Rollout, RolloutReader
from gym_host_eval.rollouts.recorded_options import apply_recorded_limits, apply_recorded_settings
from gym_host_eval.rollouts.runs import get_setup
from gym_host_eval.rollouts.setup_changes import describe_changes
from gym_host_eval.statistics.summary import Summary

_MAX_LISTED_ROLLOUTS = 50
_MAX_LISTED_DIFFERENCES = 5
_MAX_VALUE_LENGTH = 100
_CONTEXT_LENGTH = 30


@with_options
def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A rollouts file.")],
    setup: Setup,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the regraded rollouts here.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="Episodes at a time.")] = 16,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Run each rollout's recorded calls and answers on a fresh environment, and report what differs."""
    setup = replace(setup, agent=AgentOptions())  # replay ignores an agent that a config file names
    replay_totals = run_batch(_replay_file(expand_path(file), setup, output and expand_path(output), concurrency))
    report = replay_totals.report()
    typer.echo(json.dumps(report) if as_json else "\n".join(map(escape_unprintable, _format_report(report))))
    if report["changed"]:
        raise typer.Exit(1)


@dataclass
class _ReplayTotals:
    recorded: Summary
    replayed: Summary
    counts: Counter[str] = field(default_factory=Counter)
    listed: list[dict[str, Any]] = field(default_factory=list)

    def add(self, rollout: Rollout, result: Replay | None, regraded_rollout: Rollout) -> None:
        self.recorded.add(rollout)
        self.replayed.add(regraded_rollout)
        self.counts["skipped" if result is None else "replayed"] += 1
        self.counts["diverged"] += result is not None and result.divergence is not None
        if result is not None and (differences := result.differences):
            self.counts["changed"] += 1
            self.counts.update({difference.kind for difference in differences})
            if len(self.listed) < _MAX_LISTED_ROLLOUTS:
                # The first differences show where it diverged, and the last is the reward if that changed.
                listed = differences[:-1][: _MAX_LISTED_DIFFERENCES - 1] + differences[-1:]
                names = {key: rollout[key] for key in ("environment", "task_id", "rollout_index")}
                self.listed.append({**names, "count": len(differences), "differences": [*map(asdict, listed)]})

    def report(self) -> dict[str, Any]:
        kinds = ("reward", "output", "input", "turns", "failure")
        replayed = self.replayed.report()
        return {
            **{key: self.counts[key] for key in ("replayed", "skipped", "changed", "diverged")},
            "changed_by_kind": {kind: self.counts[kind] for kind in kinds},
            "recorded_mean_reward": self.recorded.report()["mean_reward"],
            **{key: replayed[key] for key in ("mean_reward", "mean_reward_floor")},
            "rollouts": self.listed,
        }


async def _replay_file(path: Path, setup: Setup, output: Path | None, concurrency: int) -> _ReplayTotals:
    scan = _scan_file(path)
    runtime = _build_runtime(path, setup, scan)
    lowest = {name: get_lowest_reward(runtime.catalog.select_environment(name).environment) for name in scan.setups}
    replay_totals, outdated_tasks = _ReplayTotals(Summary(lowest=lowest), Summary(lowest=lowest)), set()
    still_failing: Counter[str] = Counter()
    with ExitStack() as stack:
        file = stack.enter_context(open_regraded_file(output, path)) if output else None
        replays = replay_all(runtime, scan.rollouts, min(concurrency, setup.limits.max_episodes), path)
        async with serve_runtime_tools(runtime), aclosing(replays):
            setups = _describe_setups(runtime, scan)
            task_files = {name: collect_task_files(runtime.catalog.select_environment(name)) for name in setups}
            count = stack.enter_context(report_progress(scan.rollout_count))
            async for rollout, result in replays:
                if "failure" in rollout and result is not None and (reason := get_ungraded_reason(result)):
                    still_failing[reason] += 1
                    result = None
                name = rollout["environment"]
                files = task_files[name].get(rollout["task_id"])
                task_digest = await asyncio.to_thread(files.refresh_digest) if files else None
                regraded_rollout = apply_regrade(rollout, result, setups[name], lowest[name], task_digest)
                replay_totals.add(rollout, result, regraded_rollout)
                if result is not None and result.is_outdated:
                    outdated_tasks.add((rollout["environment"], rollout["task_id"]))
                if file is not None and output is not None:
                    if is_retryable_failure(result):
                        reason = regraded_rollout["failure"]["failure_reason"].rstrip(".")
                        raise ConfigurationError(f"{output} is not written, since a replay keeps failing: {reason}.")
                    copy_attachments(path, output, regraded_rollout)
                    file.write(encode(regraded_rollout) + b"\n")
                count(f"{replay_totals.counts['changed']:,} changed")
    if still_failing:
        reason = truncate_text(still_failing.most_common(1)[0][0], 300)
        print_notice(
            f"{format_count(still_failing.total(), 'recorded failure')} could not be graded now either: {reason}"
        )
    if diverged := replay_totals.counts["diverged"]:
        print_notice(f"{format_count(diverged, 'rollout')} diverged from the recorded conversation, and got no grade.")
    if outdated_tasks:
        print_notice(
            f"The plugin now has another version of {format_count(len(outdated_tasks), 'task')}. "
            "The recorded one was played; for the new one, save what gym-host tasks prints and give it with --tasks."
        )
    return replay_totals


@dataclass
class _FileScan:
    """The result of a first pass over the file, which raises any read error before an episode starts."""

    rollouts: RolloutReader
    rollout_count: int = 0
    setups: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By environment: the setup of the first graded rollout, or else of the last failure."""
    task_ids: dict[str, set[str]] = field(default_factory=dict)


def _scan_file(path: Path) -> _FileScan:
    scan, graded = _FileScan(RolloutReader(path)), set[str]()
    for rollout in scan.rollouts:
        scan.rollout_count += 1
        if (name := rollout["environment"]) not in graded:
            scan.setups[name] = get_setup(rollout)
            graded.update(() if "failure" in rollout else [name])
        scan.task_ids.setdefault(name, set()).add(rollout["task_id"])
    if not scan.rollout_count:
        raise ConfigurationError(f"{path} holds no rollouts; gym-host eval -o FILE writes them.")
    return scan


def _build_runtime(path: Path, setup: Setup, scan: _FileScan) -> Runtime:
    """Return a runtime with the recorded settings. It reads only the recorded tasks, since `tasks()` may not end."""
    recorded = {key: value for values in scan.setups.values() for key, value in values.items()}

    def apply_settings(runtime: Runtime) -> None:
        for key, value in apply_recorded_settings(runtime, recorded).items():
            print_notice(f"{key} is {format_value(value)}, as recorded; --set overrides it.")

    runtime = Runtime(apply_recorded_limits(setup, recorded), before_loading_tasks=apply_settings)
    needed_tasks: dict[str, set[str]] = {}
    for name, task_ids in scan.task_ids.items():
        try:
            needed_tasks.setdefault(runtime.catalog.select_environment(name).name, set()).update(task_ids)
        except HostError:
            raise ConfigurationError(f"{path} holds rollouts of {name!r}; enable its --plugin.") from None
    runtime.needed_tasks = needed_tasks
    for loaded in runtime.catalog:
        restore_auto_settings(loaded.environment, recorded)
        if has_unresolved_auto_settings(recorded, loaded.name, get_auto_settings(loaded.environment)):
            rows = (rollout["task"] for rollout in scan.rollouts if rollout["environment"] == loaded.name)
            with suppress(ConfigurationError, HostError):  # each affected rollout then reports its own failure
                resolve_auto_settings(loaded.environment, (loaded.get_task(None, row) for row in rows))
    return runtime


def _describe_setups(runtime: Runtime, scan: _FileScan) -> dict[str, dict[str, Any]]:
    """Return the setup of each environment of a started runtime, and print how it differs from the recorded one."""
    setups = {
        name: describe_environment_setup(runtime, runtime.catalog.select_environment(name)) for name in scan.setups
    }
    for name, recorded in scan.setups.items():
        for change in describe_changes(recorded, setups[name]):
            print_notice(f"{change}.")
    return setups


def _format_report(report: dict[str, Any]) -> list[str]:
    lines = []
    for entry in report["rollouts"]:
        lines.append(
            f"{entry['environment']}, task {truncate_text(entry['task_id'], 100)}, rollout {entry['rollout_index']}"
        )
        lines += [f"  {_format_difference(Difference(**difference))}" for difference in entry["differences"]]
        if unlisted_count := entry["count"] - len(entry["differences"]):
            lines.append(f"  and {format_count(unlisted_count, 'further difference')}")
    if unlisted_count := report["changed"] - len(report["rollouts"]):
        lines.append(f"and {format_count(unlisted_count, 'further rollout')}")
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in report["changed_by_kind"].items() if count)
    verdict = f"{report['changed']:,} changed ({kinds})" if report["changed"] else "nothing changed"
    skipped = f" Skipped {format_count(report['skipped'], 'recorded failure')}." if report["skipped"] else ""
    before, after = (
        "none" if mean is None else f"{mean:.3f}" for mean in (report["recorded_mean_reward"], report["mean_reward"])
    )
    totals = [
        f"Replayed {format_count(report['replayed'], 'rollout')}: {verdict}.{skipped}",
        f"Mean reward: {before} -> {after}",
    ]
    if report["mean_reward_floor"] != report["mean_reward"]:
        totals[-1] += f" (floor {report['mean_reward_floor']:.3f})" if report["changed"] else ""
    return [*lines, "", *totals] if lines else totals


def _format_difference(difference: Difference) -> str:
    if difference.kind == "failure":
        return f"reward: {difference.recorded} -> failed: {truncate_text(difference.replayed, 300)}"
    texts = [json.dumps(value, ensure_ascii=False) for value in (difference.recorded, difference.replayed)]
    # Show long texts from just before their first difference.
    common_length = next(
        (
            index
            for index, (old_character, new_character) in enumerate(zip(*texts, strict=False))
            if old_character != new_character
        ),
        0,
    )
    start = common_length - _CONTEXT_LENGTH if common_length > _MAX_VALUE_LENGTH - _CONTEXT_LENGTH else 0
    before, after = (("..." if start else "") + truncate_text(text[start:], _MAX_VALUE_LENGTH) for text in texts)
    return f"{difference.place}: {before} -> {after}"
