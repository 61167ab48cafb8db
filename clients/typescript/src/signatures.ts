/** Signed pushes, as Standard Webhooks defines them. */

import { createHmac, randomBytes, timingSafeEqual } from "node:crypto";

import { SignatureError } from "./errors.js";

/** Those of `fetch`, or of Node's `http` and the frameworks on it. */
type RequestHeaders = Iterable<[string, string]> | Record<string, string | string[] | undefined>;

/**
 * Throws `SignatureError` unless this push was signed with `secret` within `tolerance` milliseconds of now.
 *
 * `body` is the request's raw bytes. While a secret is being replaced, pass a list of both.
 */
export function verifySignature(
  secret: string | readonly string[],
  body: Uint8Array | string,
  headers: RequestHeaders,
  { tolerance = 300_000 }: { tolerance?: number } = {},
): void {
  const keys = [secret].flat().map(key);
  const pairs = Symbol.iterator in headers ? [...headers] : Object.entries(headers);
  const header = (wanted: string): string => {
    const value = pairs.find(([name]) => name.toLowerCase() === wanted)?.[1];
    if (value === undefined) throw new SignatureError(`the ${wanted} header is missing`);
    return [value].flat().join(" ");
  };
  const [id, timestamp, signatures] = [header("webhook-id"), header("webhook-timestamp"), header("webhook-signature")];
  if (!/^\d+$/.test(timestamp) || Math.abs(Date.now() - Number(timestamp) * 1000) > tolerance) {
    throw new SignatureError(`the webhook-timestamp header is not within ${tolerance / 1000} seconds of now`);
  }
  const sign = (key: Buffer): string =>
    createHmac("sha256", key).update(`${id}.${timestamp}.`).update(body).digest("base64");
  const expected = keys.map((key) => Buffer.from(`v1,${sign(key)}`));
  const offered = signatures.split(" ").map((signature) => Buffer.from(signature));
  if (!expected.some((one) => offered.some((other) => one.length === other.length && timingSafeEqual(one, other)))) {
    throw new SignatureError("the signature does not match");
  }
}

/** A random secret, for a subscription's `signing_secret`. */
export function newSigningSecret(): string {
  return `whsec_${randomBytes(32).toString("base64")}`;
}

function key(secret: string): Buffer {
  const key = Buffer.from(secret.replace(/^whsec_/, ""), "base64");
  if (key.length === 0) throw new TypeError("the signing secret is empty");
  return key;
}
