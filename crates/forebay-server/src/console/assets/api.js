// Calls to the HTTP API. Paths are relative, so the console also works under a proxy's prefix.

import { queryString } from "./address.js";
import { setServerTime } from "./time.js";

const TOKEN = "forebay-token";
const READ_PATIENCE_MS = 30_000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (secret) => sessionStorage.setItem(TOKEN, secret),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** `status` is 0 if Forebay itself did not answer. */
export class ApiError extends Error {
  constructor(status, detail, method) {
    super(detail);
    this.status = status;
    this.isOfWrite = method !== "GET";
  }
}

export const subscriptionPath = (name) => `v1/subscriptions/${encodeURIComponent(name)}`;
export const lettersPath = (name) => `${subscriptionPath(name)}/dead-letters`;
export const topicPath = (name) => `v1/topics/${encodeURIComponent(name)}`;

function authorization(secret) {
  // A header's value is bytes.
  return secret ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(secret))}` } : {};
}

async function exchange(method, path, body, signal, secret = token.get()) {
  let response, answer;
  try {
    const headers = authorization(secret);
    response = await fetch(path, { method, headers, signal, cache: "no-store", body: JSON.stringify(body) });
    answer = await response.json();
  } catch {
    const what = response ? `the answer (${response.status}) was not Forebay's` : "the server did not answer";
    throw new ApiError(0, what, method);
  }
  if (response.status === 401 && secret === token.get()) {
    dispatchEvent(new CustomEvent("unauthorized", { detail: answer.detail }));
  }
  return [response, answer];
}

export async function call(method, path, body, signal) {
  const [response, answer] = await exchange(method, path, body, signal);
  if (!response.ok) throw new ApiError(response.status, answer.detail ?? response.statusText, method);
  const now = answer.as_of ?? answer.subscriptions?.[0]?.as_of;
  if (now) setServerTime(now);
  return answer;
}

const patience = () => AbortSignal.timeout(READ_PATIENCE_MS);

export const get = (path, query) => call("GET", path + queryString(query), undefined, patience());
export const post = (path, body, signal) => call("POST", path, body, signal);

/** A probe's answer is as good with 503 as with 200. Without a token it is just the status word. */
export const probe = async (path) => (await exchange("GET", path, undefined, patience(), null))[1];
