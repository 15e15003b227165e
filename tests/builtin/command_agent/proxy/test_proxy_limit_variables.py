"""The command learns the host's timeouts and the model's context length."""

import pytest

from helpers.proxied_agent import start_proxied_program


@pytest.mark.parametrize(("reported", "flag", "expected"), [(None, None, None), (4096, None, "4096"), (4096, 99, "99")])
async def test_context_length_comes_from_the_flag_or_the_server(tmp_path, reported, flag, expected):
    async with start_proxied_program(tmp_path, [], reported_context_length=reported, context_length=flag) as program:
        assert program.variables.get("GYM_HOST_CONTEXT_TOKENS") == expected


async def test_timeouts_are_whole_milliseconds_that_fit_a_timer(tmp_path):
    async with start_proxied_program(tmp_path, [], tool_timeout=1.5, model_timeout=700, episode_timeout=1e7) as program:
        timeouts = [program.variables[f"GYM_HOST_{name}_TIMEOUT_MS"] for name in ("TOOL", "MODEL", "EPISODE")]
    assert timeouts == ["1500", "700000", str(2**30 - 1)]


@pytest.mark.parametrize(("requested", "expected"), [(1000, 1000), (32_000, None)])
async def test_token_limit_above_the_context_length_is_not_sent(tmp_path, requested, expected):
    async with start_proxied_program(tmp_path, ["Hi."], reported_context_length=4096) as program:
        await program.chat(max_tokens=requested)
    assert program.requests[0].get("max_tokens") == expected
