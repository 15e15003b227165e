import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from helpers.servers import create_http_client
from helpers.waiting import wait_until

HAPROXY_CONFIG = Path(__file__).parents[3] / "deploy/haproxy.cfg"
NO_KEEP_ALIVE = httpx.Limits(max_keepalive_connections=0)


@pytest.fixture
async def cluster(start_host):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    common_flags = ("--plugin", "example_counter", "--workers", 2, "--public-url", url, "--grace-period", 60)
    replicas = [
        start_host(
            *common_flags, "--host", address, "--advertise-host", address, env={"GYM_HOST_SECRET": "shared-" * 8}
        )
        for address in ("127.0.0.2", "127.0.0.3")
    ]
    first, second = (replica.url.removeprefix("http://") for replica in replicas)
    addresses = {"LISTEN": f"127.0.0.1:{port}", "FIRST_REPLICA": first, "SECOND_REPLICA": second}
    with subprocess.Popen(["haproxy", "-db", "-f", HAPROXY_CONFIG], env=os.environ | addresses) as balancer:
        try:
            await wait_until(lambda: is_listening(port))
            async with create_http_client(url, limits=NO_KEEP_ALIVE) as http:
                yield SimpleNamespace(url=url, http=http, replicas=replicas)
        finally:
            balancer.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
