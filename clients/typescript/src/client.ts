/** The HTTP API, a method for each route that a producer or consumer needs. */

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";

import { asForebayError } from "./errors.js";
import { type Entry, Event, NewEvent, type PublishOptions, type Pulled, toWire } from "./events.js";
import type { Attempt, Repair } from "./history.js";
import { Transport } from "./http.js";
import { Operations, subscriptionPath, topicPath } from "./operations.js";
import { type ResolvedSettings, type Settings, toTable } from "./settings.js";
import { backoffMs, type Duration, durationText, sleep } from "./time.js";
import type { IssuedToken, Scopes } from "./tokens.js";

const DEFAULT_URL = "http://127.0.0.1:4710";
export const RECEIPTS_MAX = 10_000;
/** The server ends a test delivery by then. */
const TEST_WAIT_MS = 30_000;

export interface ClientOptions {
  /** By default FOREBAY_TOKEN, or what the file FOREBAY_TOKEN_FILE holds. */
  token?: string;
  /** A PEM file of certificate authorities to trust; by default FOREBAY_CA_FILE. */
  caFile?: string;
  /** Milliseconds for one request; by default 30,000. */
  timeout?: number;
  /** Milliseconds for all the tries of one publish; by default 30,000. */
  retryFor?: number;
}

export interface PullOptions {
  max?: number;
  /** Milliseconds to wait for a first event. */
  wait?: number;
  lease?: Duration;
  /** Receipts to acknowledge first. */
  ack?: string[];
}

export interface NackOptions {
  reason?: string;
  /** In place of the backoff. */
  delay?: Duration;
  /** Blames the consumer and not the event. */
  unavailable?: boolean;
}

/** How many of a call's receipts were good. One is stale once its lease ran out, and after a seek or a restart. */
export interface Settled {
  accepted: number;
  stale: number;
}

type Count =
  "received" | "acked" | "filtered" | "skipped" | "discarded" | "lost" | "dead" | "pending" | "delayed" | "lag";

/** A subscription's status, as the server writes it. */
export interface Status {
  name: string;
  topics: string[];
  state: string;
  circuit_state: string;
  lag_seconds: number;
  seconds_until_loss: number | null;
  loss_unknown: boolean;
  ledger: Record<Count, number> & { exact: boolean };
  repairs: Repair[];
  settings: ResolvedSettings;
  origins: Record<string, string>;
  [other: string]: unknown;
}

export interface SubscriptionQuery {
  topic?: string;
  state?: string;
  /** "NAME:VALUE". */
  label?: string;
  /** A part of the name. */
  search?: string;
}

/** A connection to one server. `url` defaults to FOREBAY_URL. */
export class Client extends Operations {
  readonly #transport: Transport;
  readonly #retryFor: number;
  readonly #topicsWithoutDedup = new Set<string>();

  constructor(url?: string, { token, caFile, timeout = 30_000, retryFor = 30_000 }: ClientOptions = {}) {
    const { FOREBAY_URL, FOREBAY_TOKEN, FOREBAY_TOKEN_FILE, FOREBAY_CA_FILE } = process.env;
    const secret = (token || FOREBAY_TOKEN || (FOREBAY_TOKEN_FILE && readFileSync(FOREBAY_TOKEN_FILE, "utf8")))?.trim();
    const transport = new Transport(url || FOREBAY_URL || DEFAULT_URL, secret, caFile || FOREBAY_CA_FILE, timeout);
    super(transport);
    this.#transport = transport;
    this.#retryFor = retryFor;
  }

  /** Closes idle connections. They never keep the process alive. */
  close(): void {
    this.#transport.close();
  }

  /** Stores one event and returns its id. Bytes go as they are, a string as text, and anything else as JSON. */
  async publish(topic: string, data: unknown, options?: PublishOptions): Promise<string> {
    const [id] = await this.publishBatch(topic, [new NewEvent(data, options)]);
    return id as string;
  }

