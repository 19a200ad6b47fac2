// Commands that a click copies, on their own and in sentences.

import { byId, el, keyed, withAttributes } from "./dom.js";

/** A sentence may quote a node, so only a plain command of muster's is offered for copying. */
const PLAIN_COMMAND = /^muster(-agent)?( [\w.,:=@/-]+)+$/;
const NOTE_MS = 2500;

let noteTimer = 0;

/** @param {string} command */
function copyButton(command) {
  const button = el("button.command", el("code", command));
  return keyed(command, withAttributes(button, { title: "Copy", "aria-label": `Copy ${command}` }));
}

/**
 * The coordinator's advice. What follows "  # " in it is a remark, which is shown and not copied.
 * @param {string} advice
 */
export function commandLine(advice) {
  const [command, remark] = advice.split("  # ");
  return el("p", copyButton(command), remark && el("span.faint", ` ${remark}`));
}

/**
 * Shows what the text has between backticks as code.
 * @param {string} text
 * @returns {Child[]}
 */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => {
    if (index % 2 === 0) return part;
    return PLAIN_COMMAND.test(part) ? copyButton(part) : el("code", part);
  });
}

/** @param {Element} button */
async function copy(button) {
  try {
    await navigator.clipboard.writeText(button.textContent ?? "");
    return "Copied";
  } catch {
    // A browser may refuse, as when a tunnel serves the page under a name other than localhost.
    getSelection()?.selectAllChildren(button);
    return document.execCommand("copy") ? "Copied" : "The browser refuses to copy, so the command is selected";
  }
}

document.addEventListener("click", async ({ target }) => {
  const button = target instanceof Element && target.closest("button.command");
  if (!button) return;
  byId("note").textContent = await copy(button);
  clearTimeout(noteTimer);
  noteTimer = setTimeout(() => byId("note").replaceChildren(), NOTE_MS);
});
