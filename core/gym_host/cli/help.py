"""The class of every command. Its `--help` lists the common options first, and then the others by heading."""

import copy
from itertools import chain
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

from gym_host.declarations import get_command_hooks
from gym_host.errors import ConfigurationError

_COMMON_OPTIONS = (
    *("plugin", "tasks", "set", "model", "model_url", "model_api", "agent"),
    *("limit", "host", "port", "workers", "config"),
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._reject_conflicting_options(ctx, args)
        return super().parse_args(ctx, args)

    def _reject_conflicting_options(self, ctx: Any, args: list[str]) -> None:
        """Typer keeps the last value of a repeated option, so parse `args` once with every option repeatable."""
        parser = self.make_parser(ctx)
        options = [
            copy.copy(parameter)
            for parameter in self.params
            if isinstance(parameter, TyperOption) and not parameter.multiple
        ]
        for option in options:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        values, _, _ = parser.parse_args(list(args))
        for option in options:
            if len(set(values.get(option.name or "", ()))) > 1:  # the values may be secrets, so they are not shown
                raise ConfigurationError(f"{option.opts[0]} is given twice, with different values; give it once.")

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._get_argument_records())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        common_options = chain(_COMMON_OPTIONS, *get_command_hooks().gym_common_options())
        ranks = {name: index for index, name in enumerate(common_options)}
        sections = {"Arguments": self._get_argument_records(), "Options": []}
        for option in sorted(self.get_params(ctx), key=lambda parameter: ranks.get(parameter.name or "", len(ranks))):
            panel = None if option.name in ranks else getattr(option, "rich_help_panel", None)
            if not isinstance(option, TyperArgument) and (record := option.get_help_record(ctx)):
                sections.setdefault(panel or "Options", []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)

    def _get_argument_records(self) -> list[tuple[str, str]]:
        arguments = (parameter for parameter in self.params if isinstance(parameter, TyperArgument))
        return [(parameter.metavar or str(parameter.name).upper(), parameter.help or "") for parameter in arguments]
