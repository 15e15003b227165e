import asyncio

from gym_host import evaluate_async
from gym_host.testing import ScriptedModel
from gym_host_sandbox.docker.testing import IMAGE

ENVIRONMENT = f"""
from gym_host import environment
from gym_host_sandbox import open_sandbox

@environment(tasks=[{{"prompt": "Serve the answer on port 8000."}}])
async def server(episode):
    box = await open_sandbox(episode.cleanup, backend="docker", image="{IMAGE}", user="agent")
    await (await episode.agent(sandbox=box)).respond()
    return "forty-two" in (await box.verify("curl -s 127.0.0.1:8000/answer", keep_processes=True)).stdout
"""
AGENT = """#!/bin/bash
curl -s "$OPENAI_BASE_URL/responses" -H "Authorization: Bearer $OPENAI_API_KEY" -d '{"input": "Go."}' >answer
python3 -m http.server 8000 &>/dev/null &
until curl -so /dev/null 127.0.0.1:8000; do sleep 0.05; done
echo Done.
"""
BUSY_TEST = "import time\nwhile time.process_time() < 0.4: pass\nprint('passed')"


async def test_command_agent_calls_the_proxy_and_leaves_a_server_running(tmp_path):
    (plugin := tmp_path / "server.py").write_text(ENVIRONMENT)
    (program := tmp_path / "agent/bin/solve").parent.mkdir(parents=True)
    program.write_text(AGENT)
    program.chmod(0o755)
    async with ScriptedModel(["forty-two"]) as model:
        agent = {"agent": "command", "agent_command": "solve", "agent_bind": tmp_path / "agent"}
        proxy = {"model_proxy": True, "model_url": model.url}
        result = await evaluate_async([plugin], eval_workers=0, retries=0, progress=False, **agent, **proxy)
    assert result.rollouts[0].get("reward") == 1, result.rollouts[0]


async def test_timeout_excludes_the_time_that_other_sandboxes_take(create_container):
    sandboxes = [await create_container() for _ in range(7)]
    await asyncio.gather(*(sandbox.run("true") for sandbox in sandboxes))
    busy_loops = "for _ in 1 2 3 4; do timeout 5 bash -c 'while :; do :; done' & done"
    await asyncio.gather(*(sandbox.run(busy_loops) for sandbox in sandboxes[1:]))
    assert (await sandboxes[0].run("python3 -S -", input=BUSY_TEST, timeout=1)).stdout == "passed\n"
    assert (await sandboxes[0].run("while :; do :; done", timeout=0.3)).timed_out
