"""Run one NeMo Gym server alone, on loopback and without Ray: `python nemo_server.py KEY PORT SERVERS`.

SERVERS is JSON: `{key: {"is": a name from CLASSES, "port": N, further settings}}`. It lists the servers that
this one refers to as well; those may be any HTTP server. The key `settings` holds global ones.
"""

import json
import os
import sys
from importlib import import_module

CLASSES = {
    "weather": "resources_servers.example_single_tool_call.app.SimpleWeatherResourcesServer",
    "counter": "resources_servers.example_session_state_mgmt.app.StatefulCounterResourcesServer",
    "agent": "responses_api_agents.simple_agent.app.SimpleAgent",
    "environment": "environment_servers.single_agent_turn.app.SingleAgentTurnEnvironmentServer",
    "model": "responses_api_models.outside",
}
REFERENCES = {
    "resources_server": "resources_servers",
    "agent_server": "responses_api_agents",
    "model_server": "responses_api_models",
}
DEFAULTS = {
    "resources_servers": {"domain": "agent"},
    "environment_servers": {"cleanup_timeout_seconds": 30, "resources_tool_transports": ["direct_http"]},
}


def build_config_section(server):
    kind, implementation = CLASSES[server["is"]].split(".")[:2]
    settings = {key: value for key, value in server.items() if key != "is"}
    references = {key: {"type": REFERENCES[key], "name": name} for key, name in settings.items() if key in REFERENCES}
    fields = {"entrypoint": "app.py", "host": "127.0.0.1", **DEFAULTS.get(kind, {}), **settings, **references}
    return {kind: {implementation: fields}}


def main(key, port, servers):
    servers[key]["port"] = port
    config = {"dry_run": False, "head_server": {"host": "127.0.0.1", "port": port}, **servers.pop("settings", {})}
    config |= {name: build_config_section(server) for name, server in servers.items()}
    os.environ.update(
        NEMO_GYM_CONFIG_DICT=json.dumps(config), NEMO_GYM_CONFIG_PATH=key, MLFLOW_DISABLE_TELEMETRY="true"
    )
    sys.modules["ray"] = None  # a local Ray cluster would ask cloud metadata addresses where it runs
    module, _, name = CLASSES[servers[key]["is"]].rpartition(".")
    server = getattr(import_module(module), name)
    server.ray_enabled = False
    server.run_webserver()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
