/** A subscription's settings. docs/reference/configuration.md gives their meanings and defaults. */

/** A number, also as text, such as one from the environment. */
type Count = number | string;
/** Text such as "30s". */
type Span = string;
/** "none" lifts a limit that a profile or a default sets. */
type Limit<Value> = Value | "none";

/** Attributes, each with a value or a list of them. A final `*` matches any rest. */
export type Match = Record<string, string | readonly string[]>;

/** The keys of a `[subscriptions.NAME]` table. */
interface Table {
  topics: readonly string[];
  target: string;
  headers: Record<string, string | null>;
  signing_secret: string | readonly (string | { secret: string; until: string })[];
  forward_attributes: readonly string[];
  target_ca: string;
  profile: "production" | "fast" | "batch" | "debug" | "projection" | (string & {});
  group: string;
  start: "earliest" | "latest";
  match: Limit<Match>;
  filter: string;
  order_by: "key" | "partition" | "topic" | "none" | (string & {});
  concurrency: Count;
  adaptive: boolean;
  batch_size: Count;
  push_batch: Count;
  rate_limit: Limit<Count>;
  timeout: Span;
  max_attempts: Count;
  backoff: `${"constant" | "linear" | "exponential"}${"" | "-random"}`;
  retry_delay: Span;
  max_retry_delay: Span;
  retry_schedule: Limit<readonly Span[]>;
  disable_after: Limit<Span>;
  disable_on: readonly number[];
  dead_letter: "dlq" | "discard" | "requeue";
  dead_letter_topic: string;
  breaker_threshold: Count;
  breaker_reset: Span;
  max_backlog: Limit<Count>;
  max_backlog_bytes: Limit<Count>;
  overflow: "block" | "drop-oldest" | "drop-newest";
  max_backlog_age: Limit<Span>;
  absent_after: Span;
  resume: "strict" | "latest";
  expire_after: Limit<Span>;
  stall_after: Span;
  history: Limit<Count>;
  labels: Record<string, string>;
  monitored: boolean;
  log_deliveries: boolean;
  record_attempts: "failures" | "all" | "none";
}

type CamelCase<Name> = Name extends `${infer First}_${infer Rest}` ? `${First}${Capitalize<CamelCase<Rest>>}` : Name;

/** The keys of a `[subscriptions.NAME]` table, as they are or in camel case. `null` removes a key. */
export type Settings = { [Key in keyof Table as Key | CamelCase<Key>]?: Table[Key] | null };

/** Every setting in force, as a status shows it. Secrets are masked, and a key that is not set is `null`. */
export type ResolvedSettings = {
  [Key in keyof Table]: (number extends Table[Key] ? number | string : Table[Key]) | null;
};

export function toTable(topics: string | readonly string[], settings: Settings): object {
  const snakeCase = (name: string): string => name.replace(/[A-Z]/g, (capital) => `_${capital.toLowerCase()}`);
  const table = Object.fromEntries(Object.entries(settings).map(([name, value]) => [snakeCase(name), value]));
  return { ...table, topics: [topics].flat() };
}
