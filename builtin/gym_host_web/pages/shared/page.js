// Page start-up and the error banner.

import { sendRequest } from "./api.js";
import { createButton, getElement, el, setChildren } from "./dom.js";

const RECONNECT_INTERVAL_MS = 1000;
let reconnection = null;

async function waitForServer() {
  do await new Promise((resolve) => setTimeout(resolve, RECONNECT_INTERVAL_MS));
  while (!(await sendRequest("GET", "ui/shared/icon.svg").catch(() => null)));
  reconnection = null;
  dispatchEvent(new Event("reconnect"));
}

/** Show `error` in `element`. A connection error is removed once the server responds again. */
export function showError(element, error, ...controls) {
  const message = el("span", error.message);
  if (error.status === 0) (reconnection ??= waitForServer()).then(() => message.isConnected && setChildren(element));
  return setChildren(element, message, controls);
}

const clearError = () => setChildren(getElement("problem"));

/** Wrap `action` to clear the error banner first, and to show any error that it throws. */
export const withErrorDisplay =
  (action) =>
  async (...args) => {
    clearError();
    try {
      await action(...args);
    } catch (error) {
      showError(getElement("problem"), error, createButton("button.plain", "Dismiss", clearError));
    }
  };

/** Remove the loading notice and run `action`. */
export function startPage(action) {
  getElement("loading").remove();
  return withErrorDisplay(action)();
}

/** Wrap `fetchValue` so that a call resolves to null if a newer call has started. */
export function discardStaleResponses(fetchValue) {
  let latestRequestId = 0;
  return async (...args) => {
    const requestId = ++latestRequestId;
    const response = await fetchValue(...args);
    return requestId === latestRequestId ? response : null;
  };
}
