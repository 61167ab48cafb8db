import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import http from "node:http";
import { join } from "node:path";
import process from "node:process";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import { Client, newSigningSecret, verifySignature } from "../dist/index.js";
import { listen, range, Server, table, until } from "./harness.js";

const SCOPES = { publish: ["events"], consume: ["ep-*"], manage: ["ep-*"], subscribe: ["events"] };

async function platform(t) {
  const server = await Server.started(t, table("tokens.platform", { secret: "platform", ...SCOPES }));
  process.env.FOREBAY_TOKEN_FILE = join(server.folder, "token");
  writeFileSync(process.env.FOREBAY_TOKEN_FILE, "platform\n");
  return [new Client(server.url), server];
}

test("endpoints are listed, steered and deleted, and a token reaches one of them", async (t) => {
  const [client, server] = await platform(t);
  for (const n of range(3)) {
    await client.subscribe(`ep-${n}`, "events", { match: { customer: `${n}` }, labels: { plan: n ? "paid" : "free" } });
  }
  const names = async (query) => {
    const found = [];
    for await (const { name } of client.subscriptions(query)) found.push(name);
    return found;
  };
  assert.deepEqual(await names({ label: "plan:paid" }), ["ep-1", "ep-2"]);
  assert.equal((await client.pause("ep-2")).state, "paused");
  assert.deepEqual(await names({ state: "paused" }), ["ep-2"]);
  await client.deleteSubscription("ep-2");
  assert.deepEqual(await names(), ["ep-0", "ep-1"]);

  const customer = new Client(server.url, { token: (await client.issueToken(60_000, { consume: ["ep-1"] })).secret });
  assert.equal((await customer.status("ep-1")).name, "ep-1");
  await assert.rejects(customer.status("ep-0"), { status: 403 });
});

test("an endpoint is tested, disabled, given a new secret and resumed", async (t) => {
  const [client] = await platform(t);
  const pushes = [];
  let status = 410;
  const record = async (request, response) => {
    pushes.push([await buffer(request), request.headers]);
    response.writeHead(status, { connection: "close" }).end();
  };
  const [target, old] = [await listen(t, http.createServer(record)), newSigningSecret()];
  await client.subscribe("ep-1", "events", { target, signingSecret: old, retrySchedule: ["10ms"], disableOn: [410] });
  assert.equal((await client.testDelivery("ep-1")).status, 410);
  await client.publish("events", { n: 1 });
  await until(async () => (await client.status("ep-1")).state === "disabled");
  status = 204;
  const fresh = await client.rotateSecret("ep-1", "1h");
  await client.resume("ep-1");
  await until(() => pushes.length === 3);
  for (const secret of [old, fresh]) verifySignature(secret, ...pushes[2]);
});
