// Fetches an episode's progress from the host and tracks the connection status.

import { getJson } from "../shared/api.js";

const RESPONSE_TIMEOUT_MS = 5000;

export class ProgressClient {
  /** `connecting`, `connected` or `unreachable`. */
  connectionStatus = "connecting";
  #lastRequestId = 0;
  #lastResponseId = 0;

  constructor(path, onConnectionChange) {
    Object.assign(this, { path, onConnectionChange });
  }

  /** Return the changes since revision `known`, or null. The status is `lost` if the host has no such episode. */
  async fetchProgress(known) {
    const requestId = ++this.#lastRequestId;
    const timer = setTimeout(() => this.#setConnectionStatus("unreachable"), RESPONSE_TIMEOUT_MS);
    const progress = await getJson(`${this.path}/progress`, known ? { known } : {}).catch(({ status }) =>
      status === 404 || status === 410 ? { status: "lost" } : null,
    );
    clearTimeout(timer);
    if (requestId < this.#lastResponseId) return null;
    this.#lastResponseId = requestId;
    this.#setConnectionStatus(progress ? "connected" : "unreachable");
    return known && progress?.revision === known ? null : progress;
  }

  #setConnectionStatus(connectionStatus) {
    if (connectionStatus === this.connectionStatus) return;
    this.connectionStatus = connectionStatus;
    setTimeout(this.onConnectionChange); // deferred until the caller has applied the response
  }
}
