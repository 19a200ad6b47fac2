// The panel with all that is known of one node.

import { commandLine, prose } from "./commands.js";
import { byId, el, fill, keyed, row, withAttributes } from "./dom.js";
import { eventList } from "./events.js";
import { kindOf, stateOf } from "./fleet.js";
import { Freshness, ask, statusTrouble, stopwatch } from "./freshness.js";
import { chosen, nodeLink } from "./navigation.js";
import { portChips, portCount } from "./overview.js";
import { certificateCells } from "./summary.js";
import { nodeTimeline } from "./timeline.js";
import { dateAndTime, duration, sentence } from "./words.js";

/** An answer may wait 3 s for the node's own logs. */
const AGE_LIMIT_MS = 12000;
const ADDRESSES_SHOWN = 16;

let freshness = new Freshness(AGE_LIMIT_MS);
/** @type {AbortController | null} */
let request = null;

/**
 * Takes the last node off the panel at once, so that it is never read as this one.
 * @param {string} name
 */
export function chooseNode(name) {
  request?.abort();
  request = null;
  freshness = new Freshness(AGE_LIMIT_MS);
  byId("node-name").textContent = name;
  for (const part of byId("node-parts").querySelectorAll("[id]")) fill(part.id, []);
  fill("node-state", [el("p.faint", "Loading…")]);
  byId("node").scrollTop = 0;
  showNodeFreshness();
  refreshNode();
}

/** If this fails, the panel keeps what it has, and says that it is out of date. */
export async function refreshNode() {
  if (!chosen || request) return;
  const own = new AbortController();
  request = own;
  const age = stopwatch();
  try {
    const answer = await ask(`api/nodes/${encodeURIComponent(chosen)}`, own);
    if (request !== own) return;
    keepingLogsAtTheirEnds(() => show(chosen, answer));
    freshness.confirm(age);
  } catch (error) {
    if (request !== own) return;
    freshness.fail(error);
  }
  request = null;
  showNodeFreshness();
}

export function showNodeFreshness() {
  const notice = chosen && freshness.notice("This panel", statusTrouble() || freshness.reason());
  fill("node-trouble", prose(notice));
  byId("node-trouble").hidden = !notice;
  byId("node-parts").classList.toggle("stale", Boolean(notice));
}

/**
 * A log follows its last line, unless its reader has scrolled up.
 * @param {() => void} change
 */
function keepingLogsAtTheirEnds(change) {
  const logs = () => [...byId("node").querySelectorAll("pre")];
  const scrolledUp = logs().filter((log) => log.scrollTop + log.clientHeight < log.scrollHeight - 4);
  change();
  for (const log of logs()) {
    if (!scrolledUp.includes(log)) log.scrollTop = log.scrollHeight;
  }
}

/**
 * @param {string} name
 * @param {NodeAnswer} answer
 */
function show(name, { explanation, overview, events, log, gaps }) {
  // A coordinator of the first release sends the whole fleet's overview.
  const fabric = overview?.fabrics.find(({ node }) => node === name);
  const timeline = overview?.timelines.find(({ node }) => node === name);
  const certificates = (overview?.certificates ?? []).map((it) => row(it.name, ...certificateCells(it)));
  fill("node-state", [...(explanation ? state(explanation) : []), ...gaps.map((gap) => el("p", ...prose(gap)))]);
  fill("node-why", explanation ? why(explanation) : []);
  fill("node-advice", [explanation?.command && commandLine(explanation.command)]);
  fill("node-faults", (explanation?.node?.hardware_faults ?? []).map(({ text }) => el("p", text)));
  fill("node-ports", fabric ? ports(fabric) : []);
  fill("node-timeline", overview && timeline ? nodeTimeline(timeline, overview.now_ms) : []);
  fill("node-events", [eventList(events)]);
  fill("node-output", [log.length > 0 && output(log)]);
  fill("node-services", explanation ? serviceLogs(name, explanation) : []);
  fill("node-certificates", [certificates.length > 0 && el("div.rows.two", ...certificates)]);
  fill("node-facts", [overview?.facts && facts(overview.facts)]);
}

