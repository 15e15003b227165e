// Each transcript pane's expanded sections and scroll position, persisted across reloads.

const STORAGE_KEY = `gym-host places ${location.pathname}`;
const MAX_STORED_STATES = 50;
const paneStates = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? []);
const pendingRestores = new WeakMap();

addEventListener("pagehide", () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...paneStates])));

const findToggles = (pane) => [...pane.querySelectorAll("summary, button.more")];

/** Replay and record the toggle clicks of `pane`, and record its scroll position. `key` identifies its content. */
export function trackPaneState(key, pane) {
  const state = paneStates.get(key) ?? { clicks: [], top: 0 };
  paneStates.delete(key);
  paneStates.set(key, state);
  if (paneStates.size > MAX_STORED_STATES) paneStates.delete(paneStates.keys().next().value);
  for (const index of state.clicks) findToggles(pane)[index]?.click();
  const recordClick = ({ target }) => {
    const index = findToggles(pane).indexOf(target.closest("summary, button.more"));
    if (index !== -1) state.clicks.push(index);
  };
  pane.addEventListener("click", recordClick, { capture: true });
  pane.addEventListener("scroll", () => pane.checkVisibility() && (state.top = pane.scrollTop));
  pendingRestores.set(pane, state);
  return pane;
}

/** Restore the scroll positions of new panes, once they are visible and their images are decoded.
 * A pane without a position scrolls to the range `firstMatch`, if there is one. */
export async function restoreScrollPositions(parent, firstMatch) {
  for (const pane of parent.querySelectorAll(".pane")) {
    if (!pendingRestores.has(pane) || !pane.checkVisibility()) continue;
    const { top } = pendingRestores.get(pane);
    pendingRestores.delete(pane);
    if (top) await Promise.allSettled([...pane.querySelectorAll("img")].map((image) => image.decode()));
    const matchOffset = firstMatch ? firstMatch.getBoundingClientRect().top - pane.getBoundingClientRect().top : 0;
    pane.scrollTop = top || matchOffset - pane.clientHeight / 2;
  }
}
