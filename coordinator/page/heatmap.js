// The results of the fabric tests, as a map of nodes by rail.

import { prose } from "./commands.js";
import { el, keyed, withAttributes } from "./dom.js";
import { isSought } from "./find.js";
import { nodeLink } from "./navigation.js";
import { naturalOrder } from "./words.js";

/** A port that has passed is shaded by the first of these shares of its rail's median that it reaches. */
const SHADES = [0.95, 0.85];

/** @param {Overview} overview */
export function heatMaps({ fabric_results = [], fabric_result_count = 0 }) {
  const shown = fabric_results.filter(({ node }) => isSought(node));
  const pools = [...new Set(shown.map(({ pool }) => pool))].sort(naturalOrder);
  const more = fabric_result_count - fabric_results.length;
  return [
    ...pools.map((pool) => heatMap(pool, shown.filter((it) => it.pool === pool))),
    more > 0 && el("p.faint", ...prose(`${more} more are in \`muster fabric report\`. Those that have not passed come first here.`)),
  ];
}

/**
 * @param {string} pool
 * @param {NodeFabricResult[]} nodes
 */
function heatMap(pool, nodes) {
  const rails = [...new Set(nodes.flatMap(({ ports }) => ports.map(({ rail }) => rail)))].sort((one, other) => one - other);
  const hasPassed = (/** @type {NodeFabricResult} */ { ports }) => Number(ports.every(({ verdict }) => verdict === "passed"));
  nodes.sort((one, other) => hasPassed(one) - hasPassed(other) || naturalOrder(one.node, other.node));
  const heading = el("tr", el("th", "Node"), ...rails.map((rail) => withAttributes(el("th", `Rail ${rail}`), { scope: "col" })));
  const rows = nodes.map(({ node, ports }) => {
    const cells = rails.map((rail) => cell(ports.find((port) => port.rail === rail)));
    return keyed(node, el("tr", withAttributes(el("th", nodeLink(node)), { scope: "row" }), ...cells));
  });
  const table = el("table", el("caption.faint", `Pool ${pool}, in Gb/s`), el("thead", heading), el("tbody", ...rows));
  return keyed(pool, withAttributes(el("div.heat-map", table), { tabindex: "0", role: "group", "aria-label": `Fabric test of pool ${pool}` }));
}

/**
 * A cell says its verdict in words unless that is "passed", so that nothing depends on colour alone.
 * @param {PortResult | undefined} port
 */
function cell(port) {
  if (!port) return el("td.faint", "none");
  const { name, verdict, sent_gbps, received_gbps, rail_median_gbps, detail } = port;
  const gbps = sent_gbps === null || received_gbps === null ? undefined : Math.min(sent_gbps, received_gbps);
  const figure = gbps === undefined ? "" : String(Number(gbps.toPrecision(3)));
  const title = `${name}: ${detail || verdict}`;
  if (verdict === "passed") {
    const shade = SHADES.filter((share) => (gbps ?? 0) < share * rail_median_gbps).length;
    return withAttributes(el(`td.ready.shade-${shade}`, figure), { title });
  }
  const phase = ["slow", "no-traffic"].includes(verdict) ? "failed" : "waiting";
  return withAttributes(el(verdict === "untested" ? "td.faint" : `td.${phase}.bad`, `${figure} ${verdict}`.trim()), { title });
}
