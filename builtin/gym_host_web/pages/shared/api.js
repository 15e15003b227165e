// Requests to the server that sent the page. Paths are relative, so a proxy's prefix is kept.

import { parseJson, tryParseJson } from "./json.js";
import { promptForApiKey, getApiKey } from "./api-key.js";

export class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Return the response's status, headers and text, for any status. `idempotencyKey` makes a retry safe. */
export async function sendRequest(method, path, { authorization, body, idempotencyKey } = {}) {
  const headers = {
    "Content-Type": "application/json",
    ...(authorization && { Authorization: authorization }),
    ...(idempotencyKey && { "Idempotency-Key": idempotencyKey }),
  };
  try {
    const response = await fetch(path, { method, headers, body, cache: "no-store" });
    return { status: response.status, headers: response.headers, text: await response.text() };
  } catch {
    throw new RequestError(0, "The server does not answer. Is it still running?");
  }
}

/** Return the parsed response body. On status 401, prompt for the API key and retry. */
export async function requestJson(method, path, value, idempotencyKey) {
  for (;;) {
    const key = getApiKey();
    const response = await sendRequest(method, path, {
      authorization: key && `Bearer ${key}`,
      body: JSON.stringify(value),
      idempotencyKey,
    });
    if (response.status < 300) return parseJson(response.text);
    if (response.status !== 401) throw createRequestError(response);
    if (key === getApiKey()) await promptForApiKey({ wasRejected: key !== null });
  }
}

export const getJson = (path, query = {}) =>
  requestJson("GET", `${path}?${new URLSearchParams(query)}`.replace(/\?$/, ""));

/** A tool error has a plain text body. Other errors have a JSON body with `detail`. */
export function createRequestError({ status, headers, text }) {
  const reason = headers.has("x-tool-error") ? text : tryParseJson(text)?.detail;
  return new RequestError(status, typeof reason === "string" ? reason : `The server answered with status ${status}.`);
}
