// Renders an episode's status as a badge, and as a notice for connection and storage errors.

import { el } from "../shared/dom.js";
import { renderBadge } from "../shared/values.js";

const BADGES = {
  connecting: ["connecting", "neutral"],
  unreachable: ["no connection", "bad"],
  waiting: ["your turn", "mixed"],
  working: ["working", "neutral"],
  finished: ["finished", "neutral"],
  failed: ["failed", "bad"],
  ended: ["ended", "neutral"],
  lost: ["lost", "bad"],
};
const NOTICES = {
  unreachable: [
    "The host does not answer.",
    "This is the episode as it last was. The page keeps trying, and keeps what you send until then.",
  ],
  lost: [
    "The host no longer has this episode.",
    "It was restarted, or the episode ended while this page was away. Start again to play the task anew: your drafts are kept.",
  ],
  unavailable: ["The transcript is gone.", "The browser had no room for it, and the host no longer keeps it."],
  notStored: [
    "The transcript is too large for the browser to keep.",
    "A reload shows it only for as long as the host has it.",
  ],
};

function getDisplayStatus({ isOpen, connectionStatus, status, saved }) {
  if (isOpen && connectionStatus !== "connected") return connectionStatus;
  return isOpen && saved.queue.length ? "working" : status;
}

export const renderStatusBadge = (episode) => renderBadge(...BADGES[getDisplayStatus(episode)]);

export function renderStatusNotice(episode) {
  const { isOpen, isStored, connectionStatus, state } = episode;
  const storageNoticeKey = isOpen
    ? null
    : !isStored
      ? "notStored"
      : !state.status && connectionStatus === "connected" && "unavailable";
  const notice = NOTICES[getDisplayStatus(episode)] ?? NOTICES[storageNoticeKey];
  return notice && el("p.notice", el("strong", notice[0]), " ", notice[1]);
}
