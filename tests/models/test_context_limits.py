"""Token limits with a context of 4,096 tokens, on servers that each treat them differently. A token is a word."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import EpisodeError, ModelClient, ModelSettings
from gym_host.models.errors import diagnose
from gym_host.models.model_list import read_context_length
from gym_host.serialization import encode
from gym_host.testing import ScriptedModel

CONTEXT = 4096
CONTEXT_MESSAGE = f"This model's maximum context length is {CONTEXT} tokens"
OVERFLOW_MESSAGES = {
    "SGLang": f"Requested token count exceeds the model's maximum context length. {CONTEXT_MESSAGE} on this server. "
    "You requested a total of {total} tokens: {prompt} tokens from the input messages and {limit} tokens for the "
    "completion. Please reduce the number of tokens in the input messages or the completion to fit within the limit.",
    "DeepSeek": CONTEXT_MESSAGE
    + ". However, you requested {total} tokens ({prompt} in the messages, {limit} in the completion)",
    "OpenRouter": CONTEXT_MESSAGE
    + ". However, you requested about {total} tokens ({prompt} of text input, {limit} in the output)",
    "Anthropic": "input length and `max_tokens` exceed context limit: {prompt} + {limit} > 4096",
    "TGI": "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: {prompt} `inputs` tokens and {limit} "
    "`max_new_tokens`",
}
NO_PROMPT_SIZE = (
    CONTEXT_MESSAGE + ". However, you requested {limit} output tokens and your prompt contains at least 97 tokens."
)
NEMO_MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ""}]}
NEMO_EMPTY = {
    "chat": {
        "choices": [{"finish_reason": "length", "message": {"role": "assistant", "content": None}}],
        "usage": None,
    },
    "responses": {
        "output": [NEMO_MESSAGE],
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
    },
}


def get_sizes(body):
    messages = body.get("messages") or body["input"]
    return sum(len(message["content"].split()) for message in messages), get_limit(body) or 0


def get_limit(body):
    return body.get("max_tokens", body.get("max_output_tokens"))


def make_strict_server(template):
    def script(body):
        prompt, limit = get_sizes(body)
        if prompt + limit <= CONTEXT:
            return "Fits."
        return ScriptedModel.http(400, {"message": template.format(prompt=prompt, limit=limit, total=prompt + limit)})

    return script


def make_nemo_server(api, *, clamps):
    def script(body):
        prompt, limit = get_sizes(body)
        fits = (max(prompt, limit) if clamps else prompt + limit) <= CONTEXT
        return "Fits." if fits else ScriptedModel.http(200, NEMO_EMPTY[api])

    return script


async def call_model(script, prompt_size, limit, api="chat"):
    """Return the answer or the error's kind, and the token limit of each request."""
    async with ScriptedModel(script) as model, ModelClient(ModelSettings(url=model.url, api=api)) as client:
        try:
            outcome = await client.text("word " * prompt_size, max_output_tokens=limit)
        except EpisodeError as error:
            outcome = error.kind
    return outcome, [get_limit(body) for body in model.requests]


@pytest.mark.parametrize("server", OVERFLOW_MESSAGES)
@pytest.mark.parametrize(
    ("prompt_size", "limit", "expected"),
    [
        (1900, 3200, ("Fits.", [3200, 2196])),
        (4095, CONTEXT, ("Fits.", [CONTEXT, 1])),
        (CONTEXT, 100, ("context_length_exceeded", [100])),
        (5000, CONTEXT, ("context_length_exceeded", [CONTEXT])),
        (10, 9000, ("model_settings", [9000])),
    ],
)
async def test_token_limit_is_lowered_to_the_remaining_context(server, prompt_size, limit, expected):
    assert await call_model(make_strict_server(OVERFLOW_MESSAGES[server]), prompt_size, limit) == expected


@given(st.sampled_from(list(OVERFLOW_MESSAGES.values())), st.integers(1, CONTEXT), st.integers(1, 2 * CONTEXT))
def test_the_lowered_limit_fills_the_context_exactly(template, limit, excess):
    prompt_size = CONTEXT - limit + excess
    diagnosis = diagnose(400, template.format(prompt=prompt_size, limit=limit, total=prompt_size + limit), limit)
    assert (diagnosis.kind, diagnosis.remaining_tokens) == ("context_length_exceeded", CONTEXT - prompt_size)
    assert diagnosis.counts_token_limit == (prompt_size < CONTEXT)


