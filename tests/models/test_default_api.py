"""The default API. No test here sends a request."""

import pickle

import pytest

from gym_host import AgentOptions, ModelSettings

DEFAULTS = {
    None: "responses",
    "https://api.openai.com/v1/": "responses",
    "https://EU.api.openai.com:443/v1": "responses",
    "https://api.openai.com/v1/chat/completions": "chat",
    "https://api.openai.com.example/v1": "chat",
    "http://127.0.0.1:8080/v1": "chat",
    "http://127.0.0.1:8080/v1/responses?key=1": "responses",
}


@pytest.mark.parametrize(("url", "expected"), DEFAULTS.items())
def test_default_api_follows_the_url_or_openai_base_url(url, expected, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert AgentOptions(model_url=url).model_api == ModelSettings(url=url).api == expected
    monkeypatch.setenv("OPENAI_BASE_URL", url or "")
    assert AgentOptions().model_api == ModelSettings().api == expected


@pytest.mark.parametrize(("fields", "expected"), [({}, "chat"), ({"model_api": "responses"}, "responses")])
def test_pickled_options_keep_whether_the_api_was_set(fields, expected):
    options = pickle.loads(pickle.dumps(AgentOptions(model_url="http://127.0.0.1:8080/v1", **fields)))
    assert (options.model_api, "model_api" in options.model_fields_set) == (expected, bool(fields))
