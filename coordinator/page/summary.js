// The verdict, the problems, and the certificates that end first.

import { commandLine, prose } from "./commands.js";
import { el, fill, keyed, row } from "./dom.js";
import { nodeLink } from "./navigation.js";
import { dateAndTime, duration } from "./words.js";

const NAMES_SHOWN = 6;
const PROBLEMS_SHOWN = 12;

/** @param {Status} status */
function tally({ pools }) {
  const done = pools.reduce((sum, pool) => sum + Math.min(pool.ready, pool.expected), 0);
  const expected = pools.reduce((sum, pool) => sum + pool.expected, 0);
  return { done, expected };
}

/** @param {Status} status */
export function titleOf(status) {
  const { done, expected } = tally(status);
  const { name, phase } = status.cluster;
  return name ? `${name} ${done}/${expected} ${phase}` : "muster";
}

/** @param {Status} status */
export function showSummary(status) {
  const { cluster, problems, refused, certificates } = status;
  const { done, expected } = tally(status);
  const verb = cluster.phase === "failed" ? "has" : "is";
  const verdict = [`${cluster.name} ${verb} `, el(`span.word.${cluster.phase}`, cluster.phase), `: ${done} of ${expected} nodes done`];
  fill("verdict", cluster.name ? verdict : prose(cluster.reason));

  const shown = problems.slice(0, PROBLEMS_SHOWN);
  const hidden = problems.length - shown.length;
  const refusals = [...new Set(refused.map((machine) => machine.reason))];
  fill("problems", [
    ...shown.filter((problem) => !problem.consequence).map(problemCard),
    ...refusals.slice(0, PROBLEMS_SHOWN).map((reason) => refusalCard(reason, refused)),
    ...shown.filter((problem) => problem.consequence).map(problemCard),
    ...snapshotCards(cluster.snapshots),
    hidden > 0 && el("p.faint", `and ${hidden} more`),
  ]);
  const rows = certificates.map((it) => row(it.kind, nodeLink(it.node), ...certificateCells(it)));
  fill("certificates", [rows.length > 0 && el("div.rows.certificates", ...rows)]);
}

/**
 * A status comes only when something changes, and the last snapshot grows older all the same.
 * @param {Status} status
 * @param {number} nowMs by the coordinator's clock
 */
export function showFacts({ cluster, problems }, nowMs) {
  const holders = cluster.floating_holders.join(" and ") || "no connected load balancer";
  const facts = [
    `${cluster.distro} ${cluster.version}`,
    `spec ${cluster.generation}`,
    cluster.endpoint,
    cluster.floating_address && `floating address ${cluster.floating_address} on ${holders}`,
    lastSnapshot(cluster.snapshots, nowMs),
    problems.length === 0 && cluster.reason,
  ];
  fill("facts", cluster.name ? prose(facts.filter(Boolean).join(" · ")) : []);
}

/** @param {Certificate} certificate */
export function certificateCells({ name, kind, ends_ms, renewal_ms }) {
  const renewal = renewal_ms ? `, to be renewed ${dateAndTime(renewal_ms)}` : "";
  return [el("span", name, el("span.faint", ` ${kind}${renewal}`)), el("span.number", dateAndTime(ends_ms))];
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
  return failures.filter(Boolean).map((failure) => el("div.problem.failed", el("p", el("span.word", "snapshots")), el("p", ...prose(failure))));
}

/** @param {Problem} problem */
function headingOf({ phase, cause }) {
  if (cause === "never-called") return { kind: phase, title: "never called" };
  if (cause === "maintenance") return { kind: "maintenance", title: "in maintenance" };
  const isRemark = phase === "ready" || phase === "configured";
  return isRemark ? { kind: "waiting", title: `${phase}, but` } : { kind: phase, title: phase };
}

/** @param {Problem} problem */
function problemCard(problem) {
  const { cause, summary, command, count, nodes, consequence } = problem;
  const { kind, title } = headingOf(problem);
  const names = nodes.slice(0, NAMES_SHOWN);
  const more = names.length > 0 && count > names.length && `and ${count - names.length} more`;
  const isInSummary = summary.includes(`\`${command.split("  # ")[0]}\``);
  const card = el(
    `div.problem.${kind}`,
    el("p.names", el("span.word", title), ...names.map((name) => nodeLink(name)), more),
    el("p", ...prose(summary)),
    command && !consequence && !isInSummary && commandLine(command),
  );
  return keyed(cause, card);
}

/**
 * @param {string} reason
 * @param {RefusedMachine[]} refused
 */
function refusalCard(reason, refused) {
  const machines = refused.filter((machine) => machine.reason === reason);
  const names = machines.slice(0, NAMES_SHOWN).map(({ name, address }) => (name ? `${name} at ${address}` : address));
  const more = machines.length > names.length && ` and ${machines.length - names.length} more`;
  return el("div.problem.failed", el("p", el("span.word", "refused"), ` ${names.join(", ")}`, more), el("p", ...prose(reason)));
}
