// Every node at a glance. A small pool has a tile for each node. A large one has a square for each
// on a canvas, so that ten thousand cost no more elements than six.

import { byId, el, fill, keyed, withAttributes } from "./dom.js";
import { isFinding, isSought } from "./find.js";
import { nodeLink, openNode } from "./navigation.js";
import { naturalOrder } from "./words.js";

/** Each kind is a class and a colour of the style sheet. These are its words in the legend. */
const KINDS = new Map([
  ["ready", "done"],
  ["applying", "applying"],
  ["waiting", "waiting"],
  ["pending", "pending"],
  ["maintenance", "in maintenance"],
  ["failed", "failed"],
  ["absent", "never called"],
]);
const MOST_TILES = 60;

/** @type {Map<string, PoolView>} */
const views = new Map();

/** @param {NodeStatus | undefined} node */
export function kindOf(node) {
  if (!node) return "absent";
  if (node.cause === "maintenance") return "maintenance";
  if (node.phase === "configured" || node.phase === "ready") return node.done ? "ready" : "waiting";
  return node.phase === "removing" ? "applying" : node.phase;
}

/** @param {NodeStatus} node */
export function stateOf(node) {
  return node.cause === "offline" || node.cause === "maintenance" ? node.cause : node.phase;
}

/** @param {NodeStatus | undefined} node */
function isDimmed(node) {
  return node ? !isSought(node.name) : isFinding();
}

/** @param {NodeStatus | undefined} node */
function tile(node) {
  const classes = `tile.${kindOf(node)}${isDimmed(node) ? ".dimmed" : ""}`;
  if (!node) return el(`span.${classes}`, "never called");
  const link = nodeLink(node.name, `a.${classes}`, el("b", node.name), el("span", stateOf(node)));
  return withAttributes(link, { title: `${node.name}: ${node.summary || node.phase}` });
}

class PoolView {
  /** @type {NodeStatus[]} */
  nodes = [];
  places = 0;
  side = 1;
  columns = 1;
  /** The index of the square that the arrow keys have come to. */
  cursor = 0;
  label = el("div");
  tiles = el("div.tiles");
  /** @type {HTMLCanvasElement | null} */
  canvas = null;
  caption = withAttributes(el("p.faint.caption"), { role: "status" });
  body = el("div", this.tiles, this.caption);
  element = el("div.pool", this.label, this.body);

  /** @param {string} name */
  constructor(name) {
    // No node's name has a colon, so no address of a node leads to these.
    this.label.id = `pool:${name}`;
    this.tiles.id = `tiles:${name}`;
    new ResizeObserver(() => requestAnimationFrame(() => this.paint())).observe(this.body);
  }

  /**
   * @param {PoolStatus} pool
   * @param {NodeStatus[]} nodes
   */
  update(pool, nodes) {
    this.nodes = nodes.sort((one, other) => naturalOrder(one.name, other.name));
    this.places = Math.max(nodes.length, pool.expected);
    fill(this.label.id, [el("b", pool.name), ` ${pool.ready}/${pool.expected}`, el("p.faint", pool.roles.join(", "))]);
    if (this.places <= MOST_TILES) {
      this.canvas?.remove();
      this.canvas = null;
    } else {
      this.canvas ??= this.addCanvas();
      const keys = "The arrow keys choose a node, and Enter opens it.";
      this.canvas.setAttribute("aria-label", `Pool ${pool.name}: ${pool.ready} of ${pool.expected} done. ${keys}`);
    }
  }

  addCanvas() {
    const canvas = document.createElement("canvas");
    withAttributes(canvas, { role: "application", tabindex: "0" });
    canvas.addEventListener("click", (event) => {
      const index = this.indexAt(event);
      if (!this.nodes[index]) return;
      this.cursor = index;
      openNode(this.nodes[index].name, canvas);
    });
    canvas.addEventListener("mousemove", (event) => {
      const node = this.nodes[this.indexAt(event)];
      canvas.title = node ? `${node.name}: ${node.summary || node.phase}` : "";
    });
    canvas.addEventListener("keydown", (event) => this.takeKey(event));
    canvas.addEventListener("focus", () => this.paint());
    canvas.addEventListener("blur", () => this.paint());
    this.body.prepend(canvas);
    return canvas;
  }

