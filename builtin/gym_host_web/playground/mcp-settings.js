// The episode's MCP settings, ready to paste into a client.

import { sendRequest } from "../shared/api.js";
import { createDisclosure, el } from "../shared/dom.js";
import { withErrorDisplay } from "../shared/page.js";
import { findToolAccess } from "./actions.js";
import { createCopyButton } from "./copy-button.js";

const quoteToml = JSON.stringify; // a JSON string is also a TOML one
let codexSettings = null;

const FORMATS = {
  "JSON (mcpServers)": {
    help: "For Claude Code and most other clients.",
    text: async ({ url, headers }) => JSON.stringify({ mcpServers: { gym: { type: "http", url, headers } } }, null, 2),
  },
  "TOML (Codex)": {
    help: "Add it to ~/.codex/config.toml, and take it out when the episode has ended.",
    async text({ url, headers }) {
      codexSettings ??= await fetchCodexSettings();
      const pairs = Object.entries(headers).map(([name, value]) => `${quoteToml(name)} = ${quoteToml(value)}`);
      return `${codexSettings}url = ${quoteToml(url)}\nhttp_headers = { ${pairs.join(", ")} }\n`;
    },
  },
};

/** Fetch the settings file that the Codex example is tested with. */
async function fetchCodexSettings() {
  const { status, text } = await sendRequest("GET", "ui/codex.toml");
  if (status !== 200)
    throw new Error(`The settings for Codex cannot be read: the host answered with status ${status}.`);
  return text;
}

/** Return null if the episode has no MCP access. */
export function renderMcpSettings(episode) {
  const access = findToolAccess(episode.state, "mcp");
  if (!access) return null;
  return createDisclosure("MCP settings, to let an agent play", () => {
    episode.markUsed();
    return renderSettingsPanel(access.connection);
  });
}

function renderSettingsPanel(connection) {
  const settings = el("pre", { "aria-label": "MCP settings", role: "group", tabindex: 0 });
  const help = el("p.help");
  const updateSettings = withErrorDisplay(async () => {
    const formatName = formatSelect.value;
    settings.textContent = "";
    help.textContent = FORMATS[formatName].help;
    const text = await FORMATS[formatName].text(connection);
    if (formatName === formatSelect.value) settings.textContent = text;
  });
  const options = Object.keys(FORMATS).map((name) => el("option", name));
  const formatSelect = el("select", { "aria-label": "Format", onchange: updateSettings }, options);
  updateSettings();
  return el(
    "div.stack",
    el(
      "p.help",
      "Give an MCP client these settings and the prompt. Its calls appear here. Then press Send to get the reward.",
    ),
    el("div.row", formatSelect, createCopyButton(settings)),
    settings,
    help,
  );
}
