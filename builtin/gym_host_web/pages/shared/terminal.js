// Converts a program's output to the text that a terminal would show.

// CSI sequences such as colours, OSC sequences such as titles and links, and other escape sequences.
const ESCAPE_SEQUENCE = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;

/** Remove escape sequences, apply backspaces, and keep the last state of each line that `\r` redraws. */
export function cleanTerminalText(text) {
  if (!/[\x1b\x08]|\r(?!\n)/.test(text)) return text;
  const getLastState = (line) => line.split("\r").findLast((state) => state.trim()) ?? "";
  return text.replace(ESCAPE_SEQUENCE, "").split("\n").map(getLastState).map(applyBackspaces).join("\n");
}

function applyBackspaces(line) {
  if (!line.includes("\b")) return line;
  const characters = [];
  for (const character of line) {
    if (character === "\b") characters.pop();
    else characters.push(character);
  }
  return characters.join("");
}
