import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { readFileSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import { fileURLToPath, URL } from "node:url";

import ts from "typescript";

import { Client, NewEvent } from "../dist/index.js";
import { range, Server, until } from "./harness.js";

async function all(items) {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

test("declaring a subscription keeps what an operator has changed", async (t) => {
  const client = new Client((await Server.started(t)).url);
  await client.subscribe("s", "t", { maxAttempts: 2, rateLimit: 50 });
  await client.subscribe("s", "t", { maxAttempts: 3 });
  const settings = async () => (await client.status("s")).settings;
  assert.deepEqual([(await settings()).max_attempts, (await settings()).rate_limit], [3, 50]);
  await client.replaceSubscription("s", "t", { maxAttempts: 3 });
  assert.equal((await settings()).rate_limit, null);
});

test("the typed settings are the server's", async (t) => {
  const { schemas } = (await (await Server.started(t)).get("/openapi.json")).components;
  const table = readFileSync(new URL("../src/settings.ts", import.meta.url), "utf8").match(
    /interface Table {(.*?)^}/ms,
  );
  const keys = [...table[1].matchAll(/^ {2}(\w+):/gm)].map(([, key]) => key);
  assert.deepEqual(keys.sort(), Object.keys(schemas.SubscriptionSettings.properties).sort());
});

test("a misspelt setting or a wrong value does not compile", () => {
  const file = fileURLToPath(new URL("example.ts", import.meta.url));
  const lines = [
    'import type { Settings } from "../dist/settings.js";',
    'export const right: Settings = { maxAttempts: 3, retry_delay: "1s", maxBacklogAge: "none", filter: null };',
    "export const misspelt: Settings = { maxAtempts: 3 };",
    'export const wrong: Settings = { overflow: "drop" };',
  ];
  const options = { strict: true, module: ts.ModuleKind.NodeNext, types: [], lib: ["lib.es5.d.ts"] };
  const host = ts.createCompilerHost(options);
  const { readFile } = host;
  host.readFile = (name) => (name === file ? lines.join("\n") : readFile(name));
  const errors = ts.getPreEmitDiagnostics(ts.createProgram([file], options, host));
  assert.deepEqual(
    errors.map((error) => error.file.getLineAndCharacterOfPosition(error.start).line),
    [2, 3],
  );
});

test("failed events are found, explained and repaired", async (t) => {
  const server = await Server.started(t);
  const client = new Client(server.url);
  await client.subscribe("s", "t", { maxAttempts: 1, breakerThreshold: 0 });
  const ids = await client.publishBatch(
    "t",
    range(6).map((n) => new NewEvent({ n }, { key: `k${n}` })),
  );
  const pulled = await client.pull("s", { wait: 30_000 });
  const receipts = (from, to) => pulled.slice(from, to).map((event) => event.receipt);
  await client.nack("s", receipts(0, 3), { reason: "no such currency" });
  await client.nack("s", receipts(3, 4), { reason: "too large" });
  await client.ack("s", receipts(4, 6));

  const found = await all(client.search("t", { since: 3_600_000, filter: "data.n >= 4" }));
  assert.deepEqual(
    found.map((event) => Buffer.from(event.body).toString()),
    ['{"n":4}', '{"n":5}'],
  );
  const [tried] = await all(client.attempts("s", { key: "k3" }));
  assert.deepEqual([tried.id, tried.cause, tried.answer], [ids[3], "nack", "too large"]);
  assert.equal((await client.trace("t", ids[3])).subscriptions[0].history.length, 1);
  assert.deepEqual(
    (await client.deadLetterSummary("s")).map((group) => group.count),
    [3, 1],
  );
  assert.equal((await all(client.deadLetters("s", { ids: [ids[0], ids[3]], until: new Date() }))).length, 2);

  await assert.rejects(client.purge("s", { key: undefined }), TypeError);
  assert.deepEqual(await client.purge("s", { error: "currency", dryRun: true }), { selected: 3 });
  assert.equal((await client.redrive("s", { ids: [ids[3]], data: { n: 0 } })).redriven, 1);
  assert.deepEqual((await client.pull("s", { wait: 30_000 }))[0].data, { n: 0 });
  assert.equal((await client.replay("s", { since: "1h", key: "k5" })).replayed, 1);
  const { repair } = await client.redrive("s", { error: "currency", rate: 0.001 });
  assert.equal((await client.stopRepair("s", repair.id)).selected, 3);

  const actions = (await all(client.audit({ subject: "s" }))).map((entry) => entry.action);
  assert.ok(["change", "redrive", "replay"].every((action) => actions.includes(action)));
  await until(async () => (await client.timeline("s")).points.reduce((sum, point) => sum + point.failed, 0) === 4);
});

test("settings that defeat each other are a process warning", async (t) => {
  const client = new Client((await Server.started(t)).url);
  const emitted = t.mock.method(process, "emitWarning", () => {});
  await client.subscribe("s", "t", { retryDelay: "1h" });
  assert.match(emitted.mock.calls[0].arguments[0], /max_retry_delay/);
});

test("sources are listed with what has come in", async (t) => {
  const server = await Server.started(t, '[sources.in]\ntopic = "t"\nverify = "github"\nsecrets = ["a"]');
  await globalThis.fetch(`${server.url}/in/in`, { method: "POST", body: "{}" });
  const [{ name, stored, refused }] = await new Client(server.url).sources();
  assert.deepEqual([name, stored, refused], ["in", 0, 1]);
});

test("a finding is listed with its command, and again once it has cleared", async (t) => {
  const client = new Client((await Server.started(t)).url);
  await client.subscribe("s", "t", { maxAttempts: 1 });
  await client.publish("t", 1);
  const [event] = await client.pull("s", { wait: 30_000 });
  await client.nack("s", [event.receipt]);
  const letters = async (query) => (await client.findings(query)).find(({ code }) => code === "dead-letters");

  await until(letters);
  const raised = await letters();
  assert.match(raised.command, /^forebay dlq/);
  assert.ok(raised.until === null && "caused_by" in raised);
  await client.purge("s");
  await until(async () => !(await letters()));
  const cleared = await letters({ since: "1h" });
  assert.ok(Date.parse(cleared.until) > Date.parse(cleared.since));
});
