"""A script for `ScriptedModel` that returns token ids, as vLLM, SGLang or NeMo Gym does. A token is a byte."""

import json

from gym_host.models.chat import to_chat, to_items
from gym_host.models.items import extract_text
from gym_host.testing import ScriptedModel

END = "\x03"


def encode_ids(text):
    return list(text.encode())


def compute_logprobs(ids):
    return [-(value + index % 7) / 64 for index, value in enumerate(ids)]


def render_message(message):
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return extract_text(message["content"]) + "".join(f"[{call['name']}{call['arguments']}]" for call in calls) + END


def render_prompt(messages):
    """Render `messages` as ids. As a reasoning model's template does, omit thinking before the last user message."""
    last_user = max(index for index, message in enumerate(messages) if message["role"] == "user")
    thinking = [message.get("reasoning_content", "") * (index > last_user) for index, message in enumerate(messages)]
    texts = (
        f"<{message['role']}>{thought}{render_message(message)}"
        for message, thought in zip(messages, thinking, strict=True)
    )
    return encode_ids("".join(texts) + "<assistant>")


class TokenServer:
    """`reply(messages)` returns the scripted output. `mutate(answer)` may modify the answer, or return another."""

    def __init__(self, reply, shape="vllm", mutate=lambda answer: None):
        self.reply, self.shape, self.mutate = reply, shape, mutate
        self.sampled = []
        """Each call's prompt and output."""

    def __call__(self, body):
        if self.shape == "nemo" and "return_token_ids" in body:
            validation_error = {"type": "extra_forbidden", "loc": ["body", "return_token_ids"], "input": True}
            return ScriptedModel.http(422, {"detail": [validation_error], "body": body})
        messages = body.get("messages") or to_chat(body["input"])
        items = to_items(self.reply(messages), "assistant")
        message = to_chat(items)[-1]
        prompt, output = (
            render_prompt(messages),
            encode_ids(message.get("reasoning_content", "") + render_message(message)),
        )
        for index, earlier in enumerate(messages):
            if "prompt_token_ids" in earlier:  # NeMo RL's server continues from the sampled ids
                rest = render_prompt([{"role": "user", "content": ""}, *messages[index + 1 :]])[len(f"<user>{END}") :]
                prompt = earlier["prompt_token_ids"] + earlier["generation_token_ids"] + rest
        self.sampled.append((prompt, output))
        nemo_fields = {
            "prompt_token_ids": prompt,
            "generation_token_ids": output,
            "generation_log_probs": compute_logprobs(output),
        }
        if "input" in body:
            items[-1].update(nemo_fields if self.shape == "nemo" else {})
            answer = {"output": items, "usage": {"input_tokens": len(prompt), "output_tokens": len(output)}}
        else:
            finish_reason = "tool_calls" if "tool_calls" in message else "stop"
            choice = {"index": 0, "message": message, "finish_reason": finish_reason}
            if self.shape == "vllm":  # vLLM writes null for absent fields
                message.update(content=message["content"] or None, refusal=None, function_call=None, reasoning=None)
                choice.update(logprobs=None, stop_reason=None, token_ids=None)
            answer = {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(output)}}
            if body.get("logprobs"):
                choice["logprobs"] = {
                    "content": [{"token": "?", "logprob": value} for value in compute_logprobs(output)]
                }
            if self.shape == "nemo":
                message.update(nemo_fields)
            elif self.shape == "sglang" and body.get("return_token_ids"):
                choice.update(prompt_token_ids=prompt, response_token_ids=output)
            elif body.get("return_token_ids"):
                answer["prompt_token_ids"], choice["token_ids"] = prompt, output
        answer = json.loads(json.dumps({"id": f"answer-{len(self.sampled)}", **answer}))
        return self.mutate(answer) or ScriptedModel.http(200, answer)
