// Times as people type them, and the server's clock, since the browser's may be wrong.

const UNIT_MS = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };
const DURATION = /^(\d+(\.\d+)?(ms|s|m|h|d)\s*)+$/;
const LOCAL = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?))?$/;
const TIME_OF_DAY = /^\d\d?:\d\d(:\d\d)?$/;
let offsetMs = 0;

export function setServerTime(time) {
  offsetMs = Date.parse(time) - Date.now();
}

export const serverNow = () => Date.now() + offsetMs;
export const iso = (time) => new Date(time).toISOString().replace(".000Z", "Z");
const isDuration = (text = "") => DURATION.test(text);

/** The milliseconds since 1970 of a time, or of a duration that long ago. */
export function instant(text) {
  if (!isDuration(text)) return Date.parse(text);
  const terms = [...text.matchAll(/([\d.]+)(ms|s|m|h|d)/g)];
  return terms.reduce((time, [, number, unit]) => time - number * UNIT_MS[unit], serverNow());
}

/** As `2026-03-01 14:30:00`, in the browser's zone. */
export function localText(time) {
  const shifted = new Date(time) - new Date(time).getTimezoneOffset() * 60_000;
  return new Date(shifted).toISOString().slice(0, 19).replace("T", " ");
}

/** How a time from an address is put in a field. */
export const toTyped = (text = "") => (/^\d{4}-.*Z$/.test(text) && Date.parse(text) ? localText(text) : text);

/** Makes a local time absolute; a time of day is the latest such. Anything else is left for the server to judge. */
export function fromTyped(typed) {
  const text = typed.trim();
  if (TIME_OF_DAY.test(text)) {
    const [hours, minutes, seconds = 0] = text.split(":").map(Number);
    if (hours > 23 || minutes > 59 || seconds > 59) return text;
    const time = new Date(serverNow());
    if (time.setHours(hours, minutes, seconds, 0) > serverNow()) time.setDate(time.getDate() - 1);
    return iso(time);
  }
  const [, day, timeOfDay = "00:00"] = text.match(LOCAL) ?? [];
  const time = day && Date.parse(`${day}T${timeOfDay}`);
  // The parser takes 30 February for a day in March.
  return time && localText(time).startsWith(day) ? iso(time) : text;
}

/** The same range in absolute times, which mean the same tomorrow. */
export function pinned({ since, until }) {
  const absolute = (text) => (isDuration(text) ? iso(instant(text)) : text);
  return { since: absolute(since), until: absolute(until ?? (isDuration(since) ? "0s" : undefined)) };
}
