/** Durations as the server writes them, and the waits between tries. */

import { setTimeout } from "node:timers/promises";

/** Milliseconds, or text such as "30s". */
export type Duration = number | string;

/** A moment: a date, RFC 3339 text, or a duration that means so long ago. */
export type Time = Date | Duration;

/** By the first letters of a unit's name, of which the longer must come first. */
const UNIT_MS: Record<string, number> = {
  ...{ n: 1e-6, u: 1e-3, µ: 1e-3, ms: 1, mil: 1 },
  ...{ y: 31_557_600_000, mo: 2_630_016_000, w: 604_800_000, d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 },
};
const TERM = new RegExp(`([\\d.]+)(${Object.keys(UNIT_MS).join("|")})`, "g");

export function durationText(duration: Duration | undefined): string | undefined {
  return typeof duration === "number" ? `${Math.round(duration)}ms` : duration;
}

export function timeText(time: Time): string | undefined {
  return time instanceof Date ? time.toISOString() : durationText(time);
}

/** Reads a duration from a status, which spells it as its author did: "1m 30s", or "90 seconds". */
export function durationMs(text: string): number {
  const parts = [...text.replace(/\s/g, "").matchAll(TERM)];
  return parts.reduce((sum, [, count, unit = ""]) => sum + Number(count) * (UNIT_MS[unit] ?? 0), 0);
}

/** The wait after this many failures in a row. Jitter keeps clients from returning all at once. */
export function backoffMs(failures: number): number {
  return Math.min(100 * 2 ** failures, 5000) * (0.5 + Math.random() / 2);
}

/** Ends early, without an error, when `signal` aborts. */
export async function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  await setTimeout(ms, undefined, { signal }).catch(() => undefined);
}
