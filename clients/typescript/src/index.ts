/** Publish to Forebay, handle its events, and verify its signed pushes. */

export { App, type AppOptions, type HandlerOptions } from "./app.js";
export { Client, type ClientOptions, type NackOptions, type PullOptions } from "./client.js";
export type { Settled, Status, SubscriptionQuery } from "./client.js";
export type { Handler } from "./consumer.js";
export { ForebayError, RetryLater, SignatureError, Unavailable } from "./errors.js";
export { Event, NewEvent, type PublishOptions } from "./events.js";
export type * from "./history.js";
export { Outbox, type Queryable } from "./outbox.js";
export type { Match, ResolvedSettings, Settings } from "./settings.js";
export { newSigningSecret, verifySignature } from "./signatures.js";
export type { Duration, Time } from "./time.js";
export type { IssuedToken, Scopes } from "./tokens.js";
