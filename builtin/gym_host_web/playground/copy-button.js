// A button that copies an element's text.

import { createButton } from "../shared/dom.js";

const FEEDBACK_MS = 2500;

export function createCopyButton(source) {
  const copyText = async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
      element.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(source); // the clipboard API needs HTTPS or localhost
      element.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (element.textContent = "Copy"), FEEDBACK_MS);
  };
  const element = createButton("button.copy", "Copy", copyText, { "aria-live": "polite" });
  return element;
}
