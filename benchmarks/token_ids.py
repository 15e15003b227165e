"""Rollout size growth with `--token-ids`: `python benchmarks/token_ids.py`.

Runs episodes of 10 and 100 model calls against a scripted server with vLLM's response format and one token per word.
A call adds about 200 tokens of input, 100 of reasoning and 50 of answer. The system prompt has only 30, since a long
one would lower the ratio. Each case modifies the prompt prefix in a different way.
"""

import asyncio
import random
import tempfile
import zlib
from pathlib import Path

import gym_host as gh
from gym_host.agents.simple import SimpleAgent
from gym_host.models.items import extract_text
from gym_host.testing import ScriptedModel
from harness import Report, main

CASES = {
    "each prompt extends the last": {},
    "the template drops earlier thinking": {"keeps_thinking": False},
    "the system prompt has a clock": {"has_clock": True},
    "three subagents at once": {"agent_count": 3},
    "all three changes": {"keeps_thinking": False, "has_clock": True, "agent_count": 3},
}


def generate_words(count: int, seed: object) -> str:
    return " ".join(f"w{number}" for number in random.Random(str(seed)).choices(range(5000), k=count))


def tokenize(text: str) -> list[int]:
    return [zlib.crc32(word.encode()) % 150_000 for word in text.split()]


def make_model_script(keeps_thinking: bool, has_clock: bool):
    def respond(body):
        messages = body["messages"]
        text = f"system {len(messages) * has_clock} {generate_words(30, 'system')}"
        for message in messages:
            thinking = message.get("reasoning_content", "") * keeps_thinking
            text += f" {message['role']} {thinking} {extract_text(message['content'])} end"
        thinking, content = generate_words(100, text), generate_words(50, text + "more")
        prompt, output = tokenize(f"{text} assistant"), tokenize(f"{thinking} {content} end")
        choice = {
            "message": {"role": "assistant", "content": content, "reasoning_content": thinking},
            "token_ids": output,
            "logprobs": {"content": [{"logprob": -token / 70_001} for token in output]},
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(output)}
        return ScriptedModel.http(200, {"choices": [choice], "prompt_token_ids": prompt, "usage": usage})

    return respond


def make_plugins(call_count: int, agent_count: int) -> list[object]:
    class ConcurrentAgent(SimpleAgent):
        """Calls the model from concurrent subagents, as a command agent behind the model proxy can."""

        name = "team"

        async def respond(self, state, input):
            async def run_subagent(first_index):
                history = []
                for number in range(first_index, call_count, agent_count):
                    history.append({"type": "message", "role": "user", "content": generate_words(200, number)})
                    history += (await self._model.create(history))["output"]
                return history

            return [
                item for history in await asyncio.gather(*map(run_subagent, range(agent_count))) for item in history
            ]

    @gh.environment(tasks=[{"prompt": "Go."}])
    async def work(episode):
        await (await episode.agent()).respond()
        return 1

    class AgentPlugin:
        @gh.hookimpl
        def gym_agents(self):
            return [ConcurrentAgent]

    return [work, AgentPlugin()]


async def measure_rollout_bytes(
    call_count: int, keeps_thinking: bool = True, has_clock: bool = False, agent_count: int = 1
) -> int:
    async with ScriptedModel(make_model_script(keeps_thinking, has_clock)) as model:
        with tempfile.TemporaryDirectory() as directory:
            options = {"agent": "team", "model_url": model.url, "token_ids": True, "progress": False}
            evaluation = await gh.evaluate_async(
                make_plugins(call_count, agent_count), output=(path := Path(directory, "out.jsonl")), **options
            )
            sampled = sum(sum(line["env_mask"]) for line in gh.training_sequences(evaluation.rollouts[0]))
            if sampled != call_count * 151:
                raise RuntimeError(f"{call_count} calls produced {sampled} sampled tokens, expected {call_count * 151}")
            return path.stat().st_size


async def measure(report: Report) -> None:
    for name, case in CASES.items():
        short_bytes, long_bytes = await measure_rollout_bytes(10, **case), await measure_rollout_bytes(100, **case)
        report.add_result(f"{name}, 100 calls", long_bytes / 1000, "kB")
        report.add_result(f"{name}, 100 / 10", long_bytes / short_bytes, "x", at_most=12)


if __name__ == "__main__":
    main(measure)
