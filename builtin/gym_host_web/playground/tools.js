// The episode's tools, each with a form generated from its schema and a raw JSON mode.

import { createDisclosure, el, submitOnControlEnter } from "../shared/dom.js";
import { isObject } from "../shared/json.js";
import { getProperties, resolveSchema } from "../shared/schema.js";
import { renderJsonDisclosure, renderTextBlock } from "../shared/values.js";
import { createArgumentFields, getChildDraft } from "./fields.js";
import { bindDraft } from "./inputs.js";

const MIN_TOOLS_FOR_FILTER = 12;

export function renderToolList(tools, episode) {
  if (!tools.length) return el("p.quiet", "This episode has no tools. Send your answer to get the reward.");
  const { drafts } = episode.saved;
  const entries = tools.map((tool) => {
    const summary = [el("code.name", String(tool.name)), el("span.quiet.clipped", String(tool.description ?? ""))];
    const open = tool.name === (drafts.tool ?? tools[0].name);
    return createDisclosure(summary, () => renderToolForm(tool, episode), { class: "tool", name: "tool", open });
  });
  const oninput = ({ target }) => {
    const query = target.value.trim().toLowerCase();
    for (const entry of entries) entry.hidden = !entry.firstChild.textContent.toLowerCase().includes(query);
  };
  const filter = el("input", { type: "search", placeholder: "Find a tool", "aria-label": "Find a tool", oninput });
  return [tools.length >= MIN_TOOLS_FOR_FILTER && filter, entries];
}

function renderToolForm(tool, episode) {
  const { drafts } = episode.saved;
  const draft = getChildDraft(drafts, tool.name);
  const schema = isObject(tool.parameters) ? tool.parameters : {};
  const fields = createArgumentFields(schema, getChildDraft(draft, "fields"));
  const jsonInput = bindDraft(
    el("textarea", { rows: 4, spellcheck: "false", "aria-label": "Arguments as JSON" }, "{}"),
    draft,
  );
  const jsonCheckbox = bindDraft(el("input", { type: "checkbox", checked: needsRawJson(schema) }), draft, "checked");
  const showMode = () => {
    jsonInput.hidden = !jsonCheckbox.checked;
    fields.element.hidden = jsonCheckbox.checked;
  };
  jsonCheckbox.addEventListener("change", () => {
    const text = JSON.stringify(fields.read([]), null, 2);
    // Edited JSON stays until the form changes.
    if (jsonCheckbox.checked && text !== (draft.copied ?? "{}")) jsonInput.value = draft.value = draft.copied = text;
    showMode();
  });
  const saveDraft = () => {
    drafts.tool = tool.name;
    episode.markUsed();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const errors = [];
    const text = jsonCheckbox.checked ? jsonInput.value : JSON.stringify(fields.read(errors));
    drafts.tool = tool.name;
    if (errors.length) showValidationErrors(errors);
    else episode.callTool(tool.name, text);
  };
  showMode();
  return submitOnControlEnter(
    el(
      "form.stack",
      { onsubmit, oninput: saveDraft, onchange: saveDraft, "aria-label": tool.name },
      tool.description ? renderTextBlock(String(tool.description), "div.text.help") : null,
      fields.element,
      jsonInput,
      el(
        "div.row",
        el("button.primary", "Call"),
        el("span.help.shortcut", "Ctrl+Enter"),
        el("label.check", jsonCheckbox, "Raw JSON"),
      ),
      renderJsonDisclosure("Schema", schema),
    ),
  );
}

/** Show each error under its field, and scroll to the first. */
function showValidationErrors(errors) {
  for (const { show } of errors) show();
  const [{ control }] = errors;
  control.focus({ preventScroll: true });
  control.scrollIntoView({ block: "center" });
}

/** Whether the tool accepts arguments but its schema declares no properties. */
function needsRawJson(schema) {
  const shape = resolveSchema(schema, schema);
  const allowsUndeclared = shape.kind === "union" || shape.additionalProperties || shape.patternProperties;
  return Boolean(allowsUndeclared) && getProperties(shape).length === 0;
}
