"""Utilities for testing plugins: the documented names of the built-in package `gym_host_testing`."""

from gym_host_testing.checks.suite import check_plugin
from gym_host_testing.contracts import check_agent_session_contract, check_resources_session_contract
from gym_host_testing.scripted_model import ScriptedModel
from gym_host_testing.servers import serve

__all__ = ["ScriptedModel", "check_agent_session_contract", "check_plugin", "check_resources_session_contract", "serve"]
