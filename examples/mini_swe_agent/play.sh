#!/bin/sh
# One turn of mini-swe-agent: gym-host eval --agent command --model-proxy --agent-command examples/mini_swe_agent/play.sh ...
# It runs whatever its model writes, as you, unless the environment gives it a sandbox.
set -eu

# It asks nothing, downloads nothing, and reads no .env file.
export MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors MSWEA_GLOBAL_CONFIG_DIR="$GYM_HOST_EPISODE_DIR/mini"
export LITELLM_MODE=PRODUCTION LITELLM_LOCAL_MODEL_COST_MAP=True LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True
export LITELLM_LOCAL_AUTOROUTER_PRESETS=True LITELLM_LOCAL_BLOG_POSTS=True LITELLM_LOCAL_POLICY_TEMPLATES=True
export MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT=1  # the host retries
if [ -z "${GYM_HOST_SANDBOX:-}" ]; then  # in a sandbox it works on the task's files
    mkdir -p "$GYM_HOST_EPISODE_DIR/work"
    cd "$GYM_HOST_EPISODE_DIR/work"
fi

# Its one tool is a shell, so the task tells it how to call the episode's tools from there.
task="$(cat "$GYM_HOST_HISTORY")
"
[ -z "${GYM_HOST_TOOLS_URL:-}" ] || task="$task"'
Call a tool with: curl -s "$GYM_HOST_TOOLS_URL/NAME" -H "Authorization: Bearer $GYM_HOST_TOKEN" -d "ARGUMENTS_AS_JSON"
An unknown NAME lists the tools.'
task="$task
To give an answer, print it on the lines after your final command's first."

# A command may be a tool call, so it gets the tool timeout on top of mini's own 30 s. The host times the model's calls.
command_timeout=30
[ -z "${GYM_HOST_TOOLS_URL:-}" ] || command_timeout=$((command_timeout + GYM_HOST_TOOL_TIMEOUT_MS / 1000))
model_timeout=$(((GYM_HOST_MODEL_TIMEOUT_MS + GYM_HOST_EPISODE_TIMEOUT_MS) / 1000 + 1))
context_length=${GYM_HOST_CONTEXT_TOKENS:-1000000}  # mini compacts its history by it, and does not start without one

python=$(command -v python3 || command -v python)  # now, since a nonzero exit after the model's first answer is graded
run="$GYM_HOST_EPISODE_DIR/run.json"
mini --model "openai/$GYM_HOST_MODEL" --yolo --exit-immediately --task "$task" --output "$run" \
    -c mini.yaml -c agent.cost_limit=0 -c model.context_window="$context_length" \
    -c environment.timeout="$command_timeout" -c model.model_kwargs.timeout="$model_timeout" >&2 </dev/null
"$python" -I -c 'import json, sys; print(json.load(sys.stdin)["info"]["submission"])' <"$run"
