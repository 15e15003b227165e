// DOM helpers. Strings become text nodes, so model and tool output is never parsed as HTML.

let lastId = 0;

export const getElement = (id) => document.getElementById(id);
export const generateId = () => `id-${++lastId}`;

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** `el("button.primary", {onclick}, "Go")`. The attributes are optional; null and false children are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  return element;
}

export const createButton = (selector, label, onclick, attributes = {}) =>
  el(selector, { type: "button", onclick, ...attributes }, label);

/** Create a `<details>` that calls `renderContent` when it is first opened. */
export function createDisclosure(summary, renderContent, attributes = {}) {
  const details = el("details", attributes, el("summary", summary));
  const renderOnce = () => details.children.length === 1 && details.append(...flattenChildren([renderContent()]));
  details.firstChild.addEventListener("click", renderOnce); // before `toggle`, which comes a frame late
  details.addEventListener("toggle", renderOnce);
  if (attributes.open) renderOnce();
  return details;
}

/** Submit the form on Ctrl+Enter or ⌘+Enter, since Enter makes a new line. */
export function submitOnControlEnter(form) {
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  return form;
}
