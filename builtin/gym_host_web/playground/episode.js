// One episode. Its state comes only from the host. User actions wait in a queue that persists across reloads.

import { requestJson } from "../shared/api.js";
import {
  isAnswer,
  isDeliveryUnknown,
  createAnswerAction,
  createCallAction,
  sendAction,
  generateRandomId,
  getTurnCount,
} from "./actions.js";
import { ProgressClient } from "./progress-client.js";
import { createChangeWriter, deleteEpisode, evictOldestEpisodes, readPart, writePart } from "./store.js";

const POLL_INTERVAL_MS = 1000;
const MAX_ATTEMPTS = 5;
const TERMINAL_STATUSES = ["finished", "failed", "ended", "lost"];
/** A longer episode timeout, such as the default, is a safeguard and not part of the task. */
const MAX_DISPLAYED_EPISODE_SECONDS = 3600;
const episodeCache = new Map();

const joinLines = (...texts) => texts.filter(Boolean).join("\n");

export class Episode extends EventTarget {
  /** The `localStorage` record: `{name, handle, opening, openedAt, taskId, status, reward, isUsed, drafts, queue, parent}`. */
  saved;
  /** The task's row, if that is known. */
  row;
  /** The `/progress` responses, merged in order. */
  state;
  /** Actions that the host rejected since the user's last action, each with `reason` and `mayHaveRun`. */
  rejectedActions = [];
  /** False if the transcript exceeded the storage quota. */
  isStored = true;
  /** When the host stops the agent, on the clock of `Date.now()`, or null. */
  deadline = null;
  #progressClient;
  #save;
  #isWatched = false;
  #isPolling = false;
  #isSending = false;
  #autoSubmittedTurn = -1;

  constructor(saved, row, state) {
    super();
    Object.assign(this, { saved, row, state });
    this.#progressClient = new ProgressClient(this.#path, () => this.#emitChange());
    this.#save = createChangeWriter(saved);
    episodeCache.set(saved.name, this);
  }

  static async open(openRequest, row, drafts = {}) {
    const name = generateRandomId();
    const state = await requestJson("POST", "v1/episodes", openRequest, name);
    return Episode.#create({ name, opening: openRequest, drafts }, row, state);
  }

