// The form that ends the turn. Its text is stored as the episode's draft.

import { getElement, submitOnControlEnter } from "../shared/dom.js";
import { isAnswer } from "./actions.js";

const [form, textArea] = [getElement("turn"), getElement("answer")];
let episode = null;

/** A queued answer disables the form, so the next turn cannot be answered before it is displayed. */
const hasQueuedAnswer = () => episode.saved.queue.some(isAnswer);

export function showAnswerForm(currentEpisode) {
  episode = currentEpisode;
  const draft = episode.saved.drafts.answer ?? "";
  if (textArea.value !== draft) textArea.value = draft;
  form.hidden = !episode.isOpen && !draft;
  textArea.readOnly = !episode.isOpen;
  for (const button of form.querySelectorAll("button")) button.ariaDisabled = !episode.isOpen || hasQueuedAnswer();
}

textArea.addEventListener("input", () => {
  episode.saved.drafts.answer = textArea.value;
  episode.markUsed();
});

submitOnControlEnter(form).addEventListener("submit", (event) => {
  event.preventDefault();
  const text = textArea.value;
  // Only a button submits an empty answer, so that a second Ctrl+Enter does not end the next turn.
  if (!episode.isOpen || hasQueuedAnswer() || (!text && !event.submitter)) return;
  episode.saved.drafts.answer = "";
  episode.answer(text, event.submitter?.id === "stop");
});
