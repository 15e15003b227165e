// Pagination controls.

import { createButton, el } from "./dom.js";
import { formatCount } from "./format.js";

/** Append the controls to `element`. Return a function that updates them from `(offset, total)`. */
export function createPager(element, pageSize, onNavigate) {
  let current = { offset: 0, total: 0 };
  const isInRange = (offset) => offset >= 0 && offset < current.total;
  const createPageButton = (label, ariaLabel, delta) =>
    createButton("button", label, () => isInRange(current.offset + delta) && onNavigate(current.offset + delta), {
      "aria-label": ariaLabel,
    });
  const [previous, next] = [
    createPageButton("‹", "Previous page", -pageSize),
    createPageButton("›", "Next page", pageSize),
  ];
  const rangeLabel = el("span.quiet", { role: "status" });
  element.append(rangeLabel, previous, next);
  return (offset, total) => {
    current = { offset, total };
    rangeLabel.textContent = total
      ? `${formatCount(offset + 1)}–${formatCount(Math.min(offset + pageSize, total))} of ${formatCount(total)}`
      : "";
    previous.ariaDisabled = !isInRange(offset - pageSize); // `disabled` would remove the keyboard focus
    next.ariaDisabled = !isInRange(offset + pageSize);
    previous.hidden = next.hidden = total <= pageSize;
  };
}
