import re

from hypothesis import given
from hypothesis import strategies as st

from gym_host.episodes.credentials import HANDLE_PREFIX, TOKEN_PREFIX, Credentials
from helpers.servers import http_host, open_episode, submit_turn

TOKENS = Credentials("secret", TOKEN_PREFIX)
EPISODES = st.binary(min_size=1, max_size=12).map(bytes.hex)


@given(EPISODES, st.text())
def test_token_round_trips_and_is_url_safe(episode, owner):
    token = TOKENS.issue(episode, owner)
    claim = TOKENS.read(token)
    assert (claim.episode, claim.owner) == (episode, owner)
    assert re.fullmatch(r"ghe_[A-Za-z0-9_.-]+", token)
    assert TOKENS.issue(episode, owner) != token


@given(EPISODES, st.integers(0, 500), st.text(max_size=2))
def test_modified_token_is_rejected(episode, index, replacement):
    token = TOKENS.issue(episode, "worker")
    index %= len(token)
    changed = token[:index] + replacement + token[index + 1 :]
    assert (TOKENS.read(changed) is None) == (changed != token)


@given(st.text())
def test_arbitrary_text_is_not_a_token(text):
    assert TOKENS.read(TOKEN_PREFIX + text) is None


def test_token_of_another_secret_or_prefix_is_rejected():
    token = TOKENS.issue("e", "worker")
    assert Credentials("other", TOKEN_PREFIX).read(token) is None
    assert Credentials("secret", HANDLE_PREFIX).read(token.replace(TOKEN_PREFIX, HANDLE_PREFIX, 1)) is None


async def test_invalid_tokens_cannot_call_tools(monkeypatch):
    monkeypatch.setenv("GYM_HOST_SECRET", "a secret that the test knows")
    tokens = Credentials("a secret that the test knows", TOKEN_PREFIX)
    async with http_host("example_counter") as http:
        state, token = await open_episode(http)
        claim = tokens.read(token["Authorization"].removeprefix("Bearer "))

        async def status(bearer):
            headers = {"Authorization": f"Bearer {bearer}"} if bearer else {}
            return (await http.post("/increment_counter", json={"count": 1}, headers=headers)).status_code

        assert await status(None) == 401
        assert await status("ghe_nonsense") == 401
        assert await status(state["id"]) == 401
        assert await status(Credentials("another", TOKEN_PREFIX).issue(claim.episode, claim.owner)) == 401
        assert await status(tokens.issue(claim.episode, claim.owner)) == 403
        assert await status(tokens.issue("unknown", claim.owner)) == 410
        assert (await submit_turn(http, state))["result"]["tool_calls"] == []
        assert (await http.post("/increment_counter", json={"count": 1}, headers=token)).status_code == 410
