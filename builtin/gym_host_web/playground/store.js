// Recent episodes in `localStorage`, keyed by name. URLs contain the name, never the handle.

import { tryParseJson } from "../shared/json.js";

const PREFIX = `gym-host ${location.pathname} `;
const MAX_STORED_EPISODES = 20;
// Stored separately from `episode`, so that typing does not rewrite them and their size cannot evict the handle.
const LARGE_PARTS = ["state", "row"];

const getStorageKey = (part, name) => `${PREFIX}${part} ${name}`;

export function readPart(part, name) {
  const value = tryParseJson(localStorage.getItem(getStorageKey(part, name)));
  return typeof value === "object" ? value : null;
}

/** Return the stored episodes, newest first. */
export const listStoredEpisodes = () =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(getStorageKey("episode", "")))
    .map((key) => readPart("episode", key.split(" ").at(-1)))
    .filter(Boolean)
    .sort((a, b) => b.openedAt - a.openedAt);

export const deleteEpisode = (name) =>
  ["episode", ...LARGE_PARTS].forEach((part) => localStorage.removeItem(getStorageKey(part, name)));

export const evictOldestEpisodes = () =>
  listStoredEpisodes()
    .slice(MAX_STORED_EPISODES)
    .forEach(({ name }) => deleteEpisode(name));

/** Return whether `value` was stored. If the quota is exceeded, evict `LARGE_PARTS`, oldest first. */
export function writePart(part, name, value) {
  const text = JSON.stringify(value);
  if (trySetItem(getStorageKey(part, name), text)) return true;
  localStorage.removeItem(getStorageKey(part, name)); // do not leave a stale value
  const evictableKeys = listStoredEpisodes().flatMap((episode) =>
    LARGE_PARTS.map((largePart) => getStorageKey(largePart, episode.name)),
  );
  if (text.length > evictableKeys.reduce((size, key) => size + (localStorage.getItem(key)?.length ?? 0), 0))
    return false;
  return evictableKeys.reverse().some((key) => {
    localStorage.removeItem(key);
    return trySetItem(getStorageKey(part, name), text);
  });
}

/** Return a function that stores the fields of `saved` that this tab changed, preserving other tabs' changes. */
export function createChangeWriter(saved) {
  let snapshot = JSON.parse(JSON.stringify(saved));
  return () => {
    const changed = Object.entries(saved).filter(
      ([name, value]) => JSON.stringify(value) !== JSON.stringify(snapshot[name]),
    );
    writePart("episode", saved.name, { ...saved, ...readPart("episode", saved.name), ...Object.fromEntries(changed) });
    snapshot = JSON.parse(JSON.stringify(saved));
  };
}

function trySetItem(key, text) {
  try {
    localStorage.setItem(key, text);
    return true;
  } catch {
    return false;
  }
}
