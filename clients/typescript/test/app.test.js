import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import process from "node:process";
import { test } from "node:test";

import { App, Client, RetryLater, Unavailable } from "forebay";

import { PATIENCE, range, Server, startRelay, table, until } from "./harness.js";

const newApp = (url, options) => new App(url, { logger: { warn() {}, error() {} }, ...options });

async function running(app, meanwhile) {
  await Promise.all([app.serve(), meanwhile().finally(() => app.stop())]);
}

/** A function whose calls end only in groups of `size`. */
function barrier(size) {
  const waiting = [];
  return () =>
    new Promise((resolve) => {
      if (waiting.push(resolve) === size) waiting.splice(0).forEach((release) => release());
    });
}

test("each order's events are handled in order, through failures", async (t) => {
  const server = await Server.started(t);
  const [app, done] = [newApp(server.url), range(5).map(() => [])];
  const options = { name: "s", sequentialBy: "order_id", profile: "fast", concurrency: 4, breakerThreshold: 0 };
  app.handler("t", options, ({ data, attempt }) => {
    if (data.n % 7 === 0 && attempt === 1) throw new Error("the first try fails");
    done[data.order_id].push(data.n);
  });
  await app.client.publishBatch(
    "t",
    range(100).map((n) => ({ order_id: n % 5, n })),
  );
  await running(app, () => server.settles("s", { acked: 100 }));
  assert.deepEqual(
    done,
    range(5).map((order) => range(20).map((n) => n * 5 + order)),
  );
  const { settings } = await app.client.status("s");
  assert.deepEqual([settings.order_by, settings.profile, settings.breaker_threshold], ["data.order_id", "fast", 0]);
});

for (const option of ["concurrency", "workers"]) {
  test(`as many calls run at once as ${option} asks, and no more`, async (t) => {
    const server = await Server.started(t);
    const [app, together] = [newApp(server.url), barrier(3)];
    let [inside, most] = [0, 0];
    app.handler("t", { name: "s", [option]: 3 }, async () => {
      most = Math.max(most, ++inside);
      await together();
      inside--;
    });
    await app.client.publishBatch("t", range(30));
    await running(app, () => server.settles("s", { acked: 30 }));
    assert.equal(most, 3);
  });
}

test("acks ride on the next pull", async (t) => {
  const server = await Server.started(t);
  const relay = await startRelay(t, server);
  await new Client(server.url).publishBatch("t", range(3000));
  const app = newApp(relay.url).handler("t", { name: "s" }, () => {});
  await running(app, () => server.settles("s", { acked: 3000 }));
  assert.ok(relay.count("/ack ") < relay.count('"ack":["'));
});

test("an error ends as a dead letter with its reason, and failures between successes open no breaker", async (t) => {
  const server = await Server.started(t);
  const app = newApp(server.url);
  app.handler("t", { name: "s", maxAttempts: 1, breakerThreshold: 5, breakerReset: "1h" }, async ({ data }) => {
    if (data % 2 === 0) throw new RangeError(`no \ud800 ${data}`);
  });
  await app.client.publishBatch("t", range(200));
  await running(app, () => server.settles("s", { acked: 100, dead: 100 }));
  const { events } = await server.get("/v1/subscriptions/s/dead-letters");
  assert.ok(events[0].error.endsWith(`RangeError: no \ufffd ${events[0].data}`), events[0].error);
});

test("Unavailable spends no attempt, and RetryLater replaces the backoff", async (t) => {
  const server = await Server.started(t);
  const [app, attempts] = [newApp(server.url), []];
  app.handler("t", { name: "s", retry_delay: "1h", max_retry_delay: "1h" }, ({ attempt }) => {
    if (attempts.push(attempt) < 3) throw new Unavailable("the database is down", 0);
    if (attempts.length === 3) throw new RetryLater(50);
  });
  await app.client.publish("t", 1);
  await running(app, () => server.settles("s", { acked: 1 }));
  assert.deepEqual(attempts, [1, 1, 1, 2]);
});

test("the lease is the timeout, however that is spelt", async (t) => {
  const server = await Server.started(t);
  await new Client(server.url).publish("t", 1);
  for (const [at, timeout] of ["90 Seconds", "1min 30sec", "90000millis", "90000000us"].entries()) {
    const relay = await startRelay(t, server);
    const app = newApp(relay.url);
    await app.handler("t", { name: `s${at}`, timeout }, () => app.stop()).serve();
    assert.ok(relay.count('"lease":"90000ms"') > 0, timeout);
  }
});