/** @param {Explanation} explanation */
function state({ node, namesakes, refused, now_ms }) {
  const others = [
    ...namesakes.map((other) => el("p", ...prose(`Another at ${other.address} is ${other.phase}: ${other.summary}`))),
    ...refused.map((machine) => el("p", ...prose(`A machine at ${machine.address} is refused: ${machine.reason}`))),
  ];
  if (!node) return others;
  const since = node.since_ms > 0 && ` for ${duration(now_ms - node.since_ms)}`;
  const connection = node.online ? "connected" : "not connected";
  const details = [node.pool && `pool ${node.pool}`, node.address, connection, node.version, node.agent_version && `agent ${node.agent_version}`];
  return [
    el("p", el(`span.word.${kindOf(node)}`, stateOf(node)), node.step && ` at ${node.step}`, since),
    el("p.faint", details.filter(Boolean).join(" · ")),
    ...others,
  ];
}

/** @param {Explanation} explanation */
function why({ node, chain, root }) {
  if (!node) return [];
  const story = chain.join(", ");
  return [
    el("p", ...prose(story)),
    !story.includes(node.reason) && el("p.reason", ...prose(sentence(node.reason))),
    root && root !== node.name && el("p", "The cause is on ", nodeLink(root)),
  ];
}

/** @param {NodeFabric} fabric */
function ports(fabric) {
  const rates = new Set(fabric.ports.filter((port) => !port.fault).map((port) => port.rate_gbps));
  const speed = rates.size > 0 && `, at ${[...rates].join(" and ")} Gb/s`;
  const faults = fabric.ports.filter((port) => port.fault).map(({ name, fault }) => el("p", `${name} ${fault}`));
  return [portChips(fabric), el("p.faint", `${portCount(fabric)} usable`, speed), ...faults];
}

/**
 * The keyboard can scroll it.
 * @param {string} label
 * @param {Child[]} lines
 */
function logBox(label, lines) {
  return keyed(label, withAttributes(el("pre", ...lines), { tabindex: "0", role: "group", "aria-label": label }));
}

/** @param {LogLine[]} log */
function output(log) {
  const lines = log.flatMap((line, index) => {
    const begins = line.step !== log[index - 1]?.step;
    const ends = line.step !== log[index + 1]?.step;
    return [begins && el("span.faint", `${dateAndTime(line.at_ms)} ${line.step}${ends ? "" : "\n"}`), `  ${line.text}\n`];
  });
  return logBox("Output", lines);
}

/**
 * @param {string} name
 * @param {Explanation} explanation
 */
function serviceLogs(name, { root, output: rootOutput, services, services_missing }) {
  const logs = services.filter(({ lines }) => lines.length > 0).flatMap(({ service, lines }) => {
    const title = `Log of ${service} on ${root}`;
    return [el("h3", title), logBox(title, [lines.join("\n")])];
  });
  const ofRoot = root !== name && rootOutput.length > 0 ? [el("h3", `Last output of ${root}`), output(rootOutput)] : [];
  return [...ofRoot, ...logs, services_missing && el("p.faint", `The logs of ${root}'s services cannot be had: ${services_missing}.`)];
}

/** @param {Facts} facts */
function facts({ hostname, fqdn, architecture, os, instance, addresses, link_address, gpus, sandboxed }) {
  const list = (/** @type {(string | undefined)[]} */ ...parts) => parts.filter(Boolean).join(", ");
  const interfaces = addresses.slice(0, ADDRESSES_SHOWN).map((it) => `${it.address} on ${it.interface}`);
  const more = addresses.length - interfaces.length;
  const values = {
    Hostname: fqdn || hostname,
    System: list(os ? `${os.id} ${os.version}`.trim() : "", architecture, os?.init),
    Addresses: list(...interfaces, more > 0 ? `and ${more} more` : ""),
    "Calls from": link_address,
    GPUs: gpus > 0 ? String(gpus) : "",
    Cloud: list(instance?.cloud, instance?.region, instance?.zone),
    Instance: instance?.id,
    Machine: list(instance?.dmi_vendor, instance?.dmi_product),
    "Serial number": instance?.dmi_serial,
    UUID: instance?.dmi_uuid,
    Agent: sandboxed ? "runs under --root, and leaves the live system alone" : "",
  };
  const rows = Object.entries(values).map(([name, value]) => value && row(name, el("span.faint", name), el("span", value)));
  return el("div.rows.facts", ...rows);
}
