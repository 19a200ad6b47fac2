// The timeline, the InfiniBand ports, the load balancers and the events.

import { prose } from "./commands.js";
import { byId, el, fill, keyed, row, withAttributes } from "./dom.js";
import { eventList } from "./events.js";
import { isSought } from "./find.js";
import { heatMaps } from "./heatmap.js";
import { nodeLink } from "./navigation.js";
import { fleetTimeline } from "./timeline.js";
import { naturalOrder } from "./words.js";

/** The coordinator sends no more than this many of a node's ports, so there are no more gaps either. */
const MOST_PORTS = 64;

/** @type {OverviewAnswer | undefined} */
let latest;
let showsAllTimelines = false;

/** @param {OverviewAnswer | undefined} answer without one, the last is shown again */
export function showOverview(answer = latest) {
  latest = answer;
  if (!answer) return;
  const { overview, events } = answer;
  fill("timeline", fleetTimeline(overview, showsAllTimelines));
  fill("fabric", overview.fabrics.length ? [fabric(overview)] : []);
  fill("heat-map", heatMaps(overview));
  fill("balancers", overview.balancers.map(balancer));
  fill("events", [eventList(events)]);
}

/**
 * A chip for each port, and a gap for each that the pool expects and the machine lacks.
 * @param {NodeFabric} fabric
 */
export function portChips({ ports, expected }) {
  const chips = ports.map(({ name, rate_gbps, fault }) => {
    const chip = el(`span.port.${fault ? "failed" : "ready"}`, (fault && "✕ ") + name.replace(/^mlx\d_|\/1$/g, ""));
    return withAttributes(chip, { title: `${name} ${fault || `is active at ${rate_gbps} Gb/s`}` });
  });
  const gaps = Array.from({ length: Math.min(expected, MOST_PORTS) - ports.length }, () => el("span.port.gap", "missing"));
  return el("div", ...chips, ...gaps);
}

/** @param {NodeFabric} fabric */
export function portCount({ ports, expected }) {
  return `${ports.filter((port) => !port.fault).length}/${Math.max(expected, ports.length)}`;
}

/** @param {Overview} overview */
function fabric({ fabrics, fabric_count }) {
  const severity = (/** @type {NodeFabric} */ { lack, ports }) => (lack ? 2 : Number(ports.some((port) => port.fault)));
  const shown = fabrics.filter(({ node }) => isSought(node));
  shown.sort((one, other) => severity(other) - severity(one) || naturalOrder(one.node, other.node));
  const rows = shown.map((it) =>
    row(it.node, nodeLink(it.node), portChips(it), el("span.number", portCount(it)), it.lack && el("p.whole.faint", ...prose(it.lack))),
  );
  const more = fabric_count - fabrics.length;
  return el(
    "div.rows",
    ...rows,
    rows.length === 0 && el("p.whole.faint", "No node that matches is among these."),
    more > 0 && el("p.whole.faint", `${more} more are only in their nodes' panels. Those with a fault come first here.`),
  );
}

/** @param {Backend} backend */
function backendState({ serving, not_started }) {
  if (serving === null) return el("span.faint", "not connected");
  if (serving) return el("span.word.ready", "API answers");
  return not_started ? el("span.faint", "not started") : el("span.word.waiting", "no answer");
}

/** @param {Overview["balancers"][number]} balancer */
function balancer({ node, online, backends }) {
  const rows = backends.map((backend) => row(backend.node, nodeLink(backend.node), el("span.faint", backend.address), backendState(backend)));
  const state = online ? (backends.length ? " sends to" : " has no backend yet") : " is not connected";
  const why = backends.some((backend) => backend.not_started) && "The spec has `kubernetes.start: false`, so muster starts no API.";
  return keyed(node, el("div.rows", el("p.whole", nodeLink(node), state), ...rows, why && el("p.whole.faint", ...prose(why))));
}

byId("timeline").addEventListener("click", ({ target }) => {
  if (target !== byId("all-timelines")) return;
  showsAllTimelines = !showsAllTimelines;
  showOverview();
});
