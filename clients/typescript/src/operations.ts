/** What an operator asks and does: search, history and repair. */

import { NewEvent, toWire } from "./events.js";
import type * as history from "./history.js";
import type { Transport } from "./http.js";
import { type Time, timeText } from "./time.js";

const PAGE_SIZE = 1000;
/** A purge reads every selected dead letter before it answers. */
const REPAIR_WAIT_MS = 600_000;

type Encoded<Event> = Omit<Event, "body"> & { base64: string };

export class Operations {
  readonly #transport: Transport;

  constructor(transport: Transport) {
    this.#transport = transport;
  }

  /** The topic's matching events, oldest first. Nothing is consumed. */
  search(topic: string, search: history.Search = {}): AsyncGenerator<history.StoredEvent> {
    return this.#events(`${topicPath(topic)}/events`, search);
  }

  /** One event, and where it stands and what it went through in each subscription. */
  async trace(topic: string, id: string): Promise<history.Trace> {
    const path = `${topicPath(topic)}/events/${encodeURIComponent(id)}`;
    return withBody(await this.#get<Encoded<history.Trace>>(path, { encoding: "base64" }));
  }

  /** The recorded tries, newest first. */
  attempts(subscription: string, query: history.AttemptQuery = {}): AsyncGenerator<history.Attempt> {
    return this.pages(`${subscriptionPath(subscription)}/attempts`, "attempts", query);
  }

  /** A subscription's counts over time, with notes. */
  timeline(subscription: string, period: history.Period = {}): Promise<history.Timeline> {
    return this.#get(`${subscriptionPath(subscription)}/timeline`, period);
  }

  /** What is wrong: each cause, then its symptoms. With `since`, also what has cleared since then. */
  async findings(query: { since?: Time } = {}): Promise<history.Finding[]> {
    return (await this.#get<{ findings: history.Finding[] }>("/v1/findings", query)).findings;
  }

  /** The sources of webhooks, with what has come in since the server started. */
  async sources(): Promise<history.Source[]> {
    return (await this.#get<{ sources: history.Source[] }>("/v1/sources", {})).sources;
  }

  /** Who changed what, newest first. */
  audit(query: history.AuditQuery = {}): AsyncGenerator<history.AuditEntry> {
    return this.pages("/v1/audit", "entries", query);
  }

  /** The selected dead letters, oldest first. */
  deadLetters(subscription: string, selection: history.Selection = {}): AsyncGenerator<history.DeadLetter> {
    return this.#events(lettersPath(subscription), selection);
  }

  /** The selected dead letters in groups by cause and error, largest first. */
  async deadLetterSummary(subscription: string, selection: history.Selection = {}): Promise<history.DeadLetterGroup[]> {
    const path = `${lettersPath(subscription)}/summary`;
    return (await this.#get<{ groups: history.DeadLetterGroup[] }>(path, selection)).groups;
  }

  /** Returns the selected dead letters to the backlog. */
  redrive(
    subscription: string,
    { data, ...request }: history.Selection & history.RedriveOptions = {},
  ): Promise<history.RepairAnswer> {
    const body = data === undefined ? {} : toWire(new NewEvent(data));
    return this.#act("POST", `${lettersPath(subscription)}/redrive`, request, body);
  }

  /** Deletes the selected dead letters. */
  purge(subscription: string, request: history.Selection & history.PurgeOptions = {}): Promise<history.RepairAnswer> {
    return this.#act("DELETE", lettersPath(subscription), request);
  }

  /** Delivers the selected finished events again. It needs `since` or `ids`. */
  replay(subscription: string, request: history.EventSelection & history.ReplayOptions): Promise<history.RepairAnswer> {
    return this.#act("POST", `${subscriptionPath(subscription)}/replay`, request);
  }

  /** Stops a redrive or a replay that is listed under `repairs` in the status. */
  stopRepair(subscription: string, id: string): Promise<history.Repair> {
    return this.#transport.request("DELETE", `${subscriptionPath(subscription)}/repairs/${encodeURIComponent(id)}`);
  }

  async #act(
    method: string,
    path: string,
    { dryRun, atMost, rate, ...selection }: history.Selection & history.ReplayOptions,
    body: object = {},
  ): Promise<history.RepairAnswer> {
    // Most likely an unset variable, and leaving the field out would widen the selection.
    const unset = Object.entries(selection).find(([, value]) => value === undefined);
    if (unset) throw new TypeError(`${unset[0]} is undefined; leave it out to select any`);
    const request = { ...body, ...fields(selection), rate, dry_run: dryRun, at_most: atMost };
    return this.#transport.request(method, path, request, REPAIR_WAIT_MS);
  }

  #get<Answer>(path: string, query: object): Promise<Answer> {
    const texts = Object.entries(fields(query)).map(([name, value]): [string, string] => [name, String(value)]);
    return this.#transport.request("GET", `${path}?${new URLSearchParams(texts).toString()}`);
  }

  protected async *pages<Item>(path: string, field: string, query: object): AsyncGenerator<Item> {
    let after: string | undefined;
    do {
      const page = await this.#get<Record<string, unknown>>(path, { ...query, limit: PAGE_SIZE, after });
      yield* page[field] as Item[];
      after = (page.next as string | null) ?? undefined;
    } while (after !== undefined);
  }

  async *#events<Event extends history.StoredEvent>(path: string, query: object): AsyncGenerator<Event> {
    for await (const event of this.pages<Encoded<Event>>(path, "events", { ...query, encoding: "base64" })) {
      yield withBody(event);
    }
  }
}

export function subscriptionPath(subscription: string): string {
  return `/v1/subscriptions/${encodeURIComponent(subscription)}`;
}

export function topicPath(topic: string): string {
  return `/v1/topics/${encodeURIComponent(topic)}`;
}

function lettersPath(subscription: string): string {
  return `${subscriptionPath(subscription)}/dead-letters`;
}

function fields(given: object): Record<string, unknown> {
  const entries = Object.entries(given as Record<string, unknown>).filter(([, value]) => value !== undefined);
  const isTime = (name: string): boolean => name === "since" || name === "until";
  return Object.fromEntries(entries.map(([name, value]) => [name, isTime(name) ? timeText(value as Time) : value]));
}

function withBody<Event>({ base64, ...event }: Encoded<Event>): Event {
  return { ...event, body: Buffer.from(base64, "base64") } as Event;
}
