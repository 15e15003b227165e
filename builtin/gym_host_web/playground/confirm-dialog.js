// The confirmation dialog for destructive actions.

import { createButton, el } from "../shared/dom.js";

/** Resolve to the chosen label, or to null on cancel. The last of `choices` is styled as destructive. */
export const showConfirmDialog = (title, text, choices) =>
  new Promise((resolve) => {
    const close = (choice) => {
      dialog.close();
      dialog.remove();
      resolve(choice);
    };
    const createChoiceButton = (label) =>
      createButton(label === choices.at(-1) ? "button.danger" : "button", label, () => close(label));
    const buttons = el(
      "div.row.choices",
      createButton("button", "Cancel", () => close(null)),
      choices.map(createChoiceButton),
    );
    const dialog = el(
      "dialog",
      { "aria-label": title, onclose: () => close(null) },
      el("div.stack", el("h2", title), el("p.quiet", text), buttons),
    );
    document.body.append(dialog);
    dialog.showModal();
  });
