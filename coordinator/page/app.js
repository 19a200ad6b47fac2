// Keeps asking for each part of the page, and marks every part that is not current.

import { prose } from "./commands.js";
import { byId, fill } from "./dom.js";
import { findAmong, startFind } from "./find.js";
import { drawFleet, showFleet } from "./fleet.js";
import { Freshness, ask, noteUiAnswer, statusFreshness, statusTrouble, stopwatch } from "./freshness.js";
import { restoreScroll, startNavigation } from "./navigation.js";
import { chooseNode, refreshNode, showNodeFreshness } from "./node.js";
import { showOverview } from "./overview.js";
import { showRollout } from "./rollout.js";
import { showFacts, showSummary, titleOf } from "./summary.js";
import { clock } from "./words.js";

const STATUS_PAUSE_MS = 1000;
const DETAILS_PAUSE_MS = 2000;
const CHECK_PAUSE_MS = 500;

const overviewFreshness = new Freshness(12000);
/** @type {Status | undefined} */
let status;
let serial = 0;
let hasTriedOverview = false;

async function refreshStatus() {
  const sinceAsked = stopwatch();
  try {
    /** @type {StatusAnswer} */
    const answer = await ask(`api/status/${serial}`);
    noteUiAnswer();
    if (answer.status) {
      findAmong(answer.status.nodes);
      showSummary(answer.status);
      showRollout(answer.status);
      showFleet(answer.status);
      status = answer.status;
      serial = answer.serial;
    }
    if (status && answer.confirmation) {
      const { age_ms, now_ms } = answer.confirmation;
      showFacts(status, now_ms);
      statusFreshness.confirm(() => age_ms + sinceAsked());
    }
    if (answer.trouble) statusFreshness.fail(answer.trouble);
  } catch (error) {
    statusFreshness.fail(error);
  }
}

async function refreshOverview() {
  const sinceAsked = stopwatch();
  try {
    showOverview(await ask("api/overview"));
    overviewFreshness.confirm(sinceAsked);
  } catch (error) {
    overviewFreshness.fail(error);
  }
  hasTriedOverview = true;
}

/**
 * @param {string} id
 * @param {string} notice empty when all is well
 */
function showNotice(id, notice) {
  fill(id, prose(notice));
  byId(id).hidden = !notice;
}

/** @param {boolean} isCurrent */
function showTitle(isCurrent) {
  const title = status ? titleOf(status) : "muster";
  document.title = isCurrent ? title : `Out of date: ${status?.cluster.name || "muster"}`;
}

/** This runs on a timer of its own, since a request that hangs reports nothing. */
function showFreshness() {
  const trouble = statusTrouble();
  showNotice("trouble", statusFreshness.notice("This page", trouble));
  byId("content").classList.toggle("stale", Boolean(trouble));
  fill("updated", [statusFreshness.confirmedAt > 0 && `Updated ${clock(statusFreshness.confirmedAt)}`]);
  showTitle(!trouble);

  // Without a spec there is no overview, and the verdict says so.
  const ownTrouble = trouble || !status?.cluster.name ? "" : overviewFreshness.reason("the latest has not come yet");
  showNotice("overview-trouble", overviewFreshness.notice("What follows", ownTrouble));
  byId("overview").classList.toggle("stale", Boolean(ownTrouble));
  showNodeFreshness();
}

/**
 * Pauses for this long, or until the tab is looked at again.
 * @param {number} ms
 */
function pause(ms) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", wake);
      resolve(undefined);
    };
    const timer = setTimeout(wake, ms);
    document.addEventListener("visibilitychange", wake);
  });
}

/**
 * @param {number} pauseMs
 * @param {() => unknown} refresh
 */
async function repeat(pauseMs, refresh) {
  for (;;) {
    await refresh();
    showFreshness();
    if (status && hasTriedOverview) restoreScroll();
    await pause(pauseMs);
  }
}

// A browser may stop a hidden tab's timers altogether, and its title would then stay as it is.
document.addEventListener("freeze", () => showTitle(false));
startNavigation(chooseNode);
startFind(() => {
  drawFleet();
  showOverview();
});
repeat(CHECK_PAUSE_MS, () => {});
// A hidden tab still shows the verdict in its title, and needs nothing else.
repeat(STATUS_PAUSE_MS, refreshStatus);
repeat(DETAILS_PAUSE_MS, () => document.hidden || refreshOverview());
repeat(DETAILS_PAUSE_MS, () => document.hidden || refreshNode());