  static #create(fields, row, { id, input, history, ...state }) {
    const episode = new Episode({ ...fields, handle: id, openedAt: Date.now(), queue: [] }, row, {});
    episode.#applyState({ ...state, transcript: { response: { output: history ?? input } } });
    writePart("row", fields.name, row ?? null);
    evictOldestEpisodes();
    return episode;
  }

  /** Open an independent copy of this episode at its current step. Both are kept. */
  async fork() {
    const name = generateRandomId();
    const state = await requestJson("POST", `${this.#path}/fork`, undefined, name);
    this.markUsed();
    const fields = { name, opening: this.saved.opening, drafts: this.drafts, isUsed: true, parent: this.saved.name };
    const fork = Episode.#create(fields, this.row, state);
    await fork.#refresh(); // the first state lacks the calls of the current turn
    return fork;
  }

  /** Return the cached or stored episode called `name`, or null. */
  static load(name) {
    const saved = readPart("episode", name);
    return (
      episodeCache.get(name) ?? (saved && new Episode(saved, readPart("row", name), readPart("state", name) ?? {}))
    );
  }

  /** The status from the host, `ended` if the user ended it, or `lost` if the host no longer has an episode that was open. */
  get status() {
    return this.saved.status;
  }

  get isOpen() {
    return !TERMINAL_STATUSES.includes(this.status);
  }

  get connectionStatus() {
    return this.#progressClient.connectionStatus;
  }

  get taskId() {
    return this.saved.taskId ?? this.saved.opening.task_id;
  }

  /** A copy of the drafts for a new episode, including queued answers that the host has not recorded. */
  get drafts() {
    const { drafts, queue } = this.saved;
    const unsent = queue.filter((action) => isAnswer(action) && action.turn >= getTurnCount(this.state));
    return { ...structuredClone(drafts), answer: joinLines(...unsent.map(({ text }) => text), drafts.answer) };
  }

  /** Start or stop polling the host. Each update dispatches a `change` event. */
  async watch(isWatched = true) {
    this.#isWatched = isWatched;
    if (this.#isPolling) return;
    this.#isPolling = true;
    while ((this.#isWatched && this.#needsPolling) || (this.isOpen && this.saved.queue.length)) {
      await this.#refresh(this.state.revision);
      this.#sendNext();
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    }
    this.#isPolling = false;
  }

  callTool(name, text) {
    this.#enqueue(createCallAction(name, text));
  }

  /** End the turn. With `stop`, the agent takes no further turns. */
  answer(text, stop = false) {
    this.#enqueue(createAnswerAction(this.state, text, stop));
  }

  /** Remove `action` from the queue. An answer's text is restored to the draft. */
  cancelAction(action) {
    this.saved.queue = this.saved.queue.filter((other) => other !== action);
    if (isAnswer(action)) this.saved.drafts.answer = joinLines(action.text, this.saved.drafts.answer);
    this.#emitChange();
  }

  /** Save the drafts and set `isUsed`, so that the episode is not discarded. */
  markUsed() {
    if (this.saved.isUsed) return this.#save();
    this.saved.isUsed = true;
    this.#emitChange();
  }

  /** Whether the user has interacted with this episode in any tab. */
  get isUsed() {
    return Boolean(this.saved.isUsed || readPart("episode", this.saved.name)?.isUsed);
  }

  async end() {
    await requestJson("DELETE", this.#path);
    await this.#refresh();
  }

  /** Delete an unused episode. If the request fails, the host's idle timeout ends it. */
  discard() {
    episodeCache.delete(this.saved.name);
    deleteEpisode(this.saved.name);
    if (this.isOpen) requestJson("DELETE", this.#path).catch(() => {});
  }

  get #path() {
    return `v1/episodes/${this.saved.handle}`;
  }

  /** Also true for an ended episode whose state exceeded the storage quota, as the host may still have it. */
  get #needsPolling() {
    return this.isOpen || (!this.state.status && this.connectionStatus !== "connected");
  }

  #enqueue(action) {
    this.saved.queue.push(action);
    this.saved.isUsed = true;
    this.rejectedActions = [];
    this.#emitChange();
    this.#sendNext();
  }

  /** Send queued actions sequentially. One without a response stays first and is retried with the same key. */
  async #sendNext() {
    if (this.#isSending || !this.isOpen || this.connectionStatus !== "connected") return;
    const [action] = this.saved.queue;
    if (!action) return this.#submitEndedTurn();
    if (this.status === "working" && !action.attempts) return;
    this.#isSending = true;
    action.attempts = (action.attempts ?? 0) + 1;
    this.#emitChange();
    const error = await sendAction(action, this.saved.handle, this.state).then(
      () => null,
      (error) => error,
    );
    await this.#refresh(undefined, () => this.#handleActionResult(action, error));
    this.#isSending = false;
    if (!this.saved.queue.includes(action)) this.#sendNext();
  }

  #handleActionResult(action, error) {
    const isUnknown = error && isDeliveryUnknown(error);
    if (isUnknown && (this.status === "lost" || (this.isOpen && action.attempts < MAX_ATTEMPTS))) return;
    this.saved.queue = this.saved.queue.filter((other) => other !== action);
    if (!error || (isUnknown && !this.isOpen)) return;
    const mayHaveRun = isUnknown || (error.status === 410 && !isAnswer(action)); // the episode can end during a call
    this.rejectedActions.push({ ...action, mayHaveRun, reason: error.message });
    this.cancelAction(action);
  }

  /** Submit a turn that a tool has ended. Until then the host runs no further calls from any client. */
  #submitEndedTurn() {
    if (!this.state.tool_ended || this.status !== "waiting" || this.#autoSubmittedTurn === getTurnCount(this.state))
      return;
    this.#autoSubmittedTurn = getTurnCount(this.state);
    this.saved.queue.push(createAnswerAction(this.state, "", false));
    this.#sendNext();
  }

  /** `updateQueue` runs before the `change` event, so that an action is never displayed twice. */
  async #refresh(knownRevision, updateQueue) {
    const progress = await this.#progressClient.fetchProgress(knownRevision);
    if (!episodeCache.has(this.saved.name)) return;
    if (progress?.status === "lost" && this.isOpen) this.saved.status = "lost";
    if (progress && progress.status !== "lost") this.#applyState(progress);
    updateQueue?.();
    if (progress || updateQueue) this.#emitChange();
  }

  #applyState(state) {
    this.state = { ...this.state, ...state, ...(state.result && { transcript: undefined }) };
    const { failure, result, task_id: taskId, transcript } = this.state;
    const status = failure?.failure_kind === "cancelled" && failure.terminal ? "ended" : this.state.status;
    const { turn_seconds_left: turnSeconds, episode_seconds_left: episodeSeconds } = state;
    const seconds = Math.min(turnSeconds ?? Infinity, episodeSeconds ?? Infinity);
    this.deadline =
      turnSeconds != null || seconds <= MAX_DISPLAYED_EPISODE_SECONDS ? Date.now() + seconds * 1000 : null;
    Object.assign(this.saved, { status, taskId, reward: result?.reward });
    this.saved.isUsed = this.isUsed || status !== "waiting" || transcript?.tool_calls?.length > 0;
    // An action sent before a reload is in the final state if the host processed it.
    if (!this.isOpen && !this.#isSending) this.saved.queue = this.saved.queue.filter(({ attempts }) => !attempts);
    this.#save();
    const { id, revision, tool_accesses, ...storedState } = this.state; // omit the token, and `revision` so that a reload fetches the full state
    this.isStored = writePart("state", this.saved.name, storedState);
  }

  #emitChange() {
    if (episodeCache.has(this.saved.name)) this.#save();
    this.dispatchEvent(new Event("change"));
  }
}
