// Builds and updates elements. Strings only ever become text nodes, so nothing that a node says can be markup.

/**
 * @param {string} tag such as "p" or "span.word.failed"
 * @param {...Child} children
 */
export function el(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flatMap((child) => (child ? [child] : [])));
  return element;
}

/**
 * @param {HTMLElement} element
 * @param {Record<string, string>} attributes
 */
export function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/**
 * An element with a key stays the same element from one update to the next, wherever it moves in its list.
 * @param {string} key
 * @param {HTMLElement} element
 */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/**
 * One row of a `div.rows`.
 * @param {string} key
 * @param {...Child} cells
 */
export function row(key, ...cells) {
  return keyed(key, el("div.row", ...cells));
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Changes only what differs, so that the focus, a selection and a click that is under way all last.
 * A section with nothing in it is hidden.
 * @param {string} id
 * @param {Child[]} children
 */
export function fill(id, children) {
  const place = byId(id);
  const focused = document.activeElement;
  const hadFocus = place.contains(focused);
  updateChildren(place, el("div", ...children));
  if (place.parentElement?.matches("section")) place.parentElement.hidden = !place.hasChildNodes();
  if (hadFocus && focused instanceof HTMLElement && document.activeElement !== focused) {
    // An element that moves loses the focus. If it has gone, the Tab key goes on from its list.
    if (!focused.isConnected) place.tabIndex = -1;
    (focused.isConnected ? focused : place).focus({ preventScroll: true });
  }
}

/**
 * Only nodes of one identity can be changed into each other.
 * @param {Node} node
 */
function identity(node) {
  return node instanceof HTMLElement ? `${node.tagName} ${node.dataset.key ?? ""}` : node.nodeName;
}

/**
 * @param {Element} present
 * @param {Element} wanted
 */
function updateChildren(present, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of present.childNodes) {
    const alike = unused.get(identity(node)) ?? [];
    alike.push(node);
    unused.set(identity(node), alike);
  }
  const children = [...wanted.childNodes].map((node) => {
    const old = unused.get(identity(node))?.shift();
    if (old) update(old, node);
    return old ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = present.firstChild;
  for (const child of children) {
    if (child === next) next = child.nextSibling;
    else present.insertBefore(child, next);
  }
}

/**
 * @param {Node} present
 * @param {Node} wanted
 */
function update(present, wanted) {
  if (present.isEqualNode(wanted)) return;
  if (!(present instanceof HTMLElement && wanted instanceof HTMLElement)) {
    present.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of present.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    // The content security policy forbids the attribute, and allows the property.
    if (name === "style") present.style.cssText = value;
    else if (present.getAttribute(name) !== value) present.setAttribute(name, value);
  }
  updateChildren(present, wanted);
}
