// The box that finds nodes by name or address, and narrows the page's lists to them.

import { byId, fill } from "./dom.js";
import { nodeLink, openNode } from "./navigation.js";
import { naturalOrder } from "./words.js";

const MATCHES_SHOWN = 12;

const box = /** @type {HTMLInputElement} */ (byId("find"));
/** @type {NodeStatus[]} */
let everyNode = [];
/** @type {Set<string> | null} The names that match, the best first. It is null while the box is empty. */
let matches = null;

/** @param {string} name */
export function isSought(name) {
  return matches?.has(name) ?? true;
}

export function isFinding() {
  return matches !== null;
}

/**
 * Addresses count only if no name matches, since nearly every address has any one digit.
 * @param {string} sought
 */
function search(sought) {
  const named = everyNode.filter((node) => node.name.includes(sought));
  const found = named.length ? named : everyNode.filter((node) => node.address.includes(sought));
  const rank = (/** @type {NodeStatus} */ { name, address }) => {
    if (name === sought || address === sought) return 0;
    return name.split(/[.-]/).includes(sought) ? 1 : 2;
  };
  const ranked = found.map((node) => ({ name: node.name, rank: rank(node) }));
  ranked.sort((one, other) => one.rank - other.rank || naturalOrder(one.name, other.name));
  return new Set(ranked.map(({ name }) => name));
}

/** @param {NodeStatus[]} nodes */
export function findAmong(nodes) {
  everyNode = nodes;
  const sought = box.value.trim().toLowerCase();
  matches = sought ? search(sought) : null;
  const names = [...(matches ?? [])];
  const more = names.length - MATCHES_SHOWN;
  fill("found", [
    matches?.size === 0 && `No node has "${sought}" in its name or address.`,
    ...names.slice(0, MATCHES_SHOWN).map((name) => nodeLink(name)),
    more > 0 && `and ${more} more`,
  ]);
}

/** @param {() => void} onChange */
export function startFind(onChange) {
  box.addEventListener("input", () => {
    findAmong(everyNode);
    onChange();
  });
  box.addEventListener("keydown", (event) => {
    const [best] = matches ?? [];
    if (event.key === "Enter" && best) openNode(best);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === box || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    box.focus();
  });
}
