"""No cluster runs here: the manifests are validated, and the pod's command runs as a process on loopback."""

import socket
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from gym_host.episodes.pool import get_shutdown_timeout
from gym_host.limits import Limits
from helpers.servers import create_http_client, open_episode

MANIFESTS = list(yaml.safe_load_all((Path(__file__).parents[3] / "deploy/kubernetes.yaml").read_text()))
POD = MANIFESTS[0]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
FLAGS = dict(argument.split("=") for argument in CONTAINER["args"])


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_manifest_matches_kubernetes_schema(manifest):
    kubernetes_validate.validate(manifest, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**manifest, "spec": {**manifest["spec"], "colour": "red"}}, "1.32", strict=True)


def test_termination_grace_period_exceeds_shutdown_timeout():
    pre_stop_seconds = float(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["terminationGracePeriodSeconds"] > pre_stop_seconds + float(
        FLAGS["--grace-period"]
    ) + get_shutdown_timeout(Limits())


async def test_pod_command_passes_probes_and_advertises_pod_address(start_host):
    address, key = "127.0.0.9", "key-" * 8
    values = {"GYM_HOST_ADVERTISE_HOST": address, "GYM_HOST_SECRET": "secret-" * 8, "GYM_HOST_API_KEY": key}
    assert [variable["name"] for variable in CONTAINER["env"]] == list(values)
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    host = start_host(*CONTAINER["args"], "--port", ports["http"], env={**values, "GYM_HOST_HOST": address})
    for port in ports.values():
        socket.create_connection((address, port)).close()
    async with create_http_client(host.url) as http:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert (await http.get(CONTAINER[probe]["httpGet"]["path"])).status_code == 200
        assert (await http.post("/v1/episodes")).status_code == 401
        http.headers["Authorization"] = f"Bearer {key}"
        state, _ = await open_episode(http)
    assert state["tool_accesses"][0]["base_url"] in [f"http://{address}:{ports[f'worker-{slot}']}" for slot in (0, 1)]
