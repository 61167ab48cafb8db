/** The events that one consumer holds, from their pull until the server has their outcome. */

import { type NackOptions, RECEIPTS_MAX } from "./client.js";
import type { Event } from "./events.js";

/** How much work to hold beyond what is running. More would keep events from other processes. */
const PREFETCH_MS = 250;
/** How long an ack waits for a pull to carry it. */
const ACK_LINGER_MS = 50;
/** A longer timer would fire at once. */
const TIMER_MS_MAX = 2 ** 31 - 1;

export interface Outcome {
  receipt: string;
  failure?: NackOptions;
  at: number;
}

/** Shared by the loop that pulls, the loop that reports, and the workers. */
export class Leases {
  readonly #waiting: Event[] = [];
  readonly #running = new Map<string, string>();
  /** In the order of finishing, since the server's breaker counts failures in a row. */
  #outcomes: Outcome[] = [];
  readonly #sleepers = new Set<() => void>();
  #unreportedFailures = 0;
  #busyWorkers = 0;
  #handlerMs = PREFETCH_MS * 2;
  #pulling = false;
  #stopping = false;
  #closed = false;

  /** Waits for a free worker. Returns how many events to ask for and the acks to carry; nothing once stopping. */
  async beginPull(workers: number, batchSize: number): Promise<{ max: number; ack: string[] } | undefined> {
    while (!this.#stopping && (this.#busyWorkers >= workers || this.#unreportedFailures > 0)) await this.#change();
    if (this.#stopping) return undefined;
    this.#pulling = true;
    const ahead = Math.floor((workers * PREFETCH_MS) / this.#handlerMs);
    const max = Math.min(workers - this.#busyWorkers + ahead, batchSize);
    return { max, ack: this.#takeRun().map((outcome) => outcome.receipt) };
  }

  /** Queues what a pull brought, and returns how many workers to start. */
  endPull(events: Event[], workers: number): number {
    this.#pulling = false;
    for (const event of events) {
      // If the server restarted under a running handler, that run will settle the new lease.
      if (this.#running.has(identity(event))) this.#running.set(identity(event), event.receipt);
      else this.#waiting.push(event);
    }
    const started = Math.min(this.#waiting.length, workers - this.#busyWorkers);
    this.#busyWorkers += started;
    return started;
  }

  failPull(acks: string[]): void {
    this.#pulling = false;
    this.#outcomes = [...acks.map((receipt) => ({ receipt, at: 0 })), ...this.#outcomes];
    this.#notify();
  }

  /** The next event for a worker. Nothing ends the worker. */
  startNext(): Event | undefined {
    const event = this.#stopping ? undefined : this.#waiting.shift();
    if (event) {
      this.#running.set(identity(event), event.receipt);
    } else {
      this.#busyWorkers--;
      this.#notify();
    }
    return event;
  }

  finish(event: Event, failure: NackOptions | undefined, began: number): void {
    const at = performance.now();
    this.#handlerMs += (at - began - this.#handlerMs) / 4;
    this.#outcomes.push({ receipt: this.#running.get(identity(event)) ?? event.receipt, failure, at });
    this.#running.delete(identity(event));
    if (failure) this.#unreportedFailures++;
    if (failure || this.#outcomes.length === 1) this.#notify();
  }

  /**
   * Waits for outcomes that no pull will carry soon: one failure, or a run of acks.
   *
   * Returns none of them at `deadline`, and undefined once closed with nothing left.
   */
  async beginReport(deadline: number): Promise<Outcome[] | undefined> {
    for (let now; (now = performance.now()) < deadline;) {
      const [oldest] = this.#outcomes;
      if (!oldest && this.#closed) return undefined;
      const due = Math.min(deadline, (oldest?.at ?? Infinity) + ACK_LINGER_MS);
      if (oldest && (this.#pulling || this.#stopping || this.#unreportedFailures > 0 || due <= now)) {
        return oldest.failure ? this.#outcomes.splice(0, 1) : this.#takeRun();
      }
      await this.#change(due - now);
    }
    return [];
  }

  endReport(outcomes: Outcome[], again: boolean): void {
    if (again) {
      this.#outcomes = [...outcomes, ...this.#outcomes];
    } else if (outcomes[0]?.failure) {
      this.#unreportedFailures--;
      this.#notify();
    }
  }

  receipts(): string[] {
    return [...[...this.#outcomes, ...this.#waiting].map((held) => held.receipt), ...this.#running.values()];
  }

  takeUnstarted(): string[] {
    return this.#waiting.splice(0).map((event) => event.receipt);
  }

  /** No further event starts. */
  stop(): void {
    this.#stopping = true;
    this.#notify();
  }

  /** Lets running handlers finish for `grace` milliseconds, and returns how many did not. */
  async close(grace: number): Promise<number> {
    const deadline = performance.now() + grace;
    while (this.#running.size > 0 && performance.now() < deadline) await this.#change(deadline - performance.now());
    this.#closed = true;
    this.#notify();
    return this.#running.size;
  }

  #takeRun(): Outcome[] {
    const failed = this.#outcomes.findIndex((outcome) => outcome.failure);
    return this.#outcomes.splice(0, failed < 0 ? RECEIPTS_MAX : Math.min(failed, RECEIPTS_MAX));
  }

  #change(timeout = TIMER_MS_MAX): Promise<void> {
    return new Promise((resolve) => {
      const wake = (): void => {
        clearTimeout(timer);
        this.#sleepers.delete(wake);
        resolve();
      };
      const timer = setTimeout(wake, Math.min(timeout, TIMER_MS_MAX));
      this.#sleepers.add(wake);
    });
  }

  #notify(): void {
    for (const wake of this.#sleepers) wake();
  }
}

function identity(event: Event): string {
  return `${event.topic} ${event.id}`;
}
