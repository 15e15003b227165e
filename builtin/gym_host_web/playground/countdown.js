// The time that is left until the turn's or the episode's time limit.

import { getElement, setChildren } from "../shared/dom.js";
import { renderBadge } from "../shared/values.js";

const TICK_MS = 250;
const WARNING_SECONDS = 60;
let deadline = null;

/** `nextDeadline` is on the clock of `Date.now()`, or null if there is no limit to show. */
export function showCountdown(nextDeadline) {
  deadline = nextDeadline;
  updateCountdown();
}

function updateCountdown() {
  const element = getElement("countdown");
  if (deadline === null) return setChildren(element);
  const seconds = Math.ceil((deadline - Date.now()) / 1000);
  const text = seconds > 0 ? `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")} left` : "time is up";
  if (element.textContent !== text)
    setChildren(element, renderBadge(text, seconds > WARNING_SECONDS ? "neutral" : "bad"));
}

setInterval(updateCountdown, TICK_MS);
