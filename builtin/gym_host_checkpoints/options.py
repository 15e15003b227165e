"""This plugin's flag, which is added to `ServerOptions`."""

from pathlib import Path

from pydantic import Field

from gym_host.declarations import declaration
from gym_host.limits import Options, metavar


class StateOptions(Options):
    """Server"""

    state_dir: Path | None = Field(
        None,
        description="Store open episodes here, so that they outlive a worker and a restart.",
        json_schema_extra=metavar("DIR"),
    )


@declaration
def gym_server_options() -> type[Options]:
    return StateOptions


@declaration
def gym_stored_identity(options: StateOptions) -> tuple[str, str] | None:
    if options.state_dir is None:
        return None
    from gym_host_checkpoints.state_directory import StateDirectory

    return StateDirectory(options.state_dir).load_identity()
