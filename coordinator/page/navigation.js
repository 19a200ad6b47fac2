// Which node is open, where the focus goes, and how far the page is scrolled. The address names the
// open node after its "#".

import { byId, el, keyed, withAttributes } from "./dom.js";

const SCROLL_KEY = `scroll ${location.pathname}`;
/** On such a screen the panel covers the page. The style sheet has the same width. */
const narrow = matchMedia("(max-width: 900px)");

/** The node whose panel is open, or an empty string. */
export let chosen = "";
/** @type {(name: string) => void} */
let onChoice = () => {};
/** @type {HTMLElement | null} The element that gets the focus back when the panel closes. */
let opener = null;
let isScrollRestored = false;

/**
 * @param {string} name
 * @param {string} [tag]
 * @param {...Child} children
 */
export function nodeLink(name, tag = "a.name", ...children) {
  const link = children.length ? el(tag, ...children) : el(tag, name);
  return keyed(name, withAttributes(link, { href: `#${encodeURIComponent(name)}` }));
}

/** @param {string} hash */
function nameIn(hash) {
  try {
    return decodeURIComponent(hash.slice(1));
  } catch {
    return hash.slice(1);
  }
}

/**
 * An empty name closes the panel.
 * @param {string} name
 * @param {Element | null} [from]
 */
export function openNode(name, from = document.activeElement) {
  if (from instanceof HTMLElement && byId("page").contains(from)) opener = from;
  // Setting `location.hash` would scroll the page.
  if (name !== chosen) history.pushState(null, "", name ? `#${encodeURIComponent(name)}` : location.pathname);
  followAddress();
  if (name) byId("node-name").focus({ preventScroll: true });
}

function followAddress() {
  const name = nameIn(location.hash);
  if (name === chosen) return;
  chosen = name;
  keepingPlace(() => {
    byId("node").hidden = !name;
    coverPage();
  });
  onChoice(name);
  const fallback = byId("sections");
  (name ? byId("node-name") : opener?.isConnected ? opener : fallback).focus({ preventScroll: true });
}

/** What the panel covers is out of the keyboard's reach too. */
function coverPage() {
  byId("page").inert = Boolean(chosen) && narrow.matches;
}

/**
 * The panel takes width from the page, whose lines then wrap anew. What the reader looks at stays put.
 * @param {() => void} change
 */
function keepingPlace(change) {
  const isInView = (/** @type {Element} */ element) => {
    const { top, bottom } = element.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  };
  const anchor = [...(opener ? [opener] : []), ...document.querySelectorAll("#page section")].find(isInView);
  const before = anchor?.getBoundingClientRect().top ?? 0;
  const wasAtTop = scrollY === 0;
  change();
  if (anchor && !wasAtTop) scrollBy(0, anchor.getBoundingClientRect().top - before);
}

/** Call this once the page has its content. The browser would try it while the page is still empty. */
export function restoreScroll() {
  if (isScrollRestored) return;
  isScrollRestored = true;
  try {
    const saved = Number(sessionStorage.getItem(SCROLL_KEY));
    if (saved && scrollY === 0) scrollTo(0, saved);
  } catch {
    // The browser forbids storage, so the page begins at its top.
  }
}

/** @param {(name: string) => void} listener is told of each newly chosen node, and of none */
export function startNavigation(listener) {
  onChoice = listener;
  history.scrollRestoration = "manual";
  addEventListener("pagehide", () => {
    if (isScrollRestored) sessionStorage.setItem(SCROLL_KEY, String(scrollY));
  });
  addEventListener("hashchange", followAddress);
  narrow.addEventListener("change", coverPage);
  byId("node-close").addEventListener("click", () => openNode(""));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !chosen) return;
    event.preventDefault();
    openNode("");
  });
  document.addEventListener("click", (event) => {
    const link = event.target instanceof Element && event.target.closest("a[href^='#']");
    const wantsNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
    if (!(link instanceof HTMLAnchorElement) || wantsNewTab) return;
    event.preventDefault();
    openNode(nameIn(link.hash), link);
  });
  followAddress();
}
