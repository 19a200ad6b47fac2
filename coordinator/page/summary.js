// The verdict, the problems, and the certificates that end first.

import { byId, duration, el, fill, nodeButton } from "./dom.js";

const NAMES_SHOWN = 6;
const PROBLEMS_SHOWN = 12;
const AGE_REFRESH_MS = 10000;

/** A status comes only when something changes, and the last snapshot grows older all the same. */
let ageTimer = 0;

/** @param {Status} status */
export function showSummary({ cluster, pools, problems, refused, certificates, now_ms }) {
  const done = pools.reduce((sum, pool) => sum + Math.min(pool.ready, pool.expected), 0);
  const expected = pools.reduce((sum, pool) => sum + pool.expected, 0);
  const verb = cluster.phase === "failed" ? "has" : "is";
  const verdict = cluster.name
    ? el("span", `${cluster.name} ${verb} `, el(`span.word.${cluster.phase}`, cluster.phase), `: ${done} of ${expected} nodes done`)
    : el("span", cluster.reason);
  fill("verdict", [verdict]);
  document.title = cluster.name ? `${cluster.name} ${done}/${expected} ${cluster.phase}` : "muster";
  const holders = cluster.floating_holders.join(" and ") || "no connected load balancer";
  const floating = cluster.floating_address && `floating address ${cluster.floating_address} on ${holders}`;
  const received = Date.now();
  const showFacts = () => {
    const snapshot = lastSnapshot(cluster.snapshots, now_ms + Date.now() - received);
    const facts = [`${cluster.distro} ${cluster.version}`, `spec ${cluster.generation}`, cluster.endpoint, floating, snapshot, problems.length ? "" : cluster.reason];
    byId("facts").textContent = cluster.name && facts.filter(Boolean).join(" · ");
  };
  showFacts();
  clearInterval(ageTimer);
  ageTimer = setInterval(showFacts, AGE_REFRESH_MS);

  const shown = problems.slice(0, PROBLEMS_SHOWN);
  const hidden = problems.length - shown.length;
  fill("problems", [
    ...shown.filter((problem) => !problem.consequence).map(problemCard),
    ...[...new Set(refused.map((machine) => machine.reason))].slice(0, PROBLEMS_SHOWN).map((reason) => refusalCard(reason, refused)),
    ...shown.filter((problem) => problem.consequence).map(problemCard),
    ...snapshotCards(cluster.snapshots),
    ...(hidden ? [el("p.faint", `and ${hidden} more`)] : []),
  ]);
  fill("certificates", certificates.length ? [el("div.rows", ...certificates.flatMap(certificateRow))] : []);
}

/** @param {Certificate} certificate */
function certificateRow({ node, name, kind, ends_ms, renewal_ms }) {
  const date = (/** @type {number} */ ms) => new Date(ms).toLocaleString([], { hour12: false });
  const renewal = renewal_ms ? `, to be renewed ${date(renewal_ms)}` : "";
  return [nodeButton(node), el("span", name, el("span.faint", ` ${kind}${renewal}`)), el("span.number", date(ends_ms))];
}

/**
 * @param {SnapshotStatus | null} snapshots
 * @param {number} nowMs
 */
function lastSnapshot(snapshots, nowMs) {
  if (!snapshots) return "";
  return snapshots.last ? `last snapshot ${duration(nowMs - snapshots.last_ms)} ago` : "no snapshot";
}

/** @param {SnapshotStatus | null} snapshots */
function snapshotCards(snapshots) {
  if (!snapshots) return [];
  const failures = [snapshots.failure, snapshots.copy_failure && `the copy to the bucket failed: ${snapshots.copy_failure}`];
  return failures.filter(Boolean).map((failure) => el("div.problem.failed", el("p", el("span.word", "snapshots")), el("p", failure)));
}

/** @param {Problem} problem */
function problemCard({ phase, cause, summary, command, count, nodes, consequence }) {
  const names = nodes.slice(0, NAMES_SHOWN);
  const isRemark = phase === "ready" || phase === "configured";
  const title = cause === "never-called" ? "never called" : isRemark ? `${phase}, but` : phase;
  return el(
    `div.problem.${isRemark ? "waiting" : phase}`,
    el("p", el("span.word", title), ...names.map(nodeButton), names.length > 0 && count > names.length && ` and ${count - names.length} more`),
    el("p", summary),
    !consequence && !summary.includes(command.split("  #")[0]) && el("code.faint", `$ ${command}`),
  );
}

/**
 * @param {string} reason
 * @param {RefusedMachine[]} refused
 */
function refusalCard(reason, refused) {
  const machines = refused.filter((machine) => machine.reason === reason);
  const names = machines.slice(0, NAMES_SHOWN).map(({ name, address }) => (name ? `${name} at ${address}` : address));
  const more = machines.length > names.length && ` and ${machines.length - names.length} more`;
  return el("div.problem.failed", el("p", el("span.word", "refused"), ` ${names.join(", ")}`, more), el("p", reason));
}
