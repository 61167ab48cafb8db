/** JSON over kept-alive HTTP connections. */

import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { text } from "node:stream/consumers";
import tls from "node:tls";

import { ForebayError } from "./errors.js";

/** Middleboxes forget quiet connections without telling either end. */
const IDLE_MS_MAX = 15_000;

export class Transport {
  readonly #url: string;
  readonly #agent: http.Agent;
  readonly #headers: http.OutgoingHttpHeaders;
  readonly #timeout: number;

  constructor(url: string, token: string | undefined, caFile: string | undefined, timeout: number) {
    const parts = URL.canParse(url) ? new URL(url) : undefined;
    if (!parts || !["http:", "https:"].includes(parts.protocol) || parts.username || parts.password) {
      throw new TypeError("the URL must look like http://HOST:PORT or https://HOST:PORT");
    }
    if (token && /[^ -~]/.test(token)) throw new TypeError("the token has characters that a header cannot carry");
    const pooling = { keepAlive: true, timeout: IDLE_MS_MAX };
    const ca = caFile ? [...tls.rootCertificates, readFileSync(caFile, "utf8")] : undefined;
    this.#url = parts.origin + parts.pathname.replace(/\/$/, "");
    this.#agent = parts.protocol === "https:" ? new https.Agent({ ...pooling, ca }) : new http.Agent(pooling);
    this.#headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
    this.#timeout = timeout;
  }

  /** Sends one request, which the server may hold for `wait` milliseconds, and returns its JSON answer. */
  async request<Answer>(method: string, path: string, body?: unknown, wait = 0): Promise<Answer> {
    const [response, answer] = await this.#exchange(method, path, JSON.stringify(body), wait);
    const status = response.statusCode ?? 0;
    const json = parsed(answer);
    if (status < 200 || status >= 300) throw refusal(response, json);
    if (json === undefined && status !== 204)
      throw new ForebayError(`the server at ${this.#url} is not Forebay`, { status });
    return json as Answer;
  }

  close(): void {
    for (const socket of Object.values(this.#agent.freeSockets).flat()) socket?.destroy();
  }

  #exchange(method: string, path: string, body: string, wait: number): Promise<[http.IncomingMessage, string]> {
    return new Promise((resolve, reject) => {
      // Node states no length for the body of a DELETE, which would then be read as empty.
      const headers = body ? { ...this.#headers, "content-length": Buffer.byteLength(body) } : this.#headers;
      const options = { method, headers, agent: this.#agent, timeout: this.#timeout + wait };
      const secure = this.#agent instanceof https.Agent;
      const request = (secure ? https : http).request(this.#url + path, options);
      let connected = false;
      const fail = (cause: Error): void => reject(this.#failure(cause, connected, request));
      request.on("socket", (socket) => {
        connected = request.reusedSocket;
        if (!connected) socket.once(secure ? "secureConnect" : "connect", () => (connected = true));
      });
      request.on("response", (response) => void text(response).then((answer) => resolve([response, answer]), fail));
      request.on("timeout", () => request.destroy(new Error("timed out")));
      request.on("error", fail);
      request.end(body);
    });
  }

  #failure(cause: NodeJS.ErrnoException, connected: boolean, request: http.ClientRequest): ForebayError {
    const why = cause.message || cause.code;
    if (connected) {
      const facts = { transient: true, outcomeUnknown: true, cause };
      return new ForebayError(`the server at ${this.#url} did not answer: ${why}`, facts);
    }
    const untrusted = request.socket instanceof tls.TLSSocket && Boolean(request.socket.authorizationError);
    return new ForebayError(`cannot connect to ${this.#url}: ${why}`, { transient: !untrusted, cause });
  }
}

function parsed(answer: string): unknown {
  try {
    return JSON.parse(answer);
  } catch {
    return undefined;
  }
}

function refusal(
  { statusCode: status = 0, statusMessage, headers }: http.IncomingMessage,
  json: unknown,
): ForebayError {
  const detail = (json as { detail?: unknown } | null | undefined)?.detail;
  const outcomeUnknown = [500, 502, 503, 504].includes(status);
  return new ForebayError(typeof detail === "string" ? detail : `${status} ${statusMessage}`, {
    status,
    retryAfter: Number(headers["retry-after"]) * 1000 || undefined,
    transient: outcomeUnknown || status === 429,
    outcomeUnknown,
  });
}
