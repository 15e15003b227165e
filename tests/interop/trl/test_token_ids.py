"""A tiny model behind a server in vLLM's shape. A forward pass over the exported ids gives the exported logprobs."""

import asyncio
import json

import pytest
import torch

from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host
from interop.trl.tiny_model import create_network, create_tokenizer

pytestmark = pytest.mark.timeout(900)

WORDS = " tea coffee milk water juice cocoa"
CHAT = """
import gym_host as gh

@gh.environment(tasks=[{"prompt": "Name a drink that a café serves."}])
async def chat(episode):
    agent = await episode.agent()
    for said in (None, "And another? ☕", "Which is better?"):
        turn = await agent.respond(said)
    return len(turn.text) / 100
"""
MAX_REPLY_TOKENS = 10


@pytest.fixture(scope="module")
def tiny_model():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more are many times slower on a busy machine
    tokenizer = create_tokenizer([f"Tea{WORDS}"])
    return tokenizer, create_network(tokenizer).eval()


class FakeVllm:
    """Samples one token at a time, with a cache. An answer starts with the tokens of `opening`, one for each part."""

    def __init__(self, tiny_model, opening=(), rewrite=lambda message: message):
        self.tokenizer, self.network = tiny_model
        self.opening, self.rewrite = self.tokenizer.convert_tokens_to_ids(list(opening)), rewrite
        torch.manual_seed(0)
        self.sampled = []

    def __call__(self, body):
        assert body["return_token_ids"] is True and body["logprobs"] is True
        messages = list(map(self.rewrite, body["messages"]))
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        output, logprobs = self.sample(prompt, body["temperature"])
        self.sampled += output
        content = [
            {"token": self.tokenizer.decode(token), "logprob": logprob, "top_logprobs": []}
            for token, logprob in zip(output, logprobs, strict=True)
        ]
        message = {"role": "assistant", "content": self.tokenizer.decode(output[:-1]), "tool_calls": []}
        choice = {"index": 0, "message": message, "finish_reason": "stop", "token_ids": output}
        response_body = {
            "id": f"chatcmpl-{len(self.sampled)}",
            "object": "chat.completion",
            "choices": [{**choice, "logprobs": {"content": content}, "stop_reason": None}],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(output)},
            "prompt_logprobs": None,
            "prompt_token_ids": prompt,
        }
        return ScriptedModel.http(200, response_body)

    def sample(self, prompt, temperature):
        """The log-probabilities are those before the temperature, as vLLM's are by default."""
        forced = {**dict(enumerate(self.opening)), MAX_REPLY_TOKENS: self.tokenizer.eos_token_id}
        word_ids = self.tokenizer.encode(WORDS)  # text made of these encodes to the same ids again

        def get_allowed_tokens(_, ids):
            return [forced[index]] if (index := len(ids) - len(prompt)) in forced else word_ids

        generation = self.network.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            **{"do_sample": True, "temperature": temperature, "top_k": 5, "max_new_tokens": MAX_REPLY_TOKENS + 1},
            **{"prefix_allowed_tokens_fn": get_allowed_tokens, "output_logits": True, "return_dict_in_generate": True},
        )
        output = generation.sequences[0, len(prompt) :].tolist()
        steps = zip(generation.logits, output, strict=True)
        return output, [logits[0].log_softmax(-1)[token].item() for logits, token in steps]


def strip_first_word(message):
    """As a reasoning model's template leaves out earlier thinking."""
    return {**message, "content": message["content"].partition(" ")[2]} if message["role"] == "assistant" else message


@pytest.mark.parametrize(
    ("quirks", "sequences"),
    [({}, 2), ({"opening": "Tea"}, 6), ({"rewrite": strip_first_word}, 6)],
    ids=["calls merge", "the text encodes to other ids", "earlier turns are rewritten"],
)
async def test_exported_logprobs_equal_a_forward_pass_over_the_exported_ids(tiny_model, tmp_path, quirks, sequences):
    (tmp_path / "chat.py").write_text(CHAT, encoding="utf-8")
    async with ScriptedModel(server := FakeVllm(tiny_model, **quirks)) as model:
        flags = ["--model-url", model.url, "--token-ids", "--temperature", 0.7, "--repeats", 2, "--concurrency", 1]
        process = await asyncio.to_thread(
            run_gym_host, "eval", "--plugin", "chat.py", *flags, "-o", "out.jsonl", "--json", cwd=tmp_path
        )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["token_ids"] == {"calls": 6, "sequences": sequences, "breaks": sequences - 2}
    assert run_gym_host("export", "out.jsonl", "--format", "tokens", "-o", "tokens.jsonl", cwd=tmp_path).returncode == 0

    trained = []
    for line in map(json.loads, (tmp_path / "tokens.jsonl").read_text().splitlines()):
        completion, mask = torch.tensor(line["completion_ids"]), torch.tensor(line["env_mask"])
        with torch.no_grad():
            logits = server.network(torch.tensor([line["prompt_ids"] + line["completion_ids"]])).logits[0]
        computed = logits[len(line["prompt_ids"]) - 1 : -1].log_softmax(-1).gather(1, completion[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(line["logprobs"]), computed * mask, atol=1e-3, rtol=0)
        trained += completion[mask == 1].tolist()
    assert trained == server.sampled
