import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import http from "node:http";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import { Client, SignatureError, verifySignature } from "forebay";
import { Webhook } from "standardwebhooks";

import { listen, Server, table, until } from "./harness.js";

const [SECRET, OTHER] = ["a", "b"].map((byte) => `whsec_${Buffer.from(byte.repeat(32)).toString("base64")}`);
const BODY = '{"name": "é"}';

function signed(secret = SECRET, ageMinutes = 0) {
  const at = new Date(Date.now() - ageMinutes * 60_000);
  const signature = new Webhook(secret).sign("id-1", at, BODY);
  return { "Webhook-Id": "id-1", "Webhook-Timestamp": String(Math.floor(at / 1000)), "Webhook-Signature": signature };
}

test("the server's signature passes here and in the official library", async (t) => {
  const pushes = [];
  const hook = http.createServer(async (request, response) => {
    pushes.push({ body: await buffer(request), headers: request.headers });
    response.end();
  });
  const settings = { topics: ["t"], target: await listen(t, hook), signing_secret: SECRET, order_by: "topic" };
  const server = await Server.started(t, table("subscriptions.s", settings));
  await new Client(server.url).publishBatch("t", [{ name: "é" }, Uint8Array.of(255, 254)]);
  await until(() => pushes.length === 2);
  assert.deepEqual(new Webhook(SECRET).verify(pushes[0].body, pushes[0].headers), { name: "é" });
  for (const { body, headers } of pushes) {
    verifySignature(SECRET, body, headers);
    assert.throws(() => verifySignature(SECRET, body.subarray(1), headers), SignatureError);
  }
});

test("any of several secrets and signatures will do", () => {
  const headers = new globalThis.Headers(signed());
  headers.set("webhook-signature", `v2,x ${signed(OTHER)["Webhook-Signature"]} ${headers.get("webhook-signature")}`);
  verifySignature(SECRET.replace("whsec_", ""), BODY, headers);
  verifySignature([OTHER, SECRET], BODY, signed());
  assert.throws(() => verifySignature([], BODY, signed()), SignatureError);
  assert.throws(() => verifySignature("", BODY, signed()), /empty/);
});

test("a wrong or old signature is refused with its cause", () => {
  for (const [headers, message] of [
    [signed(OTHER), /does not match/],
    [{ ...signed(), "Webhook-Id": "id-2" }, /does not match/],
    [{ ...signed(), "Webhook-Signature": "v1,é" }, /does not match/],
    [signed(SECRET, 6), /within 300 seconds/],
    [signed(SECRET, -6), /within 300 seconds/],
    [{ ...signed(), "Webhook-Timestamp": "NaN" }, /within 300 seconds/],
    [{}, /webhook-id header is missing/],
  ]) {
    assert.throws(() => verifySignature(SECRET, BODY, headers), { name: "SignatureError", message });
  }
});
