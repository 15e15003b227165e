"""Online RL on the CPU: `python examples/online_rl.py`. It needs PyTorch.

A tiny recurrent model learns two environments at once. It is updated after each group, while other episodes are open.
"""

import asyncio

import torch

import gym_host as gh
from gym_host.testing import ScriptedModel

VOCABULARY = "0123=+"
DIGITS = [{"task_id": str(digit), "digit": digit} for digit in range(4)]


@gh.environment(tasks=DIGITS)
async def echo(episode):
    turn = await (await episode.agent()).respond(f"={episode.task.digit}")
    return turn.text == str(episode.task.digit)


@gh.environment(tasks=DIGITS)
async def count_up(episode):
    agent, correct_count = await episode.agent(), 0
    for digit in (episode.task.digit, (episode.task.digit + 1) % 4):
        correct_count += (await agent.respond(f"+{digit}")).text == str((digit + 1) % 4)
    return correct_count / 2


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(len(VOCABULARY), 32)
        self.recurrent = torch.nn.GRU(32, 32)
        self.head = torch.nn.Linear(32, len(VOCABULARY))
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.005)
        self.version = 0

    def forward(self, ids):
        """Return the log-probabilities of the token after each of `ids`."""
        return self.head(self.recurrent(self.embedding(torch.tensor(ids)))[0]).log_softmax(-1)

    @torch.no_grad()
    def answer_request(self, request):
        """Sample one token, and answer as vLLM does. With a real model, vLLM or SGLang does this."""
        prompt = [VOCABULARY.index(character) for message in request["messages"] for character in message["content"]]
        logprobs = self(prompt)[-1]
        token = torch.multinomial(logprobs.exp(), 1).item()
        choice = {
            "message": {"role": "assistant", "content": VOCABULARY[token]},
            "token_ids": [token],
            "logprobs": {"content": [{"logprob": logprobs[token].item()}]},
            "weight_versions": [{"version": str(self.version), "start": 0, "end": 1}],
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 1}
        return ScriptedModel.http(200, {"choices": [choice], "prompt_token_ids": prompt, "usage": usage})

    def update_weights(self, sequences, baseline):
        """Take one GRPO step. The clipped ratio corrects for tokens that older weights sampled."""
        self.optimizer.zero_grad()
        for sequence in sequences:
            prompt, completion = sequence["prompt_ids"], sequence["completion_ids"]
            logprobs = self(prompt + completion)[len(prompt) - 1 : -1][range(len(completion)), completion]
            ratio, advantage = (logprobs - torch.tensor(sequence["logprobs"])).exp(), sequence["reward"] - baseline
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (-(gain * torch.tensor(sequence["env_mask"])).sum()).backward()
        self.optimizer.step()
        self.version += 1


async def train(step_count=150):
    """Yield each group after training on it."""
    policy = Policy()
    async with (
        ScriptedModel(policy.answer_request) as server,
        gh.Host([echo, count_up], model_url=server.url, token_ids=True) as host,  # or gh.Client(url)
    ):
        groups = host.iter_groups(group_size=8, concurrency=24, weights={"echo": 1, "count_up": 2}, seed=0)
        while policy.version < step_count:
            group = await anext(groups)
            if rewards := [reward for reward in group.rewards if reward is not None]:
                policy.update_weights(group.sequences, baseline=sum(rewards) / len(rewards))
                yield group


async def main():
    rewards = []
    async for group in train():
        rewards += [reward for reward in group.rewards if reward is not None]
        if len(rewards) >= 240:
            print(f"mean reward {sum(rewards) / len(rewards):.2f}")
            rewards.clear()


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(main())
