// The server keeps only the present, so charts are made of what this tab has seen.

export const HISTORY_SECONDS = 300;

const samples = new Map();

/** Adds a subscription's status to its samples, and returns them. */
export function record(status) {
  const at = Date.parse(status.as_of) / 1000;
  const kept = (samples.get(status.name) ?? []).filter((sample) => sample.at >= at - HISTORY_SECONDS && sample.at < at);
  kept.push({ at, lag: status.lag_seconds, published: status.publish_rate, finished: status.finish_rate });
  samples.set(status.name, kept);
  return kept;
}

/** Records these, and forgets every other subscription. */
export function recordAll(statuses) {
  const names = new Set(statuses.map((status) => status.name));
  for (const name of samples.keys()) if (!names.has(name)) samples.delete(name);
  statuses.forEach(record);
}
