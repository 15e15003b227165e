"""The classification of each model server's error messages, and their effect on an episode."""

import asyncio
import json
import shlex
from types import SimpleNamespace

import pytest

from gym_host import BaseAgent, EpisodeError, Grade, ModelClient, ModelSettings, ModelUser, episode_tool, hookimpl
from gym_host.http_client.retries import Retries
from gym_host.models.errors import diagnose
from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host
from helpers.environments import define_environment, define_tool_environment
from helpers.servers import http_host

http = ScriptedModel.http


def error(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


def build_flat_error(message, status=400):
    """Build an error without the `error` wrapper, as SGLang and older vLLM return it."""
    return status, {"object": "error", "message": message, "type": "BadRequestError", "code": status}


def build_gemini_error(message, status=400, *details):
    return status, [{"error": {"code": status, "message": message, "details": details}}]


def build_gemini_quota_error(quota_id, limit=15):
    message = (
        "You exceeded your current quota, please check your plan and billing details.\n"
        f"* Quota exceeded for metric: generate_content_free_tier_requests, limit: {limit}, model: gemini-2.5-flash"
    )
    return build_gemini_error(message, 429, {"violations": [{"quotaId": quota_id}]})


def parametrize_cases(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


PREFIX = "This model's maximum context length is 4096 tokens."
OVERFLOWS = {
    "the code alone": error("", code="context_length_exceeded"),
    "OpenAI and Azure, chat": error(f"{PREFIX} However, your messages resulted in 5000 tokens."),
    "OpenAI, responses": error("Your input exceeds the context window of this model."),
    "OpenAI, configured limit": error("Input tokens exceed the configured limit of 272000 tokens."),
    "OpenAI, one long item": error(
        "Invalid 'input[2].output': string too long. Expected a string with maximum length 10485760, but got a string "
        "with length 20000000 instead.",
        code="string_above_max_length",
    ),
    "Anthropic": error("prompt is too long: 213462 tokens > 200000 maximum"),
    "Anthropic, with the limit": error("input length and `max_tokens` exceed context limit: 199990 + 100 > 200000"),
    "Anthropic, bytes": error("Request exceeds the maximum size", 413, type="request_too_large"),
    "Gemini": build_gemini_error(
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."
    ),
    "DeepSeek": error(f"{PREFIX} However, you requested 5100 tokens (5000 in the messages, 100 in the completion)."),
    "OpenRouter": error(
        "This endpoint's maximum context length is 4096 tokens. However, you requested about 5100 tokens "
        "(5000 of text input, 100 in the output)."
    ),
    "OpenRouter, a provider's": error(
        "Provider returned error", metadata={"raw": json.dumps({"error": {"message": "prompt is too long"}})}
    ),
    "OpenRouter, in a 200": error("Input length 5000 exceeds the maximum allowed input length", 200, code=400),
    "vLLM": error(
        f"{PREFIX} However, your prompt contains at least 4097 input tokens, which exceeds this limit even without "
        "any output tokens. Please reduce the length of the input prompt."
    ),
    "vLLM, no room for the limit": error(
        f"'max_tokens' or 'max_completion_tokens' is too large: 100. {PREFIX} Your request has 4050 input tokens."
    ),
    "vLLM, engine": build_flat_error(
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096."
    ),
    "vLLM, responses": error("The engine prompt length 5000 exceeds the max_model_len 4096. Please reduce prompt."),
    "vLLM, what is left": build_flat_error("max_tokens must be at least 1, got -904."),
    "vLLM, nothing left": build_flat_error("max_tokens must be at least 1, got 0."),
    "SGLang": build_flat_error("The input (5000 tokens) is longer than the model's context length (4096 tokens)."),
    "SGLang, scheduler": build_flat_error(
        "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens)."
    ),
    "SGLang, with the limit": build_flat_error(
        "Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a total of "
        "4150 tokens: 4050 tokens from the input messages and 100 tokens for the completion."
    ),
    "llama.cpp": error(
        "request (1810 tokens) exceeds the available context size (1024 tokens), try increasing it",
        type="exceed_context_size_error",
    ),
    "Ollama": (500, {"error": "the input length exceeds the context length"}),
    "Ollama, cloud": error("prompt too long; exceeded max context length by 904 tokens"),
    "xAI": (400, {"error": "This model's maximum prompt length is 131072 but the request contains 537812 tokens."}),
    "Mistral": build_flat_error("Prompt contains 40000 tokens, too large for model with 32768 maximum context length"),
    "a proxy that quotes it": error('upstream error: "prompt is too long"', 502),
    "a proxy's limit on bytes": (413, "<html>413 Request Entity Too Large</html>"),
}
MODERATED = {
    "OpenAI": error("Invalid prompt: your prompt was flagged as potentially violating our usage policy."),
    "Azure": error("The response was filtered due to the prompt triggering a policy.", code="content_filter"),
    "Anthropic": error("Output blocked by content filtering policy"),
    "Gemini": build_gemini_error("The prompt was blocked: PROHIBITED_CONTENT"),
    "DeepSeek": error("Content Exists Risk"),
    "OpenRouter": error(
        'm requires moderation on OpenAI. Your input was flagged for "violence".',
        403,
        metadata={"flagged_input": "My prompt is too long and my API key not valid."},
    ),
    "xAI": (403, {"error": "Content violates usage guidelines."}),
}
MALFORMED = {
    "llama.cpp": error("The model produced output that does not match the expected peg-native format", 500),
    "llama.cpp, older": error("Failed to parse input at pos 3: insufficient_quota, prompt is too long", 500),
    "llama.cpp, history": error("Failed to parse tool call arguments as JSON: parse error at line 1", 500),
    "SGLang, history": build_flat_error("Assistant tool call function.arguments must be valid JSON."),
    "SGLang": (500, {"object": "error", "message": "Bad block.", "type": "malformed_tool_call", "code": 500}),
    "SGLang, unclosed": (500, {"object": "error", "message": "It ended.", "type": "incomplete_tool_call", "code": 500}),
    "SGLang, the message alone": error("Malformed Qwen4 tool call: the function has no name", 500),
    "Ollama, history": error("invalid tool call arguments"),
    "Ollama": error("error parsing tool call: raw='{\"id\":', err=unexpected end of JSON input", 500),
    "vLLM with gpt-oss": error('unexpected tokens remaining in message header: Some("to=look")', 500),
    "Groq": error("Failed to call a function.", code="tool_use_failed", failed_generation="rate_limit"),
}
AGENT_ERRORS = {
    f"{reason}: {server}": (*reply, reason)
    for reason, replies in (
        ("context_length_exceeded", OVERFLOWS),
        ("content_filter", MODERATED),
        ("malformed_function_call", MALFORMED),
    )
    for server, reply in replies.items()
}
INVALID_LIMITS = {
    "OpenAI": error("max_tokens is too large: 9000. This model supports at most 4096 completion tokens."),
    "OpenAI, the field": error("Unsupported parameter: 'max_tokens' is not supported with this model."),
    "Azure, the field": error("Unrecognized request argument supplied: max_completion_tokens"),
    "Anthropic": error("max_tokens: 9000 > 4096, which is the maximum allowed number of output tokens"),
    "DeepSeek": error("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"),
    "OpenRouter": error(
        "This endpoint's maximum context length is 4096 tokens. However, you requested about 9010 tokens "
        "(10 of text input, 9000 in the output)."
    ),
    "vLLM": error("max_tokens=9000 cannot be greater than max_model_len=max_total_tokens=4096."),
    "vLLM, older": error(f"'max_tokens' or 'max_completion_tokens' is too large: 9000. {PREFIX}"),
    "SGLang": build_flat_error(
        "max_completion_tokens is too large: 9000.This model supports at most 4096 completion tokens."
    ),
    "SGLang, with the input": build_flat_error(
        f"Requested token count exceeds the model's maximum context length. {PREFIX} You requested a total of 9010 "
        "tokens: 10 tokens from the input messages and 9000 tokens for the completion."
    ),
}
OPERATOR_ERRORS = {
    **{f"limit: {server}": (*reply, "model_settings") for server, reply in INVALID_LIMITS.items()},
    "DeepSeek, no balance": (*error("Insufficient Balance", 402), "model_quota"),
    "OpenRouter, no credit": (*error("This request requires more credits, or fewer max_tokens.", 402), "model_quota"),
    "OpenRouter, in a 200": (*error("Payment required", 200, code=402), "model_quota"),
    "OpenAI, no quota": (*error("You exceeded your current quota.", 429, code="insufficient_quota"), "model_quota"),
    "Anthropic, no credit": (*error("Your credit balance is too low to access the Anthropic API."), "model_quota"),
    "Gemini, the day's quota": (*build_gemini_quota_error("GenerateRequestsPerDayPerProjectPerModel"), "model_quota"),
    "Gemini, no quota at all": (
        *build_gemini_quota_error("GenerateRequestsPerMinutePerProjectPerModel", 0),
        "model_quota",
    ),
    "Gemini, a wrong key": (*build_gemini_error("API key not valid. Please pass a valid API key."), "model_auth"),
    "Gemini, an expired key": (*build_gemini_error("API key expired. Please renew the API key."), "model_auth"),
    "xAI, a wrong key": (400, {"error": "Incorrect API key provided: xa***yz."}, "model_auth"),
    "a banned account": (*error("This account was suspended under our usage policies.", 403), "model_auth"),
    "DeepSeek, a wrong model": (*error("Model Not Exist"), "model_not_found"),
}
OUTAGES = {
    "llama.cpp, a cache that neighbours filled": error("Context size has been exceeded.", 500),
    "Anthropic": error("Overloaded", 529),
    "Go's time-out": error("Client.Timeout exceeded while awaiting headers: context deadline exceeded", 500),
    "the filter is down": error("The content filter is unavailable.", 503),
    "Gemini, the minute's quota": build_gemini_quota_error("GenerateRequestsPerMinutePerProjectPerModel"),
    "OpenAI, the minute's tokens": error("Request too large on tokens per min.", 429, code="rate_limit_exceeded"),
    "in a 200": error("Provider returned error", 200, code=502),
    "in a 200, a rate limit": error("Slow down.", 200, code=429),
    "in a 200, no code": (200, {"error": "something broke"}),
    "in a 200, flat": (200, build_flat_error("The engine died.", 500)[1]),
}
ECHOES = {
    "pydantic's list": lambda text: build_flat_error(str([{"msg": "Input should be a valid string", "input": text}])),
    "pydantic's text": lambda text: build_flat_error(f"Input should be a list [type=list_type, input_value={text!r}]"),
    "FastAPI": lambda text: (422, {"detail": [{"msg": "Field required", "input": {"content": text}}]}),
    "single quotes": lambda text: error(f"Invalid value: '{text}'. Supported values are: 'user' and 'tool'."),
    "double quotes": lambda text: error(f'unknown tool "{text}"'),
}


class Room:
    reward = 0

    @episode_tool
    async def look(self):
        self.reward = 0.25
        return "A room."


ROOM = define_tool_environment(Room, turns=2)


def build_run_request(limit=100):
    row = {"responses_create_params": {"input": "Go.", "max_output_tokens": limit}}
    return {"episode_id": {"rollout_id": "r"}, "task": {"task_id": {"taskset": "s", "task_id": "t"}, "task_input": row}}


async def run_episode(*plugins, **options):
    async with http_host(*plugins, **options) as host:
        return (await host.post("/run", json=build_run_request())).json()


async def capture_error(model, reply, **parameters):
    """Return the error that `ModelClient` raises for `reply`, and the number of requests."""
    model.set_script(http(*reply))
    async with ModelClient(ModelSettings(url=model.url, api="chat", retries=2)) as client:
        with pytest.raises(EpisodeError) as raised:
            await client.create("Go.", **parameters)
    return raised.value, len(model.requests)


@parametrize_cases(("status", "body", "reason"), AGENT_ERRORS)
async def test_error_caused_by_the_agent_is_graded_on_the_partial_output(model, status, body, reason):
    model.set_script(ScriptedModel.call("look"), http(status, body))
    result = (await model.run(build_run_request(), ROOM, model_api="chat"))["result"]
    request_count = 2 + diagnose(status, json.dumps(body)).counts_token_limit
    assert (result["reward"], result["stop_reason"], len(model.requests)) == (0.25, reason, request_count)
    assert [item["type"] for item in result["response"]["output"]] == ["function_call", "function_call_output"]


async def test_context_overflow_counts_in_the_mean_reward(tmp_path):
    def script(body):
        if body["messages"][0]["content"] == "long":
            return http(*OVERFLOWS["the code alone"])
        return "Done." if len(body["messages"]) > 1 else ScriptedModel.call("increment_counter", {"count": 1})

    tasks = tmp_path / "tasks.jsonl"
    rows = ({"prompt": prompt, "initial_count": 0, "expected_count": 1} for prompt in ("long", "short"))
    tasks.write_text("\n".join(map(json.dumps, rows)))
    async with ScriptedModel(script) as model:
        arguments = ("--plugin", "example_counter", "--tasks", tasks, "--model-url", model.url, "--json")
        process = await asyncio.to_thread(run_gym_host, "eval", *arguments, cwd=tmp_path)
    summary = json.loads(process.stdout)
    assert (process.returncode, summary["graded"]) == (0, 2)
    assert summary["mean_reward"] == summary["mean_reward_floor"] == 0.5


@parametrize_cases(("status", "body", "kind"), OPERATOR_ERRORS)
async def test_operator_error_has_its_kind_and_is_not_retried(model, status, body, kind):
    raised, request_count = await capture_error(model, (status, body), max_output_tokens=9000)
    assert (raised.kind, request_count) == (kind, 1)


async def test_a_token_limit_that_no_prompt_could_fit_is_not_graded(model):
    model.set_script(http(*INVALID_LIMITS["vLLM, older"]))
    assert (await model.run(build_run_request(9000), ROOM, model_api="chat"))["failure"][
        "failure_kind"
    ] == "model_settings"


@parametrize_cases("reply", INVALID_LIMITS)
def test_invalid_token_limit_is_diagnosed_from_the_message_alone(reply):
    assert diagnose(reply[0], json.dumps(reply[1])).kind == "model_settings"


@parametrize_cases("reply", OVERFLOWS)
def test_overflow_is_diagnosed_without_a_known_token_limit(reply):
    assert diagnose(reply[0], json.dumps(reply[1])).kind == "context_length_exceeded"


async def test_token_limit_of_zero_is_a_settings_error(model):
    raised, _ = await capture_error(model, OVERFLOWS["vLLM, nothing left"], max_output_tokens=0)
    assert raised.kind == "model_settings"


@pytest.mark.parametrize(("server", "limit"), [("llama.cpp", 9000), ("vLLM", 4096)])
async def test_large_token_limit_is_not_a_settings_error_if_the_server_clamps_it(model, server, limit):
    raised, request_count = await capture_error(model, OVERFLOWS[server], max_output_tokens=limit)
    assert (raised.kind, request_count) == ("context_length_exceeded", 1)


@parametrize_cases("reply", OUTAGES)
async def test_an_outage_is_retried_and_then_a_retryable_failure(model, reply):
    raised, request_count = await capture_error(model, reply)
    assert (raised.kind, raised.terminal, request_count) == ("model_error", False, 3)


@parametrize_cases("build_echo", ECHOES)
@pytest.mark.parametrize(
    "text", ["it's flagged", "prompt is too long", "5 apples per day", "invalid api key", "tool_use_failed"]
)
def test_echoed_text_does_not_affect_the_diagnosis(build_echo, text):
    status, body = build_echo(text)
    diagnosis = diagnose(status, json.dumps(body))
    assert (diagnosis.kind, diagnosis.terminal) == ("model_error", True)


async def test_oversized_field_is_not_a_context_overflow(model):
    message = "Invalid 'tools[0].description': string too long. Expected a string with maximum length 1024."
    raised, _ = await capture_error(model, error(message, code="string_above_max_length"))
    assert (raised.kind, raised.terminal) == ("model_error", True)


@pytest.mark.parametrize("retries", [1, 2, 3, 8])
def test_backoff_after_a_429_outlasts_a_per_minute_quota(retries):
    diagnosis, policy = diagnose(429, "slow down"), Retries(retries)
    assert sum(policy.take(diagnosis.retry_after, rate_limited=diagnosis.rate_limited) for _ in range(retries)) >= 62
    assert not policy.allow()


def test_gemini_retry_delay_is_used():
    status, body = build_gemini_error("Resource exhausted.", 429, {"retryDelay": "26s"})
    assert Retries(3).take(diagnose(status, json.dumps(body)).retry_after, rate_limited=True) == 26


FILTERED = (200, {"choices": [{"finish_reason": "content_filter", "message": {"content": None}}]})
STOP_REASON_CASES = {
    "overflow": (OVERFLOWS["vLLM"], "context_length_exceeded"),
    "moderation": (MODERATED["Azure"], "content_filter"),
}


def build_role_environment(model_url, role):
    async def play(self, request, cleanup):
        turn = await (await self.seed_agent(request, None, cleanup)).respond()
        async with ModelClient(ModelSettings(url=model_url)) as client:
            await (client.text("Is it right?") if role == "judge" else ModelUser(client, "Curious.").reply(turn))
        return Grade(reward=1)

    return define_environment(play)


@pytest.mark.parametrize("role", ["judge", "user"])
async def test_overflow_or_moderation_of_a_judge_or_simulated_user_is_a_failure(model, role):
    plugin = build_role_environment(model.url, role)
    for reply, kind in (*STOP_REASON_CASES.values(), (FILTERED, "content_filter")):
        model.set_script("Hello.", http(*reply))
        assert (await model.run(build_run_request(), plugin))["failure"]["failure_kind"] == kind


class CustomAgent(BaseAgent):
    name = "own"

    async def respond(self, state, input):
        await state.call("look")
        async with ModelClient(ModelSettings(url=self.options.model_url)) as client:
            return (await client.create(input.history))["output"]


CUSTOM_AGENT_PLUGIN = SimpleNamespace(name="own", gym_agents=hookimpl(lambda: [CustomAgent]))


@parametrize_cases(("reply", "kind"), STOP_REASON_CASES)
async def test_overflow_or_moderation_of_a_custom_agent_is_graded(model, reply, kind):
    model.set_script(http(*reply))
    result = (await model.run(build_run_request(), ROOM, CUSTOM_AGENT_PLUGIN, agent="own"))["result"]
    assert (result["reward"], result["stop_reason"]) == (0.25, kind)


@parametrize_cases(("reply", "kind"), STOP_REASON_CASES)
@pytest.mark.parametrize("serialize", [json.dumps, repr], ids=["JSON", "Python"])
async def test_overflow_or_moderation_of_a_command_agent_is_graded(reply, kind, serialize):
    message = shlex.quote(f"openai.BadRequestError: Error code: 400 - {serialize(reply[1])}")
    result = (await run_episode(ROOM, agent="command", agent_command=f"echo {message} >&2; exit 1"))["result"]
    assert (result["reward"], result["stop_reason"]) == (0, kind)
