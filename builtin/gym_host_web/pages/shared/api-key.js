// The API key, which the user enters and `sessionStorage` holds.

import { el } from "./dom.js";

const STORAGE_KEY = "gym-host key";
let pendingPrompt = null;

export const getApiKey = () => sessionStorage.getItem(STORAGE_KEY);

/** Resolve once a key is stored. Concurrent callers share one dialog. */
export function promptForApiKey({ wasRejected }) {
  pendingPrompt ??= new Promise((resolve) => {
    const input = el("input", {
      type: "password",
      required: true,
      autocomplete: "off",
      pattern: "\\s*[ -~]*[!-~]\\s*",
      title: "A key has only ASCII characters.",
    });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORAGE_KEY, input.value.trim());
      dialog.remove();
      pendingPrompt = null;
      resolve();
    };
    const dialog = el(
      "dialog",
      { "aria-label": "This server needs its key", onclose: () => dialog.isConnected && dialog.showModal() },
      el(
        "form.stack",
        { onsubmit },
        el("h2", "This server needs its key"),
        el("p.quiet", "Enter the value of ", el("code", "GYM_HOST_API_KEY"), ". It is kept until this tab is closed."),
        wasRejected && el("p.problem", { role: "alert" }, "That key was refused."),
        el("label.field", "API key", input),
        el("button.primary", "Continue"),
      ),
    );
    document.body.append(dialog);
    dialog.showModal();
  });
  return pendingPrompt;
}
