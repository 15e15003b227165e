// Suppresses the repeated events of a double click or a held Enter key.

const REPEATABLE_SELECTOR = ".pager button, button.add";

function suppressEvent(event) {
  event.preventDefault();
  event.stopPropagation();
}

export function suppressRepeatedEvents() {
  const onClick = (event) => {
    const button = event.target.closest("button");
    if (event.detail > 1 && button && !button.matches(REPEATABLE_SELECTOR)) suppressEvent(event);
  };
  const onKey = (event) => {
    const addsLine = event.target.matches("textarea") && !event.ctrlKey && !event.metaKey;
    if (event.repeat && event.key === "Enter" && !addsLine && !event.target.matches(REPEATABLE_SELECTOR))
      suppressEvent(event);
  };
  document.addEventListener("click", onClick, { capture: true });
  document.addEventListener("keydown", onKey, { capture: true });
}
