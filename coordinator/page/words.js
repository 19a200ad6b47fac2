// Times, counts and names, as people read them.

/** Puts gpu-2 before gpu-10. */
export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.max(0, ms) / 1000;
  if (seconds < 10) return `${seconds.toFixed(1)}s`;
  if (seconds < 60) return `${Math.floor(seconds)}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m ${Math.floor(seconds % 60)}s`;
  if (seconds < 2 * 86400) return `${Math.floor(seconds / 3600)}h ${Math.floor(seconds / 60) % 60}m`;
  return `${Math.floor(seconds / 86400)}d ${Math.floor(seconds / 3600) % 24}h`;
}

/** @param {number} ms */
export function clock(ms) {
  return CLOCK.format(ms);
}

/**
 * Such as "2026-03-09 14:05:00", in the browser's time zone.
 * @param {number} ms
 */
export function dateAndTime(ms) {
  const date = new Date(ms);
  // A node may report a time that no date can hold.
  if (Number.isNaN(date.getTime())) return "an unknown time";
  const day = [date.getFullYear(), date.getMonth() + 1, date.getDate()];
  return `${day.map((part) => String(part).padStart(2, "0")).join("-")} ${clock(ms)}`;
}

/** @param {string} text */
export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
}