  /** Stores up to 10,000 events in one request and returns their ids. Each is a `NewEvent`, or just its data. */
  async publishBatch(topic: string, events: Iterable<unknown>): Promise<string[]> {
    const entries = Array.from(events, (event) => toWire(event instanceof NewEvent ? event : new NewEvent(event)));
    if (entries.length === 0) return [];
    if (!this.#retryFor || this.#topicsWithoutDedup.has(topic)) return this.#store(topic, entries);
    const batch = randomUUID();
    const keyed = entries.map((entry, at) => ({
      ...entry,
      idempotency_key: entry.idempotency_key ?? `${batch}-${at}`,
    }));
    try {
      return await this.#store(topic, keyed);
    } catch (caught) {
      const error = asForebayError(caught);
      if (error.status !== 422 || !error.detail.includes("idempotency")) throw error;
    }
    // Some brokers keep no idempotency keys. Only success proves that they were the cause of the refusal.
    const ids = await this.#store(topic, entries);
    this.#topicsWithoutDedup.add(topic);
    return ids;
  }

  async #store(topic: string, events: Entry[]): Promise<string[]> {
    const path = `${topicPath(topic)}/batch`;
    const repeatable = events.every((entry) => entry.idempotency_key !== undefined);
    const deadline = performance.now() + this.#retryFor;
    for (let failures = 0, maybeStored = false; ; failures++) {
      try {
        return (await this.#transport.request<{ ids: string[] }>("POST", path, { events })).ids;
      } catch (caught) {
        const error = asForebayError(caught);
        maybeStored = error.outcomeUnknown ||= maybeStored;
        const wait = error.retryAfter ?? backoffMs(failures);
        if (!error.transient || (maybeStored && !repeatable) || performance.now() + wait > deadline) throw error;
        await sleep(wait);
      }
    }
  }

  /** Creates the subscription, or changes just these settings of it. */
  async subscribe(subscription: string, topics: string | readonly string[], settings: Settings = {}): Promise<void> {
    warn(await this.#transport.request("PATCH", subscriptionPath(subscription), toTable(topics, settings)));
  }

  /** Creates the subscription, or replaces all its settings and keeps its place. */
  async replaceSubscription(
    subscription: string,
    topics: string | readonly string[],
    settings: Settings = {},
  ): Promise<void> {
    warn(await this.#transport.request("PUT", subscriptionPath(subscription), toTable(topics, settings)));
  }

  /** The subscription's status: its state, ledger, lag in seconds and settings. */
  status(subscription: string): Promise<Status> {
    return this.#transport.request("GET", subscriptionPath(subscription));
  }

  /** The status of each subscription, by name. */
  subscriptions(query: SubscriptionQuery = {}): AsyncGenerator<Status> {
    return this.pages("/v1/subscriptions", "subscriptions", query);
  }

  /** Deletes it, with its backlog and dead letters. */
  deleteSubscription(subscription: string): Promise<void> {
    return this.#transport.request("DELETE", subscriptionPath(subscription));
  }

  /** Stops its deliveries. */
  pause(subscription: string): Promise<Status> {
    return this.#steer(subscription, "pause");
  }

  /** Starts the deliveries of a paused, disabled or expired subscription again. */
  resume(subscription: string): Promise<Status> {
    return this.#steer(subscription, "resume");
  }

  /** Pushes one made-up event to its target, and says how that went. */
  testDelivery(subscription: string): Promise<Attempt> {
    return this.#steer(subscription, "test", {}, TEST_WAIT_MS);
  }

  /** Returns a new signing secret. The earlier one signs too, for as long as `overlap`. */
  async rotateSecret(subscription: string, overlap: Duration = "24h"): Promise<string> {
    const body = { overlap: durationText(overlap) };
    return (await this.#steer<{ signing_secret: string }>(subscription, "rotate-secret", body)).signing_secret;
  }

  /** A token that expires, with no more rights than this client's. */
  issueToken(expiresIn: Duration, scopes: Scopes): Promise<IssuedToken> {
    return this.#transport.request("POST", "/v1/tokens", { ...scopes, expires_in: durationText(expiresIn) });
  }

  #steer<Answer>(subscription: string, action: string, body: object = {}, wait = 0): Promise<Answer> {
    return this.#transport.request("POST", `${subscriptionPath(subscription)}/${action}`, body, wait);
  }

  /** Leases events. */
  async pull<Data = unknown>(subscription: string, options: PullOptions = {}): Promise<Event<Data>[]> {
    const { max, wait, lease, ack } = options;
    const body = { max, ack, wait: durationText(wait), lease: durationText(lease), encoding: "base64" };
    const answer = await this.#transport.request<{ events: Pulled[] }>(
      "POST",
      `${subscriptionPath(subscription)}/pull`,
      body,
      wait,
    );
    return answer.events.map((pulled) => new Event<Data>(pulled));
  }

  /** Finishes events, durably. */
  ack(subscription: string, receipts: string[]): Promise<Settled> {
    return this.#settle(subscription, "ack", receipts);
  }

  /** Fails events. */
  nack(subscription: string, receipts: string[], { reason, delay, unavailable }: NackOptions = {}): Promise<Settled> {
    return this.#settle(subscription, "nack", receipts, { reason, delay: durationText(delay), unavailable });
  }

  /** Starts the events' leases afresh. */
  extend(subscription: string, receipts: string[], lease?: Duration): Promise<Settled> {
    return this.#settle(subscription, "extend", receipts, { lease: durationText(lease) });
  }

  /** Gives events back untried: they keep their places and spend no attempt. */
  release(subscription: string, receipts: string[]): Promise<Settled> {
    return this.#settle(subscription, "release", receipts);
  }

  async #settle(subscription: string, action: string, receipts: string[], options?: object): Promise<Settled> {
    const total = { accepted: 0, stale: 0 };
    for (let start = 0; start < receipts.length; start += RECEIPTS_MAX) {
      const body = { ...options, receipts: receipts.slice(start, start + RECEIPTS_MAX) };
      const answer = await this.#transport.request<Settled>(
        "POST",
        `${subscriptionPath(subscription)}/${action}`,
        body,
      );
      total.accepted += answer.accepted;
      total.stale += answer.stale;
    }
    return total;
  }
}

/** Of settings that defeat each other. */
function warn({ warnings = [] }: { warnings?: string[] }): void {
  for (const warning of warnings) process.emitWarning(warning, "ForebayWarning");
}
