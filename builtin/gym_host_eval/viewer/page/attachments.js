// The files that an episode attached, such as the agent's patch.

import { createDisclosure, el } from "../shared/dom.js";
import { pluralize, truncate } from "../shared/format.js";
import { isObject, toArray } from "../shared/json.js";
import { renderCodeBlock } from "../shared/values.js";
import { renderDiff } from "./diff.js";
import { getRunJson } from "./run.js";

const MAX_EXPANDED_PATCH_BYTES = 100_000;
const MAX_UNGROUPED_FILES = 5;
const IMAGE_EXTENSION = /\.(png|jpe?g|gif|webp)$/i;

const isPatch = ({ name }) => /\.(patch|diff)$/.test(name);

/** Return the elements for the rollout's `patch` and its other `files`. `rolloutParams` identify it in a request. */
export async function renderAttachments(rollout, rolloutParams) {
  const entries = toArray(rollout.attached_files).filter(isObject);
  const fetchContent = (entry) =>
    getRunJson("v1/attachment", { ...rolloutParams, index: entries.indexOf(entry) }).then(
      (content) => renderContent(entry, content),
      (error) => el("p.quiet", error.message),
    );
  const renderEntry = (entry, loadedContent) => {
    const loadContent = () => {
      const container = el("div", el("p.quiet", "Loading…"));
      fetchContent(entry).then((content) => container.replaceChildren(content));
      return container;
    };
    const attributes = { class: "attachment", open: Boolean(loadedContent) };
    return createDisclosure(renderTitle(entry), () => loadedContent || loadContent(), attributes);
  };
  const patch = entries.findLast(({ name }) => name === "changes.patch") ?? entries.find(isPatch);
  const others = entries.filter((entry) => entry !== patch);
  const renderOthers = () => others.map((entry) => renderEntry(entry));
  return {
    patch: patch && renderEntry(patch, patch.size <= MAX_EXPANDED_PATCH_BYTES && (await fetchContent(patch))),
    files:
      others.length > MAX_UNGROUPED_FILES
        ? createDisclosure(pluralize(others.length, "attached file"), () => el("div.stack.files", renderOthers()))
        : renderOthers(),
  };
}

function renderTitle({ name, size, redacted }) {
  const details = [pluralize(Number(size) || 0, "byte"), redacted && "secrets redacted"];
  return [el("strong", truncate(String(name))), el("span.quiet", ` · ${details.filter(Boolean).join(" · ")}`)];
}

function renderContent(entry, content) {
  return el("div.stack", renderPreview(entry, content), el("div", renderDownloadButton(String(entry.name), content)));
}

function renderPreview(entry, { text, base64 }) {
  if (text !== undefined) return isPatch(entry) ? renderDiff(text) : renderCodeBlock(text);
  const extension = IMAGE_EXTENSION.exec(entry.name)?.[1];
  if (!extension) return el("p.quiet", "A binary file.");
  return el("img", { src: `data:image/${extension};base64,${base64}`, alt: truncate(entry.name) });
}

function renderDownloadButton(name, { text, base64 }) {
  const button = el("button", { type: "button" }, "Download");
  button.addEventListener("click", () => {
    const data = text ?? Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    const url = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
    el("a", { href: url, download: name.split("/").at(-1) }).click();
    URL.revokeObjectURL(url);
  });
  return button;
}
