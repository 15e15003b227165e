// The tools that a model was offered.

import { createDisclosure, el } from "../shared/dom.js";
import { truncate } from "../shared/format.js";
import { toArray } from "../shared/json.js";
import { renderJsonDisclosure, renderTextBlock } from "../shared/values.js";

export const renderTools = (title, tools) =>
  toArray(tools).length ? createDisclosure(title, () => el("div.stack", tools.map(renderTool))) : null;

const renderTool = (tool) =>
  el(
    "div",
    el("code.name", truncate(tool?.name ?? tool?.type)),
    typeof tool?.description === "string" && renderTextBlock(tool.description),
    renderJsonDisclosure("Its schema", tool?.parameters ?? tool),
  );
