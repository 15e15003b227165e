"""The client for the agent's model."""

from pydantic import SecretStr

from gym_host.agents.options import AgentOptions
from gym_host.models.client import ModelClient
from gym_host.models.policy_client import PolicyClient
from gym_host.models.settings import ModelSettings
from gym_host.models.token_client import TokenClient


def create_agent_model(options: AgentOptions) -> ModelClient:
    """Create a client for all of a worker's episodes. Call it with the episode's context as `current_episode`.

    An agent whose model calls all go through it sets `_uses_agent_model`; otherwise `--token-ids` is rejected.
    """
    settings = ModelSettings(
        model=options.model,
        url=options.model_url,
        api=options.model_api,
        api_key=SecretStr(options.get_model_key()),
        timeout=options.model_timeout,
        retries=options.model_retries,
        token_limit_field=options.model_token_limit_field,
    )
    client = TokenClient(settings) if options.token_ids else PolicyClient(settings)
    client._is_agent_model = True
    return client
