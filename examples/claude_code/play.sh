#!/bin/sh
# One turn of Claude Code: gym-host eval --agent command --model-proxy --agent-command examples/claude_code/play.sh ...
set -eu

# It talks only to its model and the episode's tools, and keeps its files in the episode's directory.
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_ERROR_REPORTING=1 DISABLE_AUTOUPDATER=1
export CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1 ENABLE_CLAUDEAI_MCP_SERVERS=false
export CLAUDE_CONFIG_DIR="$GYM_HOST_EPISODE_DIR/claude" CLAUDE_CODE_TMPDIR="$GYM_HOST_EPISODE_DIR"
export ENABLE_TOOL_SEARCH=false  # the model sees the episode's tools from its first call
# The host enforces the timeouts. A call may also wait in a queue or for a retry, so add the episode's.
export MCP_TOOL_TIMEOUT=$((GYM_HOST_TOOL_TIMEOUT_MS + GYM_HOST_EPISODE_TIMEOUT_MS))
export CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT="$MCP_TOOL_TIMEOUT"
if [ -n "${GYM_HOST_MODEL:-}" ]; then  # with --model-proxy
    export ANTHROPIC_MODEL="$GYM_HOST_MODEL" CLAUDE_CODE_MAX_RETRIES=0  # the host retries
    export API_TIMEOUT_MS=$((GYM_HOST_MODEL_TIMEOUT_MS + GYM_HOST_EPISODE_TIMEOUT_MS))
    export CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS="$API_TIMEOUT_MS" CLAUDE_STREAM_IDLE_TIMEOUT_MS="$API_TIMEOUT_MS"
    export CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS="$API_TIMEOUT_MS"
fi
if [ -n "${GYM_HOST_SANDBOX:-}" ]; then  # it works on the task's files, with its own tools too
    allowed=mcp__gym,Bash,Edit,Write
else
    allowed=mcp__gym
    mkdir -p "$GYM_HOST_EPISODE_DIR/work"
    cd "$GYM_HOST_EPISODE_DIR/work"
fi

servers='{"mcpServers": {"gym": {"type": "http", "url": "${GYM_HOST_MCP_URL}",
                                 "headers": {"Authorization": "Bearer ${GYM_HOST_TOKEN}"}}}}'
[ -n "${GYM_HOST_MCP_URL:-}" ] || servers='{"mcpServers": {}}'  # the episode has no tools
[ "$GYM_HOST_TURN" = 1 ] || set -- "$@" --continue
exec claude -p --mcp-config "$servers" --strict-mcp-config --permission-mode dontAsk --allowedTools "$allowed" \
    --disallowedTools WebFetch WebSearch "$@"
