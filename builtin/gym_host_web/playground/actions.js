// User actions on an episode: a tool call `{key, name, text}`, or an answer `{key, turn, text, stop}`.

import { RequestError, createRequestError, requestJson, sendRequest } from "../shared/api.js";
import { toArray } from "../shared/json.js";

/** `crypto.randomUUID` is missing on plain HTTP beyond localhost. */
export const generateRandomId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(2)), (n) => n.toString(36)).join("");

/** Whether the server may have processed the request although no response arrived. */
export const isDeliveryUnknown = (error) => [0, 502, 503, 504].includes(error.status);

export const isAnswer = (action) => "turn" in action;

/** Return the number of completed turns. */
export const getTurnCount = (state) => toArray(state.transcript?.turns).length;

export const createCallAction = (name, text) => ({ key: generateRandomId(), name, text });

/** The idempotency key is derived from the turn index, so two tabs cannot both answer a turn. */
export const createAnswerAction = (state, text, stop) => ({
  key: `turn-${getTurnCount(state)}`,
  turn: getTurnCount(state),
  text,
  stop,
});

export const findToolAccess = (state, kind) => state.tool_accesses?.find((access) => access.kind === kind);

export async function sendAction(action, handle, state) {
  if (isAnswer(action)) {
    const messages = action.text ? [{ type: "message", role: "assistant", content: action.text }] : [];
    const output = [...getCurrentTurnCalls(state).flatMap(toResponseItems), ...messages];
    return requestJson("POST", `v1/episodes/${handle}/turns`, { output, stop: action.stop }, action.key);
  }
  const token = findToolAccess(state, "direct_http")?.headers.Authorization;
  if (!token?.startsWith("Bearer ghe_")) {
    throw new RequestError(404, "These tools are served by another server, which this page cannot call.");
  }
  // Use the page's origin, since the tool access's URL may not be reachable from a browser.
  const path = `./${encodeURIComponent(action.name)}`;
  const response = await sendRequest("POST", path, {
    authorization: token,
    body: action.text || " ",
    idempotencyKey: action.key,
  });
  const isRecorded =
    response.status < 300 || (response.headers.has("x-tool-error") && [422, 500, 504].includes(response.status));
  if (!isRecorded) throw createRequestError(response);
}

function getCurrentTurnCalls({ transcript }) {
  return toArray(transcript?.tool_calls).slice(
    toArray(transcript?.turns).reduce((sum, turn) => sum + turn.tool_calls, 0),
  );
}

/** Convert a recorded call to the items that an agent would submit, so that transcript graders see it. */
function toResponseItems({ name, arguments: args, output, has_images }) {
  const toText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const call_id = `call_${generateRandomId()}`;
  return [
    { type: "function_call", call_id, name, arguments: toText(args) },
    { type: "function_call_output", call_id, output: has_images ? output : toText(output) },
  ];
}
