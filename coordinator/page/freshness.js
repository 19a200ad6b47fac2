// Asks `muster ui` for data, and knows how old the answers are. Data counts as current only while
// it has been confirmed lately, so a fault that nobody reports still shows.

import { dateAndTime, sentence } from "./words.js";

const REQUEST_LIMIT_MS = 20000;
const UI_SILENT = "`muster ui` does not answer. It may have ended, or the connection to it may be cut";

/**
 * Returns a function that gives the time since now. One clock may stand still while a laptop
 * sleeps, and the other can be set back, so the greater time counts.
 */
export function stopwatch() {
  const wall = Date.now();
  const monotonic = performance.now();
  return () => Math.max(Date.now() - wall, performance.now() - monotonic);
}

/**
 * @param {string} path
 * @param {AbortController} [request] ends the request early
 * @returns {Promise<any>}
 */
export async function ask(path, request = new AbortController()) {
  const timer = setTimeout(() => request.abort(), REQUEST_LIMIT_MS);
  let response, body;
  try {
    response = await fetch(path, { signal: request.signal });
    body = await response.text();
  } catch {
    throw new Error(UI_SILENT);
  } finally {
    clearTimeout(timer);
  }
  if (!response.ok) throw new Error(body.trim());
  return JSON.parse(body);
}

/** How old one part of the page is. */
export class Freshness {
  /** When the data was last known to be true, by the browser's clock. It is 0 until there is any. */
  confirmedAt = 0;
  #age = stopwatch();
  #trouble = "";
  #limitMs;

  /** @param {number} limitMs the age at which the data is out of date */
  constructor(limitMs) {
    this.#limitMs = limitMs;
  }

  /** @param {() => number} age gives the time since the data was known to be true */
  confirm(age) {
    this.#age = age;
    this.#trouble = "";
    this.confirmedAt = Date.now() - age();
  }

  /** @param {unknown} error */
  fail(error) {
    this.#trouble = error instanceof Error ? error.message : String(error);
  }

  /**
   * Why the data is not current. It is empty while the data is, and while the first answer is awaited.
   * @param {string} [silence] the reason if no error has come
   */
  reason(silence = "the coordinator does not answer") {
    return this.#trouble || (this.#age() > this.#limitMs ? silence : "");
  }

  /**
   * @param {string} subject such as "This page"
   * @param {string} reason
   */
  notice(subject, reason) {
    if (!reason) return "";
    const state = this.confirmedAt ? `is out of date, and shows the state at ${dateAndTime(this.confirmedAt)}` : "has no data yet";
    return `${subject} ${state}. ${sentence(reason)}`;
  }
}

/** The status, which the whole page depends on. The coordinator confirms it every second. */
export const statusFreshness = new Freshness(8000);
let sinceUiAnswered = stopwatch();

/** Notes that `muster ui` itself is there, whatever it says of the coordinator. */
export function noteUiAnswer() {
  sinceUiAnswered = stopwatch();
}

/** Why the status is not current; empty while it is. */
export function statusTrouble() {
  return sinceUiAnswered() > 4000 ? statusFreshness.reason(UI_SILENT) : statusFreshness.reason();
}
