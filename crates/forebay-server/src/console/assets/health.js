// Judges what is wrong: the server's findings, and what only its probe and the ledgers show.

import { may, scopes } from "./access.js";
import { get, probe } from "./api.js";
import { SEVERITIES, byCause } from "./findings.js";
import { count, counted } from "./format.js";
import { droppedLately } from "./discards.js";

/** Of each kind of finding, a large server is asked for so many, and for a count of the rest. */
const FINDINGS_PER_CODE = 100;
const OF_EVERYTHING = ["draining", "store-failing", "backend-down"];
const OF_OUTAGES = [
  ...["worker-stuck", "cannot-attach", "expired", "disabled", "breaker-open"],
  ...["consumer-absent", "stalled", "waiting", "orphaned"],
];
/** The server's codes for what the console would otherwise say of a state itself. */
const STATES_BY_CODE = { "left-paused": "paused", "cannot-attach": "waiting" };
/** For sorting subscriptions: within a severity, the worst first. Codes that are not listed go at "other". */
const BY_HARM = [
  ...OF_EVERYTHING,
  ...OF_OUTAGES,
  ...["events-lost", "events-discarded", "loss-imminent", "topic-missing", "paused", "other", "dead-letters"],
];

export function harm({ severity, code }) {
  const place = BY_HARM.indexOf(BY_HARM.includes(code) ? code : "other");
  return SEVERITIES.indexOf(severity) * BY_HARM.length + BY_HARM.length - place;
}

/** Whether it keeps the subscriptions that it concerns from delivering anything. */
export const isOutage = ({ code }) => OF_EVERYTHING.includes(code) || OF_OUTAGES.includes(code);

const PROBED = {
  unavailable: {
    code: "draining",
    what: "This server delivers nothing.",
    why: "It was drained, is stopping, or has not yet read its shared store.",
    fix: "Check its store. If it was drained, restart it.",
  },
  degraded: {
    code: "store-failing",
    what: "The embedded store is failing.",
    why: "The readiness probe says so.",
    fix: "Read the server's log, and check its disk.",
  },
};

const STATES = {
  paused: ["It is paused", "Someone paused it; the audit says who.", "Resume it."],
  waiting: ["It is attached to none of its topics", "Its back end has not let it in yet.", "Check its back end."],
  disabled: [
    "It is disabled",
    "Its endpoint kept failing, or answered that it is gone. Nothing is sent, and the backlog is kept.",
    "Mend the endpoint, send a test, and have it resumed.",
  ],
  expired: ["It has expired", "Its consumer was away for longer than expire_after.", "Resume it."],
  orphaned: ["It is gone from the server's file", "Its backlog is kept.", "Declare it again, or delete it."],
};

async function fromStatus(status) {
  const { name, state, ledger, last_error: error } = status;
  const found = [];
  // To whoever sees only their own subscriptions, each is theirs to mend.
  const monitored = status.settings.monitored !== false || !may.monitor();
  const add = (code, severity, what, why, fix) =>
    found.push({ code, severity, subject: name, subject_kind: "subscription", monitored, what, why, fix });
  const lastError = error ? `The last error was "${error}".` : "";
  const waiting = ledger.lag + ledger.pending;
  if (STATES[state]) {
    const [what, why, fix] = STATES[state];
    const isHarmless = waiting === 0 && ["paused", "orphaned"].includes(state);
    add(state, isHarmless ? "info" : "warning", `${what}, with ${counted(waiting, "event")} waiting.`, why, fix);
  }
  if (status.circuit_state !== "closed") {
    add("breaker-open", "warning", "Its breaker is open, so it delivers nothing.", lastError, "Mend the consumer.");
  }
  if (await droppedLately(status)) {
    const what = `Events are being dropped after their last attempt: ${count(ledger.discarded)} discarded in all.`;
    const fix = 'Mend the consumer, and replay them. With `dead_letter = "dlq"` they would be kept.';
    add("events-discarded", "warning", what, lastError, fix);
  }
  if (may.monitor()) return found;
  if (status.seconds_until_loss === 0) add("events-lost", "critical", "Events are being lost.", "", "See its losses.");
  if (ledger.dead > 0) {
    add("dead-letters", "warning", `It has ${counted(ledger.dead, "dead letter")}.`, lastError, "Redrive or purge.");
  }
  return found;
}

/** What the server says of itself. A token without `monitor` gets no findings. Those of `subscription` are all there. */
export async function loadReport(subscription) {
  const query = scopes.is_large ? { per_code: FINDINGS_PER_CODE, subscription } : {};
  const [{ status }, answer] = await Promise.all([probe("readyz"), may.monitor() ? get("v1/findings", query) : {}]);
  const { findings = [], unreachable = [], left_out: leftOut = [] } = answer;
  return { readiness: status, findings, unreachable, leftOut };
}

/** The report's findings and those that follow from it and from `statuses`: each cause, then its symptoms. */
export async function judge({ readiness, findings, leftOut }, statuses) {
  const server = { severity: "critical", subject: "this server", subject_kind: "server" };
  const identity = (it) => `${STATES_BY_CODE[it.code] ?? it.code} ${it.subject_kind === "server" ? "" : it.subject}`;
  const raised = new Set(findings.map(identity));
  const countedCodes = new Set(leftOut.map(({ code }) => STATES_BY_CODE[code] ?? code));
  const unsaid = (own) => own.filter((finding) => !raised.has(identity(finding)) && !countedCodes.has(finding.code));
  const ofServer = unsaid(PROBED[readiness] ? [{ ...PROBED[readiness], ...server }] : []);
  const ofStatuses = unsaid((await Promise.all(statuses.map(fromStatus))).flat());
  ofStatuses.sort((one, other) => harm(other) - harm(one));
  // Within a severity the server's order stands.
  const groups = byCause([...ofServer, ...findings, ...ofStatuses]);
  groups.sort((one, other) => SEVERITIES.indexOf(other.severity) - SEVERITIES.indexOf(one.severity));
  return groups.flatMap(({ cause, symptoms }) => [cause, ...symptoms]);
}
