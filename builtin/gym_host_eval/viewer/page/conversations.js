// The conversations that an agent program had with its model, as the model proxy recorded them.

import { createDisclosure, el } from "../shared/dom.js";
import { formatCount, pluralize } from "../shared/format.js";
import { isObject, toArray } from "../shared/json.js";
import { findResponseStarts, joinCalls, joinCallsAndRewards, listStepRewards } from "../shared/steps.js";
import { renderTranscript } from "../shared/transcript.js";
import { renderTools } from "./tools.js";

const MAX_EXPANDED = 5;
const MAX_EXPANDED_PROMPT_LENGTH = 1000;

/** A program's own instructions are the same in every rollout, and would push its commands out of view. */
const isLongPrompt = (item) =>
  ["system", "developer"].includes(item?.role) && JSON.stringify(item).length > MAX_EXPANDED_PROMPT_LENGTH;

/** Return one element per conversation. The first `MAX_EXPANDED` are expanded, except for branches. */
export function renderConversations(rollout, agentCalls) {
  const conversations = toArray(rollout.response?.agent_conversations);
  const errors = new Map(agentCalls.map(({ conversation, item, error }) => [`${conversation} ${item}`, error]));
  // The order of model calls across several conversations is not recorded, so their steps cannot be numbered.
  const rewards = conversations.length === 1 ? listStepRewards(rollout) : [];
  return conversations.flatMap((conversation, index) => {
    if (!isObject(conversation)) return [];
    const addError = (item, itemIndex) =>
      item?.type === "function_call" ? { ...item, agentError: errors.get(`${index} ${itemIndex}`) } : item;
    const items = toArray(conversation.items).map(addError);
    const itemRewards = findResponseStarts(items).length === rewards.length ? rewards : [];
    return createDisclosure(renderTitle(conversation, index), () => renderContent(conversation, items, itemRewards), {
      open: index < MAX_EXPANDED && !conversation.continues,
      class: "conversation steps",
    });
  });
}

function renderTitle({ model_calls: modelCallCount, usage, continues }, index) {
  const details = [
    pluralize(Number(modelCallCount) || 0, "model call"),
    usage?.total_tokens && `${formatCount(usage.total_tokens)} tokens`,
    continues && `branches off conversation ${continues.conversation + 1}, after ${pluralize(continues.items, "item")}`,
  ];
  return [el("strong", `Conversation ${index + 1}`), el("span.quiet", ` · ${details.filter(Boolean).join(" · ")}`)];
}

function renderContent({ tools, rewrites }, items, rewards) {
  const changes = toArray(rewrites).filter(isObject);
  const addedItems = changes.flatMap((change) => toArray(change.new_items));
  const rewriteLabel = `The agent changed its history before ${pluralize(changes.length, "call")}`;
  return el(
    "div.stack",
    renderTranscript(
      joinCallsAndRewards(items, [], rewards).map(({ call, item }) =>
        call ? { call: { ...call, isAgentCall: true } } : { item, isCollapsed: isLongPrompt(item) },
      ),
    ),
    addedItems.length
      ? createDisclosure(`${rewriteLabel}, and put this in`, () => renderTranscript(joinCalls(addedItems, [])), {
          class: "steps",
        })
      : null,
    changes.length && !addedItems.length ? el("p.quiet", `${rewriteLabel}, by leaving parts out.`) : null,
    renderTools("The tools that the model had", tools),
  );
}
