"""`gym-host export`: write rollouts as training data."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gym_host.cli.terminal import format_count, print_notice, reserve_stdout
from gym_host.errors import ConfigurationError
from gym_host.paths import expand_path
from gym_host_eval.cli.summary_text import format_sequences
from gym_host_eval.export.files import ExportFormat, export_files
from gym_host_eval.export.sft import SftFormat
from gym_host_eval.export.tokens import convert_to_tokens


class FormatName(StrEnum):
    sft = "sft"
    tokens = "tokens"


class ArgumentsFormat(StrEnum):
    text = "text"
    object = "object"


def export(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Rollouts files, of any models and setups.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Write the training data here.")],
    format_name: Annotated[
        FormatName,
        typer.Option(
            "--format",
            help="sft: messages and tools, for TRL's SFTTrainer and for OpenAI. "
            "tokens: ids, log-probabilities and masks, from a run with --token-ids.",
        ),
    ] = FormatName.sft,
    min_reward: Annotated[
        float | None, typer.Option(metavar="REWARD", help="Leave out rollouts with a lower reward.")
    ] = None,
    arguments: Annotated[
        ArgumentsFormat | None,
        typer.Option(
            help="Calls' arguments as objects, for chat templates, or as JSON text, for OpenAI.", show_default="object"
        ),
    ] = None,
    keep_reasoning: Annotated[
        bool, typer.Option("--keep-reasoning", help="Write the model's reasoning, as reasoning_content.")
    ] = False,
) -> None:
    """Write rollouts as training data. Failed and masked ones are left out."""
    if min_reward is not None and math.isnan(min_reward):
        raise ConfigurationError("--min-reward must be a number.")
    if format_name is FormatName.tokens and (keep_reasoning or arguments is not None):
        raise ConfigurationError("--arguments and --keep-reasoning are for --format sft; ids are written as sampled.")
    formats: dict[FormatName, ExportFormat] = {
        FormatName.sft: SftFormat(arguments is not ArgumentsFormat.text, keep_reasoning),
        FormatName.tokens: convert_to_tokens,
    }
    with reserve_stdout():
        counts = export_files([*map(expand_path, files)], expand_path(output), formats[format_name], min_reward)
    skipped = f"{counts.skipped.total():,}: {counts.reasons}" if counts.skipped else "none"
    print_notice(f"wrote {format_count(counts.written, 'rollout')} to {output}, and left out {skipped}.")
    if format_name is FormatName.tokens:
        print_notice(f"it has {format_sequences(counts.lines, counts.lines - counts.written)}.")
    for notice, count in counts.notices.items():
        print_notice(f"{format_count(count, 'rollout')} {notice}.")
