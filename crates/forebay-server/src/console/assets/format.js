// Numbers and times as people read them, in the same units as the findings' sentences.

import { localText, serverNow } from "./time.js";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });
/** Each unit, with the seconds in it and the span below which it is used. */
const UNITS = [
  ["ms", 0.001, 1],
  ["s", 1, 180],
  ["min", 60, 7200],
  ["h", 3600, 172_800],
  ["days", 86_400, Infinity],
];

export const count = (number) => WHOLE.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const figure = (number) => (number >= 10 ? WHOLE : SMALL).format(number);
export const short = (number) => SHORT.format(number);
export const rate = (perSecond) => `${figure(Math.round(perSecond * 100) / 100)}/s`;
export const clock = (time) => CLOCK.format(new Date(time));
/** The time of day, with the date unless it is today's. */
export const stamp = (time) => localText(time).replace(localText(serverNow()).slice(0, 11), "");
export const moment = (time) => MOMENT.format(new Date(time));

export const unitOf = (seconds) => UNITS.find(([, , below]) => seconds < below);

export function span(seconds) {
  if (seconds <= 0) return "0 s";
  const [unit, size] = unitOf(seconds);
  return `${figure(seconds / size)} ${unit}`;
}

export function ago(time, now = serverNow()) {
  if (!time) return "never";
  const seconds = Math.floor((new Date(now) - new Date(time)) / 1000);
  return seconds < 1 ? "just now" : `${span(seconds)} ago`;
}

export function untilLoss({ seconds_until_loss: seconds, loss_unknown: isUnknown }) {
  if (seconds === null) return isUnknown ? "unknown" : "never";
  if (seconds === 0) return "losing now";
  return isUnknown ? `${span(seconds)} at most` : span(seconds);
}

export function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return `${figure(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
