// Calls to the HTTP API. Paths are relative, so the console also works under a proxy's prefix.

const TOKEN = "forebay-token";
const READ_PATIENCE_MS = 30_000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (secret) => sessionStorage.setItem(TOKEN, secret),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** `status` is 0 if Forebay itself did not answer. */
export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const subscriptionPath = (name) => `v1/subscriptions/${encodeURIComponent(name)}`;
export const topicPath = (name) => `v1/topics/${encodeURIComponent(name)}`;

function authorization(secret) {
  // A header's value is bytes.
  return secret ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(secret))}` } : {};
}

export async function call(method, path, body, signal) {
  const secret = token.get();
  let response, answer;
  try {
    const headers = authorization(secret);
    response = await fetch(path, { method, headers, signal, cache: "no-store", body: JSON.stringify(body) });
    answer = await response.json();
  } catch {
    const what = response ? `the answer (${response.status}) was not Forebay's` : "the server did not answer";
    throw new ApiError(0, what);
  }
  if (response.status === 401 && secret === token.get()) dispatchEvent(new Event("unauthorized"));
  if (!response.ok) throw new ApiError(response.status, answer.detail ?? response.statusText);
  return answer;
}

export const get = (path) => call("GET", path, undefined, AbortSignal.timeout(READ_PATIENCE_MS));
export const post = (path, body, signal) => call("POST", path, body, signal);