async def test_the_limit_is_omitted_if_the_error_lacks_the_prompt_size():
    assert await call_model(make_strict_server(NO_PROMPT_SIZE), 1900, 4000) == ("Fits.", [4000, None])


@pytest.mark.parametrize("api", NEMO_EMPTY)
@pytest.mark.parametrize(
    ("clamps", "prompt_size", "limit", "expected"),
    [
        (True, 10, 9000, "model_settings"),
        (True, 5000, 100, "context_length_exceeded"),
        (False, 1900, 3200, "Fits."),
    ],
)
async def test_empty_response_of_nemo_gym_is_diagnosed(api, clamps, prompt_size, limit, expected):
    assert (await call_model(make_nemo_server(api, clamps=clamps), prompt_size, limit, api))[0] == expected


def test_an_invalid_limit_behind_nemo_gym_exits_with_status_2(command, gym_model):
    model = gym_model(make_nemo_server("chat", clamps=True))
    result = command("eval", "--plugin", "example_weather", "--model-url", model.url, "--max-tokens", 9000)
    assert result.status == 2 and "token limit of 9000" in result.err


@pytest.mark.parametrize(("prompt_size", "expected"), [(10, "Hi."), (5000, "context_length_exceeded")])
async def test_ollamas_silent_truncation_is_detected(prompt_size, expected):
    def script(body):
        if "messages" in body:
            choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": "Hi."}}
            return ScriptedModel.http(200, {"choices": [choice], "system_fingerprint": "fp_ollama"})
        overflow = ScriptedModel.http(400, {"error": {"message": "the input length exceeds the context length"}})
        return overflow if get_sizes(body)[0] > CONTEXT else "H"

    assert await call_model(script, prompt_size, 50) == (expected, [50, 1])


@pytest.mark.parametrize(("fingerprint", "expected_count"), [("fp_ollama", 4), ("fp_other", 3)])
async def test_a_server_without_the_responses_api_gets_at_most_one_truncation_check(fingerprint, expected_count):
    completion = {"choices": [{"message": {"content": "Hi."}}], "system_fingerprint": fingerprint}
    async with (
        ScriptedModel(lambda body: ScriptedModel.http(200 if "messages" in body else 404, completion)) as model,
        ModelClient(ModelSettings(url=model.url)) as client,
    ):
        assert [await client.text("Go.") for _ in range(3)] == ["Hi."] * 3
    assert len(model.requests) == expected_count


async def test_concurrent_callers_share_a_failed_request_for_the_model_list():
    connections = []

    def drop_connection(reader, writer):
        connections.append(writer)
        writer.close()

    async with await asyncio.start_server(drop_connection, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with ModelClient(ModelSettings(url=url)) as client:
            assert await asyncio.gather(*(client.get_context_length() for _ in range(10))) == [None] * 10
    assert len(connections) <= 2  # aiohttp repeats a GET once


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([{"id": "other", "max_model_len": 1}, {"id": "m", "max_model_len": 2048}], 2048),
        ([{"id": "base", "max_model_len": 2048}, {"id": "m", "max_model_len": None, "parent": "base"}], 2048),
        ([{"id": "file.gguf", "meta": {"n_ctx": 1024, "n_ctx_train": 8192}}], 1024),
        ([{"id": "m", "context_length": 512}], 512),
        ([{"id": "a", "max_model_len": 1}, {"id": "b", "max_model_len": 2}], None),
        ([{"id": "m", "max_model_len": "many"}, 5], None),
        (None, None),
    ],
)
def test_the_context_length_is_read_from_the_model_list(entries, expected):
    assert read_context_length(encode({"data": entries}), "m") == expected


@pytest.mark.parametrize("context_length", [CONTEXT, None])
async def test_concurrent_callers_get_the_context_length(context_length):
    async with (
        ScriptedModel([], context_length=context_length) as model,
        ModelClient(ModelSettings(url=model.url)) as client,
    ):
        assert await asyncio.gather(client.get_context_length(), client.get_context_length()) == [context_length] * 2
