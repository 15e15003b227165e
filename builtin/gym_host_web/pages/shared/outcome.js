// Renders an episode's outcome: its reward and grade, or its failure.

import { el } from "./dom.js";
import { formatCount, formatDuration, formatNumber, pluralize, truncate } from "./format.js";
import { isObject, toArray, formatJson } from "./json.js";
import { renderBadge, renderFields, renderTextBlock } from "./values.js";

const HOST_FIELDS = new Set([
  ...["reward", "mask_sample", "responses_create_params", "response", "tool_calls", "turns", "stop_reason"],
  ...["ng_agent_observations", "format_version", "environment", "task_id", "rollout_index", "task", "failure", "run"],
  ...["attached_files", "step_rewards"],
]);
const MAX_INLINE_LENGTH = 32;
const STOP_DESCRIPTIONS = new Map([
  ["turn_timeout", "The turn passed its time limit"],
  ["episode_timeout", "The episode passed its time limit"],
  ["max_steps", "The agent used up its steps"],
  ["max_calls", "The agent used up its tool calls"],
  ["context_length_exceeded", "The model's context was full"],
]);

export const getRewardTone = (reward) => (reward >= 1 ? "good" : reward > 0 ? "mixed" : "bad");

/** `agentCallCount` is the number of calls that an agent program ran itself. */
export function renderResult(result, agentCallCount = 0) {
  const calls = toArray(result.tool_calls);
  const stepRewards = toArray(result.step_rewards);
  const tokenCount = result.response?.usage?.total_tokens;
  const details = [
    pluralize(calls.length + toArray(result.response?.unknown_tool_calls).length + agentCallCount, "call"),
    calls.length && `${formatDuration(calls.reduce((sum, call) => sum + (call?.duration_ms ?? 0), 0))} in tools`,
    stepRewards.length && `step rewards total ${formatNumber(stepRewards.reduce((sum, reward) => sum + reward))}`,
    tokenCount && `${formatCount(tokenCount)} tokens`,
    result.stop_reason !== "completed" && result.stop_reason,
  ];
  return el(
    `section.outcome.${result.mask_sample ? "neutral" : getRewardTone(result.reward)}`,
    { "aria-label": "Outcome", tabindex: -1 },
    el(
      "header",
      el("strong", { title: JSON.stringify(result.reward) }, `Reward ${formatNumber(result.reward)}`),
      result.mask_sample ? renderBadge("masked") : null,
      el("span.quiet", truncate(details.filter(Boolean).join(" · "))),
    ),
    STOP_DESCRIPTIONS.has(result.stop_reason) &&
      el("p", `${STOP_DESCRIPTIONS.get(result.stop_reason)}, so the work was graded as it stood.`),
    renderTestVerdict(result),
    renderGrade(result),
  );
}

/** A grade with `test_output` comes from a test script, which may print nothing. */
function renderTestVerdict({ test_output: output, test_problem: problem, reward }) {
  if (typeof output !== "string" || problem) return null;
  const verdict = reward >= 1 ? "passed" : reward > 0 ? "passed in part" : "did not pass";
  return el("p", `The tests ${verdict}.`, !output.trim() && el("span.quiet", " They printed nothing."));
}

const isScore = ([, value]) => typeof value === "number" || typeof value === "boolean";
const isShort = ([, value]) => formatJson(value).length <= MAX_INLINE_LENGTH && !formatJson(value).includes("\\");

/** Render the scores, then the grade's short fields inline, then one row per long field. */
function renderGrade(result) {
  const scoreEntries = Object.entries(isObject(result.scores) ? result.scores : {});
  const scores = scoreEntries.every(isScore) ? scoreEntries : [];
  const hasNoTestOutput = typeof result.test_output === "string" && !result.test_output.trim();
  const gradeFields = Object.entries(result).filter(
    ([name]) =>
      !HOST_FIELDS.has(name) && !(name === "scores" && scores.length) && !(name === "test_output" && hasNoTestOutput),
  );
  const renderScore = (value) => renderBadge(formatNumber(value), getRewardTone(value));
  return [
    renderInlinePairs("dl.pairs.scores", scores, renderScore),
    renderInlinePairs("dl.pairs", gradeFields.filter(isShort), (value) => el("code", formatJson(value))),
    renderFields(Object.fromEntries(gradeFields.filter((field) => !isShort(field)))),
  ];
}

function renderInlinePairs(selector, entries, renderValue) {
  const pairs = entries.map(([name, value]) => el("div", el("dt", truncate(name)), el("dd", renderValue(value))));
  return pairs.length ? el(selector, pairs) : null;
}

export function renderFailure(failure) {
  const { failure_kind: kind, stage, cause, terminal } = failure;
  const details = [
    kind,
    stage && `stage: ${stage}`,
    cause && cause !== "unknown" && `cause: ${cause}`,
    !terminal && "retryable",
  ];
  return el(
    "section.outcome.bad",
    { "aria-label": "Outcome", tabindex: -1 },
    el("header", el("strong", "Failed"), el("span.quiet", truncate(details.filter(Boolean).join(" · ")))),
    renderTextBlock(String(failure.failure_reason)),
  );
}
