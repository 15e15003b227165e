"""The settings of the listener."""

import ipaddress
import os

from pydantic import Field

from gym_host.declarations import get_option_hooks
from gym_host.errors import ConfigurationError
from gym_host.http_client.pool import HttpAddress
from gym_host.limits import Options


class ServerOptions(*get_option_hooks().gym_server_options(), Options):  # type: ignore[misc]
    """Server"""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    workers: int = Field(1, ge=1, le=1024, description="Processes that serve episodes.")
    worker_port: int = Field(0, ge=0, le=65535, description="The first of the workers' own ports; else free ones.")
    no_auth: bool = Field(
        False, description="Serve without GYM_HOST_API_KEY where it is required, such as beyond loopback."
    )
    advertise_host: str | None = Field(None, description="The name or address that others reach this host by.")
    public_url: HttpAddress | None = Field(None, description="A proxy's address, for tool accesses to point at.")
    keep_alive: int = Field(75, ge=1, description="Seconds that an idle connection stays open.")
    grace_period: float = Field(10, ge=0, description="Seconds that open episodes get at shutdown.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_api_key(options: ServerOptions) -> str | None:
    """Return the key that clients must send. It is read only from the environment, so no command line shows it."""
    key = os.environ.get("GYM_HOST_API_KEY", "").strip() or None
    if key is None and not options.no_auth and not is_loopback(options.host):
        raise ConfigurationError(
            f"listening on {options.host} exposes the host to other machines: set GYM_HOST_API_KEY, or give --no-auth."
        )
    return key


def format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
