/** What an operator asks with, and the answers as the server writes them. Times in answers are RFC 3339. */

import type { Time } from "./time.js";

export type Cause =
  | "dns"
  | "refused"
  | "unreachable"
  | "tls"
  | "forbidden-address"
  | "broken"
  | "timeout"
  | "status"
  | "nack"
  | "lease"
  | "handler"
  | "parked";

export interface Period {
  since?: Time;
  until?: Time;
}

export interface Search extends Period {
  key?: string;
  /** CEL, as in a subscription's `filter`. */
  filter?: string;
}

export interface EventSelection extends Search {
  /** An empty list selects nothing. */
  ids?: readonly string[];
}

/** Every field that is given must hold. */
export interface Selection extends EventSelection {
  /** Text within the error, in any letter case. */
  error?: string;
  cause?: Cause;
  status?: number;
  /** The `group` of one of a summary's groups. */
  group?: string;
}

export interface AttemptQuery extends Period {
  event?: string;
  key?: string;
  outcome?: "acked" | "failed";
  cause?: Cause;
}

export interface AuditQuery extends Period {
  subject?: string;
  action?: string;
  actor?: string;
}

export interface PurgeOptions {
  /** Changes nothing, and answers with `selected`. */
  dryRun?: boolean;
  /** Fails with 409, and changes nothing, if more than this many are selected. */
  atMost?: number;
}

export interface ReplayOptions extends PurgeOptions {
  /** Events a second. */
  rate?: number;
}

export interface RedriveOptions extends ReplayOptions {
  /** With exactly one id, replaces that event's body for this subscription alone. */
  data?: unknown;
}

export interface StoredEvent {
  id: string;
  topic: string;
  partition: number;
  key: string | null;
  published_at: string;
  content_type: string | null;
  attributes: Record<string, string>;
  /** The exact bytes that were published. */
  body: Uint8Array;
}

export interface DeadLetter extends StoredEvent {
  attempts: number;
  error: string;
  cause: Cause | null;
  status: number | null;
  failed_at: string;
}

export interface DeadLetterGroup {
  group: string | null;
  cause: Cause | null;
  status: number | null;
  error: string;
  count: number;
  first_at: string;
  last_at: string;
}

export interface Attempt {
  id: string;
  topic: string;
  key: string | null;
  attempt: number;
  at: string;
  seconds: number;
  outcome: "acked" | "failed";
  cause: Cause | null;
  status: number | null;
  /** The start of the target's body, or the nack's reason. */
  answer: string | null;
  error: string | null;
}

export interface Trace extends StoredEvent {
  subscriptions: {
    name: string;
    state: string;
    in_flight: boolean;
    attempts: number;
    error: string | null;
    due_at: string | null;
    /** The unfinished event ahead of it in its key. */
    behind: string | null;
    history: Attempt[];
  }[];
}

type StepCount = "received" | "acked" | "failed" | "dead" | "lost" | "filtered" | "skipped" | "discarded";

export interface Timeline {
  step_seconds: number;
  points: (Record<StepCount | "lag" | "lag_seconds", number> & { at: string; delivery_seconds: number | null })[];
  /** When the server was down. */
  gaps: { since: string; until: string }[];
  notes: { at: string; kind: string; text: string }[];
}

export interface AuditEntry {
  at: string;
  actor: string;
  address: string | null;
  action: string;
  subject: string | null;
  detail: Record<string, unknown>;
  text: string;
}

/** A redrive or a replay that goes on in the background. */
export interface Repair {
  id: string;
  kind: "redrive" | "replay";
  selected: number;
  done: number;
  rate: number | null;
  started_at: string;
}

/** A dry run has `selected`, and any other the count that is named for its action. */
export interface RepairAnswer {
  selected?: number;
  redriven?: number;
  purged?: number;
  replayed?: number;
  repair?: Repair;
  /** Set if a replay's range reaches back past what is kept. */
  warning?: string;
}

export interface Source {
  name: string;
  topic: string;
  stored: number;
  /** Those of `stored` that lack a field because its expression failed. */
  incomplete: number;
  duplicates: number;
  refused: number;
  last_stored_at: string | null;
  settings: Record<string, unknown>;
}

export interface Finding {
  code: string;
  severity: "info" | "warning" | "critical";
  subject: string;
  subject_kind: "subscription" | "topic" | "backend" | "server" | null;
  what: string;
  why: string;
  fix: string;
  /** The fix as a command to paste, where there is one. */
  command: string | null;
  /** The finding that explains this one. */
  caused_by: { code: string; subject: string } | null;
  /** False if its subject is an endpoint that is someone else's to mend. */
  monitored: boolean;
  since: string;
  /** When it cleared; `null` while it is raised. */
  until: string | null;
}