test("a lease lasts as long as its handler", async (t) => {
  const server = await Server.started(t);
  const relay = await startRelay(t, server);
  const app = newApp(relay.url);
  app.handler("t", { name: "s", timeout: "2s", maxAttempts: 1 }, () => until(() => relay.count("/extend ") >= 5));
  await app.client.publish("t", 1);
  await running(app, () => server.settles("s", { acked: 1, dead: 0 }));
});

test("a handler outlives a late start and a crash, and runs no event twice at once", async (t) => {
  const server = await Server.create(t);
  const [app, calls, finish] = [newApp(server.url), [], barrier(2)];
  app.handler("t", { name: "s", workers: 2 }, ({ text }) => calls.push(text) === 1 && finish());
  await running(app, async () => {
    await server.start();
    await app.client.publish("t", "slow");
    await until(() => calls.length === 1);
    await server.kill();
    await server.start();
    await app.client.publish("t", "quick");
    await server.settles("s", { acked: 1, pending: 1 });
    await finish();
    await server.settles("s", { acked: 2 });
  });
  assert.deepEqual(calls, ["slow", "quick"]);
});

for (const role of ["admin", "worker"]) {
  test(`with the ${role}'s token, a handler joins what the file declares and follows its concurrency`, async (t) => {
    const server = await Server.started(
      t,
      table("tokens.admin", { secret: "admin-secret-0123456789", admin: true }),
      table("tokens.worker", { secret: "worker-secret-0123456789", consume: ["s"] }),
      table("subscriptions.s", { topics: ["t"], concurrency: 2 }),
    );
    server.token = "admin-secret-0123456789";
    await new Client(server.url, { token: server.token }).publishBatch("t", [1, 2]);
    const app = newApp(server.url, { token: `${role}-secret-0123456789` });
    app.handler("t", { name: "s", maxAttempts: 1 }, barrier(2));
    await running(app, () => server.settles("s", { acked: 2 }));
    assert.equal((await app.client.status("s")).settings.max_attempts, 6);
  });
}

test("a wrong setting stops the whole app with the server's words", async (t) => {
  const app = newApp((await Server.started(t)).url);
  app.handler("t", { name: "good" }, () => {}).handler("t", { name: "bad", maxAtempts: 3 }, () => {});
  await assert.rejects(app.run(), { status: 422, message: /max_attempts/ });
});

test("a stop gives up on a hung handler after the grace", async (t) => {
  const server = await Server.started(t);
  const app = newApp(server.url, { shutdownGrace: 100 });
  app.handler("t", { name: "s" }, () => new Promise(() => app.stop()));
  await app.client.publish("t", 1);
  await app.run();
  await server.settles("s", { acked: 0, pending: 1 });
});

const WORKER = `
import { once } from "node:events";
import { App } from "forebay";

const app = new App(process.argv[1]);
app.handler("t", { name: "s", timeout: "1h" }, async ({ data }) => {
  // Stays in the first event past 500 that has others waiting behind it in this process.
  if (data <= 500 || (await app.client.status("s")).ledger.lag >= 999 - data) return;
  console.log(String(data + 1));
  await once(process.stdin.resume(), "end");
});
await app.run();
`;

for (const signal of ["SIGTERM", "SIGINT"]) {
  test(`${signal} finishes the running event and releases the unstarted`, { timeout: PATIENCE }, async (t) => {
    const server = await Server.started(t);
    const [client, relay] = [new Client(server.url), await startRelay(t, server)];
    await client.publishBatch("t", range(1000));
    const worker = spawn(process.execPath, ["--input-type=module", "-e", WORKER, relay.url]);
    t.after(() => worker.kill("SIGKILL"));
    const started = Number(await once(worker.stdout, "data"));
    worker.kill(signal);
    await until(() => relay.count("/release ") > 0);
    worker.stdin.end();
    assert.deepEqual(await once(worker, "exit"), [0, null]);
    assert.equal((await client.status("s")).ledger.acked, started);
    const rest = [];
    while (rest.length < 1000 - started) rest.push(...(await client.pull("s", { max: 1000, wait: 1000 })));
    const tries = rest.map((event) => [event.data, event.attempt]).sort(([a], [b]) => a - b);
    assert.deepEqual(
      tries,
      range(1000 - started).map((n) => [started + n, 1]),
    );
  });
}
