"""deploy/suite-job.yaml on a real API server and Job controller. There is no kubelet: the test runs the pods."""

import json
import os
import re
import secrets
import socket
import ssl
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from gym_host import read_rollouts
from helpers.commands import GYM_HOST_COMMAND

pytestmark = pytest.mark.timeout(600)

MANIFESTS = list(yaml.safe_load_all((Path(__file__).parents[3] / "deploy/suite-job.yaml").read_text()))
JOBS_PATH, PODS_PATH = "/apis/batch/v1/namespaces/default/jobs", "/api/v1/namespaces/default/pods"
SUITE = '[[benchmark]]\nname = "count"\nplugin = "example_counter"\nagent = "reference"\neval_workers = 0\n'


def poll_until(get_value, timeout=240):
    """Return the first true value. An `OSError`, such as from a server that is starting, counts as false."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := get_value():
                return value
        time.sleep(0.5)
    raise TimeoutError


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def call_api(tmp_path_factory):
    """Start a control plane on loopback, and return a function that sends it a request."""
    directory, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), find_free_port()
    url, certificate = f"https://127.0.0.1:{port}", directory / "apiserver.crt"
    etcd_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", directory / "accounts.key"], check=True)
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))

    def send_request(method, path, body=None):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
        request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers, method=method)
        context = ssl.create_default_context(cafile=certificate)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with opener.open(request, timeout=60) as response:
            return json.load(response)

    with ExitStack() as stack:

        def start_server(command):
            variables = {"PATH": os.environ["PATH"]}
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), cwd=directory, env=variables)).kill)

        start_server(
            f"etcd --listen-client-urls={etcd_url} --advertise-client-urls={etcd_url} --listen-peer-urls={peer_url}"
        )
        start_server(
            f"kube-apiserver --etcd-servers={etcd_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            f"--secure-port={port} --cert-dir=. --token-auth-file=tokens.csv --endpoint-reconciler-type=none "
            f"--service-account-issuer={url} --service-account-key-file=accounts.key "
            "--service-account-signing-key-file=accounts.key --disable-admission-plugins=ServiceAccount"
        )
        poll_until(lambda: send_request("GET", "/api/v1/namespaces/default"))
        start_server(
            "kube-controller-manager --kubeconfig=kubeconfig --controllers=job --secure-port=0 --leader-elect=false"
        )
        yield send_request


def run_pod(pod, directory):
    """Run the container's command, with the variables that the pod sets or takes from its own labels."""
    (container,) = pod["spec"]["containers"]
    variables = dict(os.environ)
    for variable in container.get("env", []):
        if "valueFrom" in variable:
            field, key = re.fullmatch(
                r"metadata\.(\w+)\['(.+)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"]
            ).groups()
            variables[variable["name"]] = pod["metadata"][field][key]
        else:
            variables[variable["name"]] = variable["value"]
    return subprocess.check_output([*GYM_HOST_COMMAND, *container["args"]], env=variables, cwd=directory, text=True)


def test_indexed_job_plays_each_task_once_despite_an_eviction_and_the_second_job_merges(call_api, tmp_path):
    def wait_for_pods(count):
        def list_pods():
            pods = call_api("GET", f"{PODS_PATH}?fieldSelector=status.phase=Pending")["items"]
            return len(pods) == count and pods

        return poll_until(list_pods)

    def set_pod_status(pod, **status):
        call_api("PATCH", f"{PODS_PATH}/{pod['metadata']['name']}/status", {"status": status})

    (tmp_path / "suite.toml").write_text(SUITE)
    for manifest in MANIFESTS:
        call_api("POST", f"{JOBS_PATH}?fieldValidation=Strict", manifest)
    shard_count = MANIFESTS[0]["spec"]["completions"]
    evicted = wait_for_pods(shard_count)[0]
    set_pod_status(evicted, phase="Failed", conditions=[{"type": "DisruptionTarget", "status": "True"}])
    for pod in wait_for_pods(shard_count):
        run_pod(pod, tmp_path)
        set_pod_status(pod, phase="Succeeded")
    poll_until(lambda: call_api("GET", f"{JOBS_PATH}/gym-host-suite")["status"].get("completionTime"))
    assert "failed" not in call_api("GET", f"{JOBS_PATH}/gym-host-suite")["status"]
    shard_paths = tmp_path.glob(f"runs/.gym-host/shards/*-of-{shard_count}/reference/count.jsonl")
    sharded = [rollout for path in shard_paths for rollout in read_rollouts(path)]

    call_api("PATCH", f"{JOBS_PATH}/gym-host-suite-merge", {"spec": {"suspend": False}})
    assert "| count     | 1.000" in run_pod(wait_for_pods(1)[0], tmp_path)
    merged = list(read_rollouts(tmp_path / "runs/reference/count.jsonl"))
    assert len(merged) == len(sharded) > 1 and all(rollout in sharded for rollout in merged)
