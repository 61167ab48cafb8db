import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";

import { Client, NewEvent } from "forebay";

import { PATIENCE, Server, startRelay, table, until } from "./harness.js";

const SUBSCRIPTION = table("subscriptions.s", { topics: ["t"], order_by: "none" });

test("a body comes back byte for byte", async (t) => {
  const client = new Client((await Server.started(t, SUBSCRIPTION)).url);
  for (const [data, body, contentType] of [
    [{ é: [1, null] }, '{"é":[1,null]}', "application/json"],
    [null, "null", "application/json"],
    ["héllo\r\n", "héllo\r\n", "text/plain; charset=utf-8"],
    [Buffer.from(' {"a": 1.0}\n'), ' {"a": 1.0}\n', "application/octet-stream"],
    [Uint8Array.of(1, 255, 0).subarray(1), [255, 0], "application/octet-stream"],
    [Uint8Array.of(7).buffer, [7], "application/octet-stream"],
  ]) {
    const id = await client.publish("t", data);
    const [event] = await client.pull("s", { wait: PATIENCE });
    assert.deepEqual([event.id, event.body, event.contentType], [id, Buffer.from(body), contentType]);
  }
  await assert.rejects(client.publish("t", undefined), TypeError);
});

test("every option reaches the consumer", async (t) => {
  const server = await Server.started(t, SUBSCRIPTION);
  const client = new Client(server.url);
  await client.publish("t", "later", { delay: 3_600_000 });
  await client.publish("t", "a,b", { key: "ké\ny", contentType: "text/csv", attributes: { Region: "eü" } });
  const [event] = await client.pull("s", { wait: PATIENCE });
  assert.deepEqual([event.topic, event.key, event.attempt, event.text], ["t", "ké\ny", 1, "a,b"]);
  assert.deepEqual([event.contentType, event.attributes], ["text/csv", { region: "eü" }]);
  assert.ok(Math.abs(Date.now() - event.publishedAt) < 300_000);
  assert.deepEqual(await client.ack("s", [event.receipt, "not-a-receipt"]), { accepted: 1, stale: 1 });
  await server.settles("s", { acked: 1, delayed: 1 });
});

test("a batch keeps its order, and a repeated key gets the first id", async (t) => {
  const server = await Server.started(t);
  const client = new Client(server.url);
  const first = await client.publish("t", 0, { idempotencyKey: "once" });
  const ids = await client.publishBatch("t", [1, new NewEvent(9, { idempotencyKey: "once" }), 1, new NewEvent(2)]);
  assert.equal(ids[1], first);
  assert.deepEqual(await server.holds("t"), [0, 1, 1, 2]);
});

test("a lost answer is retried and stores nothing twice", async (t) => {
  const server = await Server.started(t);
  const relay = await startRelay(t, server);
  relay.answersToLose = 2;
  await new Client(relay.url).publishBatch("t", [1, 2, 3]);
  assert.deepEqual([relay.count("POST "), await server.holds("t")], [3, [1, 2, 3]]);
});

test("where keys are refused none is sent, and an unknown outcome is not retried", async (t) => {
  const [url, topic] = [process.env.AMQP_URL, `node-${randomUUID()}`];
  assert.ok(url, "AMQP_URL is not set: run under scripts/with-brokers");
  const server = await Server.started(
    t,
    table("backends.r", { url }),
    table(`topics.${topic}`, { backend: "r" }),
    table(`subscriptions.${topic}-s`, { topics: [topic] }),
  );
  await until(async () => (await server.get(`/v1/subscriptions/${topic}-s`)).state === "active");
  const relay = await startRelay(t, server);
  const client = new Client(relay.url);
  await client.publish(topic, 1);
  relay.answersToLose = 1;
  await assert.rejects(client.publish(topic, 2), { outcomeUnknown: true });
  await assert.rejects(client.publish(topic, 3, { idempotencyKey: "mine" }), /idempotency/);
  await server.settles(`${topic}-s`, { received: 2 });
});

test("a publish waits for a server that starts later, and knows that nothing was stored if none does", async (t) => {
  const server = await Server.create(t);
  const impatient = new Client(server.url, { retryFor: 200 }).publish("t", 1);
  await assert.rejects(impatient, { name: "ForebayError", outcomeUnknown: false, message: /cannot connect/ });
  await Promise.all([new Client(server.url, { retryFor: PATIENCE }).publish("t", 2), server.start()]);
  assert.deepEqual(await server.holds("t"), [2]);
});

test("a blocked publish honours Retry-After", async (t) => {
  const server = await Server.started(
    t,
    table("server", { publish_timeout: "10ms" }),
    `${SUBSCRIPTION}max_backlog = 1`,
  );
  const [relay, direct] = [await startRelay(t, server), new Client(server.url)];
  await direct.publish("t", 1);
  await assert.rejects(new Client(relay.url, { retryFor: 500 }).publish("t", 2), { status: 429 });
  assert.equal(relay.count("POST "), 1);

  const blocked = new Client(relay.url, { retryFor: PATIENCE }).publish("t", 2);
  await until(() => relay.count("POST ") >= 3);
  const [event] = await direct.pull("s", { wait: PATIENCE });
  await Promise.all([direct.ack("s", [event.receipt]), blocked]);
  assert.deepEqual(await server.holds("t"), [1, 2]);
});

test("a refusal carries the server's status and reason", async (t) => {
  const token = "shop-secret-0123456789";
  const { url } = await Server.started(t, table("tokens.shop", { secret: token, publish: ["t"] }));
  await assert.rejects(new Client(url).publish("t", 1), { status: 401 });
  const oversized = new Client(url, { token }).publish("t", "x".repeat(2_000_000));
  await assert.rejects(oversized, { status: 413, detail: /max_event_size/ });
});

test("HTTPS needs a trusted authority", async (t) => {
  const server = await Server.create(t);
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test";
  const files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem";
  execFileSync("openssl", `${request} ${files}`.split(" "), { cwd: server.folder, stdio: "pipe" });
  await server.start(table("server", { tls_cert: "cert.pem", tls_key: "key.pem" }));
  const url = server.url.replace("http:", "https:");
  await assert.rejects(new Client(url).publish("t", 1), { transient: false, message: /certificate/ });
  assert.ok(await new Client(url, { caFile: join(server.folder, "cert.pem") }).publish("t", 1));
});

test("a wrong URL or token is refused without being repeated", () => {
  const discreet = (error) => error instanceof TypeError && !error.message.includes("secret");
  assert.throws(() => new Client("localhost:4710"), discreet);
  assert.throws(() => new Client("http://a:secret@b"), discreet);
  assert.throws(() => new Client(undefined, { token: "secret\nx" }), discreet);
});
