"""`attach()`: files in a result, beside the rollouts file, and in the viewer."""

import base64
import json
from contextlib import closing
from pathlib import Path

import pytest

import gym_host as gh
from gym_host.server.options import ServerOptions
from gym_host_eval.viewer.app import create_viewer_app
from gym_host_eval.viewer.files import Files
from gym_host_eval.viewer.index import FollowedFile
from helpers.servers import create_http_client, http_host, serve_asgi_app

PLUGIN = """
import os
from pathlib import Path
import gym_host as gh

@gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
async def drawing(episode):
    gh.attach("notes.txt", "draft")
    await (await episode.agent()).respond()
    gh.attach("notes.txt", "caf\\u00e9")
    gh.attach("../../<b>image</b>\\0.png", b"\\xff\\x00" + os.environ.get("DRAWING_API_KEY", "").encode())
    if Path("broken").exists():
        raise gh.EpisodeError("the grader is down")
    return gh.Grade(reward=1, is_stored=gh.attach("large.bin", bytes(2000)))

@drawing.solution
async def solve(task, turn):
    return "Done."
"""
IMAGE_NAME = "../../<b>image</b>\0.png"


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "drawing.py").write_text(PLUGIN)
    return path


def read_stored_files(path="runs/out.jsonl"):
    (rollout,) = gh.read_rollouts(path)
    entries = [entry for entry in rollout["attached_files"] if "path" in entry]
    return {entry["name"]: (Path(path).parent / entry["path"]).read_bytes() for entry in entries}


def list_stored_paths():
    return [path for path in Path("runs/.gym-host/files").rglob("*") if path.is_file()]


@pytest.mark.parametrize("worker_count", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_files_are_stored_beside_the_rollouts_within_the_limit(plugin, worker_count):
    options = {"max_attachment_bytes": 1000, "eval_workers": worker_count}
    gh.evaluate([plugin], agent="reference", output="runs/out.jsonl", **options)
    (rollout,) = gh.read_rollouts("runs/out.jsonl")
    assert read_stored_files() == {"notes.txt": "café".encode(), IMAGE_NAME: b"\xff\x00"}
    assert (rollout["is_stored"], rollout["attached_files"][-1]) == (False, {"name": "large.bin", "size": 2000})
    assert sorted(path.name for path in list_stored_paths()) == ["0-notes.txt", "1-.._.._b_image_b_.png"]


async def test_remote_host_returns_the_content_and_eval_stores_it(plugin):
    async with http_host(plugin, agent="reference") as http:
        result = (await http.post("/run", json={"task_id": "t"})).json()
        await gh.evaluate_async(url=str(http.base_url), output="runs/out.jsonl")
    notes, image, _ = result["attached_files"]
    assert (notes["text"], base64.b64decode(image["base64"])) == ("café", b"\xff\x00")
    assert read_stored_files() == {"notes.txt": "café".encode(), IMAGE_NAME: b"\xff\x00", "large.bin": bytes(2000)}


def test_secret_is_redacted_from_a_binary_file(plugin, monkeypatch):
    monkeypatch.setenv("DRAWING_API_KEY", "sk-0123456789abcdefghijklmn")
    gh.evaluate([plugin], agent="reference", output="runs/out.jsonl", eval_workers=0)
    (rollout,) = gh.read_rollouts("runs/out.jsonl")
    assert read_stored_files()[IMAGE_NAME] == b"\xff\x00[secret]"
    assert [entry.get("redacted", False) for entry in rollout["attached_files"]] == [False, True, False]


def test_files_of_a_replaced_attempt_are_removed(plugin):
    options = {"agent": "reference", "output": "runs/out.jsonl", "eval_workers": 0, "retries": 0}
    Path("broken").touch()
    gh.evaluate([plugin], **options)
    assert len(list_stored_paths()) == len(read_stored_files()) == 2
    Path("broken").unlink()
    gh.evaluate([plugin], **options)
    assert len(list_stored_paths()) == len(read_stored_files()) == 3


def test_regraded_file_keeps_the_recorded_files(plugin, command):
    gh.evaluate([plugin], agent="reference", output="runs/out.jsonl", eval_workers=0)
    assert command("replay", "runs/out.jsonl", "--plugin", plugin, "-o", "regraded/out.jsonl").status == 0
    assert read_stored_files("regraded/out.jsonl") == read_stored_files()


async def test_viewer_serves_only_unchanged_stored_files(plugin):
    path = Path("runs/out.jsonl")
    await gh.evaluate_async([plugin], agent="reference", output=path, eval_workers=0, max_attachment_bytes=1000)
    (rollout,) = gh.read_rollouts(path)
    notes = rollout["attached_files"][0]
    rollout["attached_files"] += [{**notes, "path": "../drawing.py"}, {**notes, "sha256": "0"}]
    path.write_text(json.dumps(rollout) + "\n")
    with closing(FollowedFile(path)) as file:
        app = create_viewer_app(Files([file]), ServerOptions())
        async with serve_asgi_app(app) as url, create_http_client(url) as http:
            query = {"env": "drawing", "id": "t"}
            responses = [await http.get("/v1/attachment", params={**query, "index": index}) for index in range(6)]
    assert [response.json() for response in responses[:2]] == [{"text": "café"}, {"base64": "/wA="}]
    assert [response.status_code for response in responses[2:]] == [404] * 4
    assert "--max-attachment-bytes" in responses[2].text
    assert "has changed" in responses[4].text


def test_attach_outside_an_episode_is_rejected():
    with pytest.raises(gh.ConfigurationError, match="outside an episode"):
        gh.attach("notes.txt", "text")
