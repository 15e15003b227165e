#!/bin/sh
# One turn of Codex: gym-host eval --agent command --agent-command 'examples/codex/play.sh [CONFIG]' ...
set -eu

# Each episode gets a Codex home of its own, since the tools' address differs from run to run.
export CODEX_HOME="$GYM_HOST_EPISODE_DIR/codex"
[ -z "${GYM_HOST_SANDBOX:-}" ] || CODEX_HOME="$HOME/.codex"  # under /tmp, it would not put apply_patch on its PATH
mkdir -p "$CODEX_HOME"
cat "${1:-$(dirname "$0")/config.toml}" >"$CODEX_HOME/config.toml"
# The host enforces the timeouts. A call may also wait in a queue or for a retry, so add the episode's.
if [ -n "${GYM_HOST_MCP_URL:-}" ]; then  # the episode has tools
    server=$(cat "$(dirname "$0")/server.toml")
    cat >>"$CODEX_HOME/config.toml" <<END

$server
url = "$GYM_HOST_MCP_URL"
bearer_token_env_var = "GYM_HOST_TOKEN"
tool_timeout_sec = $(((GYM_HOST_TOOL_TIMEOUT_MS + GYM_HOST_EPISODE_TIMEOUT_MS) / 1000 + 1))
END
fi

set --
if [ -n "${GYM_HOST_MODEL:-}" ]; then  # with --model-proxy
    set -- --model "$GYM_HOST_MODEL" -c model_provider=gym_host
    cat >>"$CODEX_HOME/config.toml" <<END

[model_providers.gym_host]
name = "gym-host"
base_url = "$OPENAI_BASE_URL"
env_key = "OPENAI_API_KEY"
request_max_retries = 0  # the host retries
stream_max_retries = 0
stream_idle_timeout_ms = $((GYM_HOST_MODEL_TIMEOUT_MS + GYM_HOST_EPISODE_TIMEOUT_MS))
END
fi

# Codex compacts its history only before it reaches this length, and not after an overflow.
[ -z "${GYM_HOST_CONTEXT_TOKENS:-}" ] || set -- "$@" -c model_context_window="$GYM_HOST_CONTEXT_TOKENS"

if [ -n "${GYM_HOST_SANDBOX:-}" ]; then  # it works on the task's files, and this sandbox replaces Codex's
    set -- "$@" --sandbox danger-full-access
else
    mkdir -p "$GYM_HOST_EPISODE_DIR/work"
    set -- "$@" --cd "$GYM_HOST_EPISODE_DIR/work"
fi

exec codex exec "$@" --strict-config --skip-git-repo-check --ephemeral <"$GYM_HOST_HISTORY"
