// Renders the actions that the host has not recorded: in flight, queued or rejected.

import { createButton, el } from "../shared/dom.js";
import { tryParseJson } from "../shared/json.js";
import { renderBadge, renderFields, renderTextBlock } from "../shared/values.js";
import { isAnswer, getTurnCount } from "./actions.js";

export function renderPendingActions(episode) {
  const { isOpen, connectionStatus, rejectedActions, saved, state, status } = episode;
  const queued = saved.queue.filter((action) => !isAnswer(action) || action.turn >= getTurnCount(state));
  const queuedElements = queued.map((action) => {
    if (!isOpen) return renderAction(action, renderBadge(action.attempts ? "no answer" : "not sent", "bad"));
    if (action.attempts)
      return renderAction(action, renderBadge(connectionStatus === "connected" ? "running" : "no answer yet", "mixed"));
    return renderAction(action, [
      renderBadge("queued"),
      createButton("button.plain", "Take back", () => episode.cancelAction(action)),
    ]);
  });
  const isEnvironmentBusy = status === "working" && connectionStatus === "connected" && !queued[0]?.attempts;
  return [
    rejectedActions.map(renderRejectedAction),
    isEnvironmentBusy && el("li.quiet.at-work", "The environment is working…"),
    queuedElements,
  ];
}

function renderRejectedAction(action) {
  const [label, reason] = action.mayHaveRun
    ? ["no result", `${action.reason} It may have run.`]
    : ["refused", action.reason];
  return renderAction(action, renderBadge(label, "bad"), el("p.problem", reason));
}

function renderAction(action, status, note) {
  const [title, body] = isAnswer(action)
    ? [
        el("span.name", action.text ? "Your answer" : "End of your turn"),
        action.text ? renderTextBlock(action.text) : null,
      ]
    : [el("code.name", action.name), renderFields(tryParseJson(action.text))];
  return el("li.action", el("header.row", title, status), body, note);
}