  /** @param {MouseEvent} event */
  indexAt({ offsetX, offsetY }) {
    const column = Math.floor(offsetX / this.side);
    return column < this.columns ? Math.floor(offsetY / this.side) * this.columns + column : -1;
  }

  /** @param {KeyboardEvent} event */
  takeKey(event) {
    const node = this.nodes[this.cursor];
    if (event.key === "Enter" && node) openNode(node.name);
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -this.columns, ArrowDown: this.columns }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.cursor = Math.max(0, Math.min(this.nodes.length - 1, this.cursor + step));
    this.paint();
  }

  draw() {
    const count = this.canvas ? 0 : this.places;
    fill(this.tiles.id, Array.from({ length: count }, (_, index) => tile(this.nodes[index])));
    this.paint();
  }

  paint() {
    const { canvas } = this;
    const current = canvas?.matches(":focus-visible") ? this.nodes[this.cursor] : undefined;
    const caption = current ? `${current.name}: ${current.summary || current.phase}` : "";
    if (this.caption.textContent !== caption) this.caption.textContent = caption;
    const pen = canvas?.getContext("2d");
    if (!canvas || !pen) return;

    const side = this.places > 2000 ? 7 : this.places > 400 ? 11 : 18;
    const filled = side - (side > 7 ? 2 : 1);
    const room = canvas.clientWidth;
    const columns = Math.max(1, Math.floor(room / side));
    const height = Math.ceil(this.places / columns) * side;
    this.side = side;
    this.columns = columns;
    canvas.style.height = `${height}px`;
    canvas.width = room * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);

    const style = getComputedStyle(document.documentElement);
    const colours = Object.fromEntries([...KINDS.keys(), "text"].map((kind) => [kind, style.getPropertyValue(`--${kind}`)]));
    for (let index = 0; index < this.places; index++) {
      const node = this.nodes[index];
      const isCurrent = current && node === current;
      pen.globalAlpha = isDimmed(node) && !isCurrent ? 0.15 : 1;
      pen.fillStyle = colours[isCurrent ? "text" : kindOf(node)];
      pen.fillRect((index % columns) * side, Math.floor(index / columns) * side, filled, filled);
    }
  }
}

/** @param {Status} status */
export function showFleet({ pools, nodes }) {
  // A machine may ask for a pool that the spec lacks, or call before there is a spec.
  const others = [...new Set(nodes.map((node) => node.pool))].filter((name) => !pools.some((pool) => pool.name === name));
  const allPools = [...pools, ...others.map((name) => ({ name, roles: ["not in the spec"], expected: 0, ready: 0 }))];
  const names = allPools.map((pool) => pool.name);
  if (JSON.stringify(names) !== JSON.stringify([...views.keys()])) {
    views.clear();
    for (const name of names) views.set(name, new PoolView(name));
    byId("fleet").replaceChildren(...[...views.values()].map((view) => view.element));
  }
  for (const pool of allPools) views.get(pool.name)?.update(pool, nodes.filter((node) => node.pool === pool.name));

  const absent = [...views.values()].reduce((sum, view) => sum + view.places - view.nodes.length, 0);
  const keys = [...KINDS].map(([kind, words]) => {
    const count = kind === "absent" ? absent : nodes.filter((node) => kindOf(node) === kind).length;
    return count > 0 && keyed(kind, el(`span.key.${kind}`, `${count} ${words}`));
  });
  fill("legend", keys);
  drawFleet();
}

export function drawFleet() {
  for (const view of views.values()) view.draw();
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFleet);
