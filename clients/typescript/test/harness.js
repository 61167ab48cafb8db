// The real binary (FOREBAY_BIN, or by default the debug build), and a relay that can lose an answer.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import net from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import process from "node:process";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath, URL } from "node:url";

const BINARY = resolve(
  process.env.FOREBAY_BIN ?? fileURLToPath(new URL("../../../target/debug/forebay", import.meta.url)),
);
export const HOST = "127.0.0.1";
export const PATIENCE = 60_000;

// A developer's own settings must not point a test at a real server.
for (const name of ["FOREBAY_URL", "FOREBAY_TOKEN", "FOREBAY_TOKEN_FILE", "FOREBAY_CA_FILE"]) delete process.env[name];

export async function until(condition, what = () => String(condition)) {
  for (const deadline = Date.now() + PATIENCE; Date.now() < deadline; await setTimeout(20)) {
    if (await condition()) return;
  }
  assert.fail(`timed out waiting for ${what()}`);
}

export function table(name, keys) {
  const lines = Object.entries(keys).map(([key, value]) => `${key} = ${JSON.stringify(value)}\n`);
  return `[${name}]\n${lines.join("")}`;
}

export const range = (length) => Array.from({ length }, (_, n) => n);

/** Starts `listener` on a free port until the test ends, and returns its URL. */
export async function listen(t, listener) {
  await once(listener.listen(0, HOST), "listening");
  t.after(() => listener.close());
  return `http://${HOST}:${listener.address().port}`;
}

export class Server {
  #process;
  #log = "";
  token;

  /** Not yet started. */
  static async create(t) {
    const [server, probe] = [new Server(), net.createServer()];
    server.url = await listen(t, probe);
    server.port = probe.address().port;
    await once(probe.close(), "close");
    server.folder = mkdtempSync(join(tmpdir(), "forebay-"));
    t.after(async () => {
      await server.kill();
      rmSync(server.folder, { recursive: true });
    });
    return server;
  }

  static async started(t, ...config) {
    return (await Server.create(t)).start(...config);
  }

  async start(...config) {
    if (config.length) writeFileSync(join(this.folder, "forebay.toml"), config.join("\n"));
    this.#process = spawn(BINARY, ["serve", "--listen", `${HOST}:${this.port}`], { cwd: this.folder });
    for (const output of [this.#process.stdout, this.#process.stderr]) output.on("data", (text) => (this.#log += text));
    await until(() => this.#listens());
    return this;
  }

  async #listens() {
    assert.equal(this.#process.exitCode, null, this.#log);
    const socket = net.connect(this.port, HOST);
    return once(socket, "connect").then(
      () => socket.destroy(),
      () => false,
    );
  }

  async kill() {
    if (this.#process?.kill("SIGKILL")) await once(this.#process, "exit");
  }

  async get(path) {
    const headers = { Connection: "close", ...(this.token && { Authorization: `Bearer ${this.token}` }) };
    return (await globalThis.fetch(this.url + path, { headers })).json();
  }

  /** The bodies that a topic holds. */
  async holds(topic) {
    return (await this.get(`/v1/topics/${topic}/events`)).events.map((event) => event.data);
  }

  /** Waits until the subscription exists and its ledger shows these counts. */
  async settles(subscription, counts) {
    let ledger;
    const shows = async () => {
      ({ ledger } = await this.get(`/v1/subscriptions/${subscription}`));
      return Object.entries(counts).every(([name, count]) => ledger?.[name] === count);
    };
    await until(shows, () => `${JSON.stringify(counts)} in ${JSON.stringify(ledger)}`);
  }
}

/** Passes bytes to and from the server, and hangs up in place of each of the next `answersToLose` answers. */
export async function startRelay(t, server) {
  let sent = "";
  const relay = { answersToLose: 0, count: (text) => sent.split(text).length - 1 };
  const listener = net.createServer({ noDelay: true }, (client) => {
    const upstream = net.connect({ port: server.port, host: HOST, noDelay: true });
    const hangUp = () => [client, upstream].forEach((socket) => socket.destroy());
    for (const socket of [client, upstream]) socket.on("error", hangUp).on("close", hangUp);
    client.on("data", (data) => (sent += data)).pipe(upstream);
    upstream.on("data", (data) => {
      if (relay.answersToLose === 0) return client.write(data);
      relay.answersToLose--;
      hangUp();
    });
  });
  return Object.assign(relay, { url: await listen(t, listener) });
}
