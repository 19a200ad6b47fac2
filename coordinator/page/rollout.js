// How far a rollout has come in each pool.

import { commandLine } from "./commands.js";
import { el, fill, keyed, withAttributes } from "./dom.js";
import { nodeLink } from "./navigation.js";

const NAMES_SHOWN = 8;

/** @param {Status} status */
export function showRollout({ rollout }) {
  const pools = rollout?.pools ?? [];
  const needsConsent = pools.some((pool) => pool.held > 0);
  fill("rollout", [...pools.map(progress), needsConsent && commandLine("muster plan  # shows the changes that need consent")]);
}

/** @param {RolloutPool} pool */
function progress({ pool, total, active, queued, held, failed, paused }) {
  const working = active.filter((name) => !failed.includes(name));
  const current = Math.max(0, total - working.length - failed.length - queued - held);
  const shares = [
    { kind: "ready", count: current, words: "up to date" },
    { kind: "applying", count: working.length, words: "in progress" },
    { kind: "failed", count: failed.length, words: "failed" },
    { kind: "absent", count: queued, words: "queued" },
    { kind: "pending", count: held, words: "held for consent" },
  ].filter(({ count }) => count > 0);
  const segments = shares.map(({ kind, count }) => {
    const segment = el(`span.${kind}`);
    segment.style.flexGrow = String(count);
    return segment;
  });
  const bar = withAttributes(el("div.meter", ...segments), {
    role: "progressbar",
    "aria-label": `Rollout in pool ${pool}`,
    "aria-valuenow": String(current),
    "aria-valuemax": String(total),
  });
  const label = el("div", el("b", pool), ` ${current}/${total}`, paused && el("p.word.waiting", "paused"));
  const legend = el("p", ...shares.map(({ kind, count, words }) => el(`span.key.${kind}`, `${count} ${words}`)));
  return keyed(pool, el("div.pool", label, el("div", bar, legend, names("In progress:", working), names("Stopped at:", failed))));
}

/**
 * @param {string} heading
 * @param {string[]} nodes
 */
function names(heading, nodes) {
  if (nodes.length === 0) return null;
  const more = nodes.length - NAMES_SHOWN;
  const links = nodes.slice(0, NAMES_SHOWN).map((name) => nodeLink(name));
  return keyed(heading, el("p.names", heading, ...links, more > 0 && `and ${more} more`));
}
