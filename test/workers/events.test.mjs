// How a backend's event rules turn a worker's output into an answer, activity and problems.
import assert from "node:assert/strict";
import { test } from "node:test";
import { isAlive, pidIn, SCRIPTED, startBridge } from "../support/bridge.mjs";
import { assertFailure, event, runWhen, startHanging, withRules } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const retry = (status) => ({ emit: { type: "retry", status } });

const RETRYING = {
  config: {
    backends: {
      scripted: {
        ...SCRIPTED,
        signIn: "Run `scripted login`.",
        events: [
          ...SCRIPTED.events,
          { when: { type: "retry", status: 401 }, problem: "auth" },
          { when: { type: "retry", status: 429 }, problem: "rate_limited", activity: "retrying after {status}" },
        ],
      },
    },
  },
};

test("a 401 in a retry event ends the run at once with how to sign in, and the next call starts afresh", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, RETRYING);
  const announce = `import fs from "node:fs"; fs.writeFileSync(${JSON.stringify(repo.beside("pid"))}, String(process.pid))`;

  const run = await bridge.delegate(repo, [{ js: announce }, retry(401), { sleep: 120_000 }]);

  assertFailure(run, "auth", "Run `scripted login`.");
  assert.deepEqual([run.status, isAlive(await pidIn(repo.beside("pid")))], ["failed", false]);
  assert.equal((await bridge.delegate(repo, [{ write: "new.txt" }])).status, "succeeded");
});

test("a 429 shows in activity, and names the failure only of a run that dies of it", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, RETRYING);

  const died = await bridge.delegate(repo, [retry(429), { exit: 1 }]);
  const diedLater = await bridge.delegate(repo, [retry(429), event("activity", "editing"), { exit: 1 }]);
  const survived = await bridge.delegate(repo, [retry(429)]);
  const { runId } = await startHanging(bridge, repo, [retry(429)]);

  assertFailure(died, "rate_limited");
  assertFailure(diedLater, "worker_failed");
  assert.equal(survived.status, "no_changes");
  assert.equal((await runWhen(bridge, runId, (run) => run.activity.text.includes("429"))).status, "running");
});

test("plain text, unknown events and a 50 MB line never fail a run, nor hide later events", async (t) => {
  const noise =
    'Update available!\n{"type":"novel"}\nnull\n[1]\n7\n{"type":"answer"}\n{"type":"usage","input":"x","cost":"Infinity"}\n{"cut\n';
  const huge = { answer: "x".repeat(1000), times: 50_000 };

  const run = await startBridge(t).delegate(makeRepo(t), [{ stdout: noise }, huge, { write: "a" }, { answer: "done" }]);

  assert.deepEqual([run.status, run.answer], ["succeeded", "done"]);
});

test("a worker that prints only plain text where events were expected still has its say", async (t) => {
  const plain = { command: process.execPath, buildArgs: ["-p", "'only words'"], events: SCRIPTED.events };

  const run = await startBridge(t, { config: { backends: { plain } } }).delegate(makeRepo(t), [], { backend: "plain" });

  assert.deepEqual([run.status, run.answer.trim()], ["no_changes", "only words"]);
});

test("event rules match, iterate, fall back and add as documented, up to a last line with no newline", async (t) => {
  const bridge = startBridge(
    t,
    withRules(
      { when: { type: "turn", "each.kind": "text" }, each: "body.parts", answerPart: "{each.text|each.data}" },
      { when: { type: "turn" }, inputTokens: "{fresh}+{cached}", session: "{absent}" },
      { when: { type: "session" }, session: "s-1" },
      { match: { stderr: "^refused" }, denial: "{stderr}" },
    ),
  );
  const parts = [{ kind: "text", text: "one " }, { kind: "tool", text: "no" }, null, { kind: "text", data: { a: 1 } }];
  const turn = JSON.stringify({ type: "turn", body: { parts }, fresh: 3, cached: 4 });

  const run = await bridge.delegate(makeRepo(t), [
    { write: "a" },
    { stderr: "not refused\nrefused: rm\n" },
    { stdout: turn },
  ]);

  assert.deepEqual([run.answer, run.sessionId, run.denials], ['one {"a":1}', "s-1", ["refused: rm"]]);
  assert.deepEqual(run.usage, { inputTokens: 7 });
});
