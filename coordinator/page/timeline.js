// Where nodes' time went, from their enrolment until they were first done.

import { el, keyed, row, withAttributes } from "./dom.js";
import { isFinding, isSought } from "./find.js";
import { nodeLink } from "./navigation.js";
import { dateAndTime, duration } from "./words.js";

const LABELS_SHOWN = 5;
const ROWS_SHOWN = 8;
/** A node that was done sooner than this has no row until all are asked for. */
const QUICK_MS = 1000;
/** Machines that came much later would squeeze the others into nothing, so each then starts at the left. */
const LONGEST_SHARED_AXIS = 3;
/** The causes that a first boot usually meets. */
const WAITS = new Map([
  ["api", "waiting for the API"],
  ["founding", "waiting for the founding"],
  ["queue", "waiting for its turn"],
  ["etcd", "waiting for etcd"],
  ["kubelet", "waiting for its kubelet"],
  ["network-plugin", "waiting for a network plugin"],
  ["machine", "waiting for its hardware or programs"],
  ["other-pool", "waiting for another pool"],
  ["offline", "not connected"],
]);

/** @param {{phase: Phase, label: string}} span */
function inWords({ phase, label }) {
  if (phase === "waiting") return WAITS.get(label) ?? `waiting: ${label}`;
  return phase === "applying" || label === "removed" ? label : `${phase}: ${label}`;
}

/**
 * Gives each span its length. The time of a machine that has gone stands still.
 * @param {Timeline} timeline
 * @param {number} nowMs
 */
function measure({ node, spans, done_ms }, nowMs) {
  const last = spans[spans.length - 1];
  const hasGone = !done_ms && (last.label === "offline" || last.label === "removed");
  const start = spans[0].at_ms;
  const end = done_ms || (hasGone ? last.at_ms : nowMs);
  const measured = spans.map((span, index) => ({ ...span, length: (spans[index + 1]?.at_ms ?? end) - span.at_ms }));
  const ending = done_ms ? "" : hasGone ? `, ${inWords(last)}` : "…";
  return { node, start, end, length: end - start, spans: measured, isRunning: !done_ms && !hasGone, ending };
}

/**
 * @param {Phase} phase
 * @param {string} text
 * @param {number} left from 0 to 1
 * @param {number} width
 */
function stretch(phase, text, left, width) {
  const span = el(`span.${phase}`, text);
  span.style.left = `${left * 100}%`;
  span.style.width = `${width * 100}%`;
  return span;
}

/**
 * @param {Overview} overview
 * @param {boolean} showsAll
 * @returns {Child[]}
 */
export function fleetTimeline({ timelines, timeline_count, spent, now_ms }, showsAll) {
  if (timelines.length === 0) return [];
  const all = timelines.map((line) => measure(line, now_ms)).filter((line) => isSought(line.node));
  const notable = all.filter((line) => line.isRunning || line.length >= QUICK_MS);
  notable.sort((one, other) => Number(other.isRunning) - Number(one.isRunning) || other.length - one.length);
  const few = notable.slice(0, ROWS_SHOWN);
  const lines = showsAll || isFinding() ? all : few;
  lines.sort((one, other) => one.start - other.start);

  const first = Math.min(...lines.map((line) => line.start));
  const longest = Math.max(1, ...lines.map((line) => line.length));
  const whole = Math.max(1, ...lines.map((line) => line.end - first));
  const isShared = lines.length > 0 && whole <= longest * LONGEST_SHARED_AXIS;
  const scale = isShared ? whole : longest;
  const rows = lines.map((line) => {
    const spans = line.spans.map((span) => {
      const left = (span.at_ms - (isShared ? first : line.start)) / scale;
      const bar = stretch(span.phase, span.length > scale / 12 ? inWords(span) : "", left, span.length / scale);
      return withAttributes(bar, { title: `${inWords(span)}, ${duration(span.length)}` });
    });
    return row(line.node, nodeLink(line.node), el("div.track", ...spans), el("span.number", duration(line.length) + line.ending));
  });
  const totals = spent.slice(0, LABELS_SHOWN).map((label) => {
    const mean = label.nodes > 1 ? ` (mean of ${label.nodes}: ${duration(label.mean_ms)})` : "";
    const bar = stretch(label.phase, "", 0, label.longest_ms / Math.max(1, spent[0].longest_ms));
    return row(inWords(label), el("span", inWords(label)), el("div.track", bar), el("span.number", duration(label.longest_ms) + mean));
  });

  const axis = isShared ? `From ${dateAndTime(first)}, until each node was first done.` : "From each node's enrolment until it was first done.";
  const which = timeline_count > timelines.length ? ` Of ${timeline_count} nodes, only the first and the slowest are here. Each node's panel has its own.` : "";
  const none = isFinding() ? "No node that matches is among these." : "No node has taken as much as a second.";
  const toggle = withAttributes(el("button.plain", showsAll ? "Show only the slowest" : `Show all ${all.length}`), { id: "all-timelines" });
  return [
    keyed("nodes", el("div.rows.bars", ...rows)),
    el("p.faint", (rows.length ? axis : none) + which),
    !isFinding() && few.length < all.length && toggle,
    el("h3", "The longest steps and waits"),
    keyed("totals", el("div.rows.bars", ...totals)),
  ];
}

/**
 * One node's steps and waits, each in a row of its own.
 * @param {Timeline} timeline
 * @param {number} nowMs
 * @returns {Child[]}
 */
export function nodeTimeline(timeline, nowMs) {
  const { start, length, spans, ending } = measure(timeline, nowMs);
  const scale = Math.max(1, length);
  const rows = spans.map((span) => {
    const bar = stretch(span.phase, "", (span.at_ms - start) / scale, span.length / scale);
    return row(String(span.at_ms), el("span", inWords(span)), el("div.track", bar), el("span.number", duration(span.length)));
  });
  const outcome = timeline.done_ms ? `It was first done after ${duration(length)}.` : `It has taken ${duration(length)}${ending}`;
  return [el("div.rows.bars", ...rows), el("p.faint", `It enrolled at ${dateAndTime(start)}. ${outcome}`)];
}
