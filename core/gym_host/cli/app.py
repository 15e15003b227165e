"""The commands of `gym-host`, and the errors that end them with status 2."""

import errno
import functools
import io
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from gym_host.cli.help import Command
from gym_host.cli.terminal import print_notice
from gym_host.declarations import get_command_hooks
from gym_host.errors import ConfigurationError

_CORE_COMMANDS = {
    "serve": "gym_host.cli.serve:serve",
    "plugins": "gym_host.cli.plugins:list_plugins",
    "tasks": "gym_host.cli.tasks:tasks",
    "tools": "gym_host.cli.tools:list_tools",
    "new": "gym_host.cli.new:create_plugin",
}
_DESCRIPTION = """Host the environments in which LLM agents are trained and evaluated.

`gym-host --plugin NAME` serves one; `gym-host serve --help` lists its options."""

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def load_command() -> Callable[[], None]:
    """Import the command that `sys.argv` names, and return a function that runs it."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="replace")
    arguments = sys.argv[1:] or ["serve"]
    if arguments[0].startswith("-") and arguments[0] not in ("--help", "-h", "--version"):
        arguments.insert(0, "serve")
    return functools.partial(_run_app, build_app(arguments[0]), arguments)


def _run_app(app: typer.Typer, arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="gym-host")
    except ConfigurationError as error:
        print_notice(str(error))
        sys.exit(2)
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        print_notice(
            f"{error.filename or 'a file'} cannot be written ({error.strerror}): free some space for the output "
            "and for temporary files, or set TMPDIR to a larger directory."
        )
        sys.exit(2)


def build_app(command_name: str | None = None) -> typer.Typer:
    """Build the application. If `command_name` is a command, the other commands' modules are not imported."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback(help=_DESCRIPTION)(_declare_main_options)
    for name, target in _select_commands(command_name).items():
        module, _, function = target.partition(":")
        command = getattr(import_module(module), function)
        app.command(name, cls=Command, short_help=command.__doc__.partition(". ")[0].rstrip(".") + ".")(command)
    return app


def _select_commands(command_name: str | None) -> dict[str, str]:
    if command_name == "--version":
        return {}
    commands = dict(_CORE_COMMANDS)
    if command_name not in commands:
        for declared in get_command_hooks().gym_commands():
            commands |= declared
    return {command_name: commands[command_name]} if command_name in commands else commands


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"gym-host {version('gym-host')}")
        raise typer.Exit


def _declare_main_options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass
