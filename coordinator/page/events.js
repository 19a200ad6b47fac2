// Events, as sentences.

import { prose } from "./commands.js";
import { el, row } from "./dom.js";
import { nodeLink } from "./navigation.js";
import { dateAndTime } from "./words.js";

/**
 * The newest comes first.
 * @param {AuditEvent[]} events
 */
export function eventList(events) {
  if (events.length === 0) return null;
  const rows = events.map((event) =>
    row(`${event.at_ms} ${event.kind} ${event.node}`, el("span.time", dateAndTime(event.at_ms)), el("span.faint", event.kind), el("span", ...words(event))),
  );
  return el("div.rows.events", ...rows.reverse());
}

/**
 * @param {AuditEvent} event
 * @returns {Child[]}
 */
function words({ actor, address, node, text }) {
  if (actor) {
    // An operator's act is told either as "applied spec 2" or as "gpu-1 is removed".
    const lacksSubject = /^[a-z]+ed /.test(text) && !node;
    const about = node && !text.includes(node) && [" (", nodeLink(node), ")"];
    return [el("b", actor), lacksSubject ? " " : ": ", ...prose(text), ...(about || [])];
  }
  const subject = node ? nodeLink(node) : el("b", address || "muster");
  if (node && text.startsWith("it ")) return [subject, ...prose(text.slice("it".length))];
  if (node && text.startsWith("its ")) return [subject, "'s", ...prose(text.slice("its".length))];
  return [subject, ": ", ...prose(text)];
}
