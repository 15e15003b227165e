// Converts a result to transcript steps: messages, and calls joined with their outputs and records.

import { isObject, toArray, tryParseJson } from "./json.js";
import { getReasoningParts } from "./reasoning.js";

/** An item that follows one model response and the outputs of its calls. */
export class StepReward {
  constructor(index, reward) {
    Object.assign(this, { index, reward });
  }
}

export const listStepRewards = (result) =>
  toArray(result.step_rewards).map((reward, index) => new StepReward(index, reward));

const isFromModel = (item) => ["function_call", "reasoning"].includes(item?.type) || item?.role === "assistant";

/** Return the index of the first item of each model response. */
export const findResponseStarts = (items) =>
  items.flatMap((item, index) => (isFromModel(item) && !isFromModel(items[index - 1]) ? [index] : []));

/** Like `joinCalls`, with each of `rewards` after its model response, or all at the end if their counts differ. */
export function joinCallsAndRewards(items, records, rewards) {
  const starts = findResponseStarts(items);
  const inlineRewards = starts.length === rewards.length ? rewards.slice(0, -1) : [];
  const rewardsByIndex = new Map();
  inlineRewards.forEach((reward, step) => {
    let index = starts[step + 1];
    while (!isFromModel(items[index - 1]) && items[index - 1]?.type !== "function_call_output") index--;
    rewardsByIndex.set(index, reward); // before the next turn's input
  });
  const merged = items.flatMap((item, index) =>
    rewardsByIndex.has(index) ? [rewardsByIndex.get(index), item] : [item],
  );
  return [...joinCalls(merged, records), ...rewards.slice(inlineRewards.length).map((item) => ({ item }))];
}

/** Each step is `{item}`, or `{call}` in the shape of a result's `tool_calls`. */
export function buildSteps(result) {
  const { input: requestInput, instructions } = result.responses_create_params ?? {};
  const input = typeof requestInput === "string" ? [{ role: "user", content: requestInput }] : toArray(requestInput);
  const unknownCallIndexes = new Set(toArray(result.response?.unknown_tool_calls));
  const output = toArray(result.response?.output);
  const items = [
    ...input,
    ...output.map((item, index) => (unknownCallIndexes.has(index) ? { ...item, is_unknown_tool: true } : item)),
  ];
  const records = toArray(result.tool_calls).filter(isObject);
  const rewards = listStepRewards(result);
  const steps = toArray(result.turns)
    .filter(isObject)
    .flatMap((turn) => [
      ...joinCalls(items.splice(0, turn.input_items), []),
      ...joinCallsAndRewards(
        items.splice(0, turn.output_items),
        records.splice(0, turn.tool_calls),
        rewards.splice(0, turn.steps),
      ),
    ]);
  const instructionSteps = instructions ? [{ item: { role: "instructions", content: instructions } }] : [];
  return [...instructionSteps, ...steps, ...joinCallsAndRewards(items, records, rewards)];
}

/** Return one turn's steps. A call that only the host recorded, as over MCP, precedes the turn's answer. */
export function joinCalls(items, records) {
  const unmatchedRecords = Map.groupBy(records, getCallSignature);
  const pendingCalls = new Map();
  const steps = [];
  for (const item of moveReasoningFirst(items)) {
    const matchedCall = item?.type === "function_call_output" && pendingCalls.get(item.call_id)?.shift();
    if (item?.type === "function_call") {
      const record = unmatchedRecords.get(getCallSignature(item))?.shift();
      const call = record ?? {
        name: item.name,
        arguments: tryParseJson(item.arguments),
        cut_off: item.status === "incomplete",
        is_unknown_tool: item.is_unknown_tool,
        agentError: item.agentError,
      };
      if (!pendingCalls.has(item.call_id)) pendingCalls.set(item.call_id, []);
      pendingCalls.get(item.call_id).push(call);
      steps.push({ call });
    } else if (matchedCall) {
      if (!("output" in matchedCall))
        Object.assign(matchedCall, { output: item.output, has_images: Array.isArray(item.output) });
    } else {
      steps.push({ item });
    }
  }
  const remainingRecords = new Set([...unmatchedRecords.values()].flat());
  const answer = steps.at(-1)?.item?.role === "assistant" ? steps.splice(-1) : [];
  return [...steps, ...records.filter((record) => remainingRecords.has(record)).map((call) => ({ call })), ...answer];
}

/** A Chat model's reasoning is stored on the last item of its response, but came before the first. */
function moveReasoningFirst(items) {
  const ordered = [];
  let responseStart = 0;
  for (const item of items) {
    if (item?.type !== "function_call") responseStart = ordered.length;
    const content = getReasoningParts(item);
    if (content.length) ordered.splice(responseStart++, 0, { type: "reasoning", content });
    ordered.push(item);
    if (item?.type !== "function_call" && item?.role !== "assistant") responseStart = ordered.length;
  }
  return ordered;
}

function getCallSignature(call) {
  const value = tryParseJson(call.arguments);
  return JSON.stringify([call.name, typeof value === "string" ? value.trim() : value]);
}
