/** What the client throws, and what a handler may throw. */

import type { Duration } from "./time.js";

type Facts = Partial<Pick<ForebayError, "status" | "retryAfter" | "transient" | "outcomeUnknown" | "cause">>;

/** The server refused a request, or did not answer. */
export class ForebayError extends Error {
  override name = "ForebayError";
  /** The HTTP status; undefined if there was no answer. */
  readonly status: number | undefined;
  /** The milliseconds that the server asked to wait. */
  readonly retryAfter: number | undefined;
  /** The same request may succeed later. */
  readonly transient: boolean;
  /** The request may have taken effect. */
  outcomeUnknown: boolean;

  constructor(
    readonly detail: string,
    facts: Facts = {},
  ) {
    super(detail, facts);
    this.status = facts.status;
    this.retryAfter = facts.retryAfter;
    this.transient = facts.transient ?? false;
    this.outcomeUnknown = facts.outcomeUnknown ?? false;
  }
}

/** For a `catch` that handles only the server's failures: anything else is thrown on. */
export function asForebayError(error: unknown): ForebayError {
  if (error instanceof ForebayError) return error;
  throw error;
}

/** A push is not signed with the secret, or not recently. */
export class SignatureError extends Error {
  override name = "SignatureError";
}

/** Thrown by a handler: this event failed, and is tried again after `delay` in place of the backoff. */
export class RetryLater extends Error {
  override name = "RetryLater";

  constructor(
    readonly delay: Duration,
    reason = "the handler asked for a retry",
  ) {
    super(reason);
  }
}

/** Thrown by a handler: something that it needs is down. An outage spends none of the event's attempts. */
export class Unavailable extends Error {
  override name = "Unavailable";

  constructor(
    reason = "the handler is unavailable",
    readonly delay?: Duration,
  ) {
    super(reason);
  }
}
