// Lines read the same however their bytes arrive. The cases are seeded, and a failure names its seed.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, SCRIPTED, startBridge } from "../support/bridge.mjs";
import { chop, dribble, many, seeded, words } from "../support/random.mjs";
import { makeRepo } from "../support/repo.mjs";

test("requests are framed the same however their bytes are chunked", async (t) => {
  const bridge = startBridge(t);
  await bridge.ready;

  for (let seed = 0; seed < 10; seed++) {
    const random = seeded(seed);
    const ids = many(8, (index) => `${index}${words(random, 30)}`);
    const lines = ids.map(
      (id) => JSON.stringify({ jsonrpc: "2.0", id, method: "ping" }) + random.pick(["\n", "\r\n", "\n\n"]),
    );
    bridge.messages.length = 0;

    for (const chunk of chop(random, lines.join(""), random.pick([8, 40, 400]))) {
      bridge.child.stdin.write(chunk);
      await sleep(1);
    }

    await eventually(() => bridge.messages.length >= ids.length);
    assert.deepEqual(bridge.messages.map((message) => message.id).sort(), ids, `seed ${seed}`);
  }
});

test("a worker's events and log read the same however its output is chunked", async (t) => {
  const events = [{ when: { type: "part" }, answerPart: "{text}" }];
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, events } } } });
  const repo = makeRepo(t);

  const check = async (seed) => {
    const random = seeded(seed);
    const parts = many(15, () => `<${words(random, 20)}>`);
    const noise = () => random.pick(["", "", "not json\n", '{"type":"part","te\n', "\n"]);
    const output = parts
      .map((text) => noise() + JSON.stringify({ type: "part", text }) + random.pick(["\n", "\r\n"]))
      .join("");

    const run = await bridge.delegate(repo, [dribble(1, chop(random, output, 12))], { mode: "read-only" });

    assert.equal(run.answer, parts.join(""), `seed ${seed}`);
    assert.ok((await bridge.read(run.runId, "stdout")).endsWith(output), `seed ${seed}`);
  };
  await Promise.all(many(4, check));
});
