// A steering message reaches the worker, is refused, or is named in a warning, whenever it comes.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { changedPaths, startAgent } from "../support/agents.mjs";
import { AGENT, eventually, isAlive, SCRIPTED, startBridge } from "../support/bridge.mjs";
import { assertFailure, makeClock, needs, runWhen, startHanging, startHeld } from "../support/checks.mjs";
import { makeProject, startAskingHost } from "../support/person.mjs";
import { makeRepo } from "../support/repo.mjs";

const steer = (bridge, runId, steps) =>
  bridge.call("steer_run", { runId, message: typeof steps === "string" ? steps : JSON.stringify(steps) });
const AS_AGENT = { backend: "agent", allowDirty: true };

test("an agent takes a message from another server in its conversation, and the run has one patch", async (t) => {
  const { repo, bridge, paramsOf } = startAgent(t);
  const { runId } = await startHanging(bridge, repo, [{ write: "a.txt" }], AS_AGENT);

  const live = await steer(startBridge(t, { home: bridge.home }), runId, [{ write: "b.txt" }]);

  const run = await bridge.wait(runId);
  assert.deepEqual([live.ok, live.runId, live.status], [true, runId, "running"]);
  assert.deepEqual([run.status, changedPaths(run), run.warnings], ["succeeded", ["a.txt", "b.txt"], []]);
  assert.equal(paramsOf("initialize").length, 1);
  assert.match(await bridge.read(runId, "actions"), /\ttold\t.*b\.txt/);
});

test("a one-way worker is ended, and resumed in its session with the message", async (t) => {
  const [repo, bridge] = [makeRepo(t), startBridge(t)];
  const usage = { emit: { type: "usage", input: 5 } };
  const { runId, pid } = await startHanging(bridge, repo, [{ write: "a.txt" }, usage]);

  await steer(bridge, runId, [{ write: "b.txt" }, usage, { answer: "Steered." }]);

  const run = await bridge.wait(runId);
  assert.deepEqual([run.status, changedPaths(run), run.answer], ["succeeded", ["a.txt", "b.txt"], "Steered."]);
  assert.deepEqual([isAlive(pid), run.exitCode, run.usage.inputTokens, run.warnings], [false, 0, 10, []]);
});

test("a message that begins with a dash reaches a worker that takes it as an argument", async (t) => {
  const resumeArgs = ["-e", "console.log(process.argv[1])", "<task>"];
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, resumeArgs } } } });
  const { runId } = await startHanging(bridge, makeRepo(t), [{ write: "a.txt" }]);

  await steer(bridge, runId, "- Use tabs.");

  const run = await bridge.wait(runId);
  assert.deepEqual([run.status, run.answer.endsWith("\n- Use tabs.\n")], ["succeeded", true]);
});

test("a worker that may not have stored its task yet is left to begin first", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, steerDelayMs: 600_000 } } } });
  const { runId, release } = await startHeld(bridge, repo, [
    { write: "a.txt" },
    { answer: "Begun." },
    { sleep: 100_000 },
  ]);
  await runWhen(bridge, runId, (run) => run.sessionId);

  await steer(bridge, runId, [{ write: "b.txt" }]);
  await bridge.call("wait_runs", { runIds: [runId], waitMs: 200 });
  release();

  assert.deepEqual(changedPaths(await bridge.wait(runId)), ["a.txt", "b.txt"]);
});

test("an agent that ignores the cancel is ended and resumed", async (t) => {
  const clock = makeClock(t);
  const { repo, bridge, play } = startAgent(t, clock.options);
  const { runId } = await play(
    [{ write: "a.txt" }, { js: "Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)" }],
    { waitMs: 0 },
  );
  await eventually(() => repo.has("a.txt"));

  await steer(bridge, runId, [{ write: "b.txt" }]);
  await eventually(async () => (await bridge.read(runId, "actions")).includes("told") || clock.advance(500));

  assert.deepEqual(changedPaths(await bridge.wait(runId)), ["a.txt", "b.txt"]);
});

test(
  "an agent that is slow to start is given its task before a message interrupts it",
  needs("a POSIX shell"),
  async (t) => {
    const clock = makeClock(t);
    const start = 'until test -f "$HOME/go"; do sleep 0.02; done; exec "$0" "$@"';
    const entry = { command: "sh", buildArgs: ["-c", start, AGENT.command, ...AGENT.buildArgs] };
    const { bridge, play } = startAgent(t, { entry, ...clock.options });
    const { runId } = await play([{ sleep: 300 }, { edit: "a.txt" }, { sleep: 100_000 }], { waitMs: 0 });
    await runWhen(bridge, runId, (run) => run.activity.text === "Started agent");

    await steer(bridge, runId, [{ write: "b.txt" }]);
    await bridge.call("wait_runs", { runIds: [runId], waitMs: 100 });
    clock.advance(20_000);
    fs.writeFileSync(`${bridge.home.path}/go`, "");

    assert.ok(changedPaths(await bridge.wait(runId)).includes("b.txt"));
    assert.match(await bridge.read(runId, "actions"), /\tdid\tWrite .*a\.txt/);
  },
);

test("an agent is left to store one message before the next interrupts it", async (t) => {
  const { repo, bridge } = startAgent(t, { entry: { steerDelayMs: 600_000 } });
  const { runId } = await startHanging(bridge, repo, [{ answer: "Begun." }], AS_AGENT);
  const [taken, go] = [repo.beside("taken"), repo.beside("go")];
  await steer(bridge, runId, [{ write: taken }, { until: go }, { write: "a.txt" }]);
  await eventually(() => fs.existsSync(taken));

  await steer(bridge, runId, [{ write: "b.txt" }]);
  await bridge.call("wait_runs", { runIds: [runId], waitMs: 200 });
  fs.writeFileSync(go, "");

  assert.deepEqual(changedPaths(await bridge.wait(runId)), ["a.txt", "b.txt"]);
});

test("an agent that answers a cancel with an error is still given the message", async (t) => {
  const { repo, bridge } = startAgent(t, { entry: { env: { AGENT_CANCEL_FAILS: "1" } } });
  const { runId } = await startHanging(bridge, repo, [{ answer: "Begun." }], AS_AGENT);

  await steer(bridge, runId, [{ write: "b.txt" }]);

  const run = await bridge.wait(runId);
  assert.deepEqual([run.status, changedPaths(run), run.warnings], ["succeeded", ["b.txt"], []]);
});

test("a question that a message overtakes is no denial, and its command is not logged as done", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });
  const { runId } = await bridge.call("delegate_task", playing(["make"], { waitMs: 0 }));
  await runWhen(bridge, runId, (run) => run.question);

  await steer(bridge, runId, "Just answer.");

  const run = await bridge.wait(runId);
  assert.deepEqual([run.status, run.answer, run.denials], ["no_changes", "Heard: Just answer.", undefined]);
  assert.doesNotMatch(await bridge.read(runId, "actions"), /\tdid\t/);
});

test("messages to a queued run follow its task, in order", async (t) => {
  const { repo, bridge } = startAgent(t);
  const { release } = await startHeld(bridge, repo);
  const { runId } = await bridge.delegate(repo, "The task.", { ...AS_AGENT, waitMs: 0 });

  for (const message of ["One.", "Two."]) assert.equal((await steer(bridge, runId, message)).status, "queued");
  release();

  assert.equal((await bridge.wait(runId)).answer, "Heard: The task.\n\nOne.\n\nTwo.");
});

for (const outcome of ["true", "test -f b.txt"]) {
  test(
    `a message during a check that ${outcome === "true" ? "passes" : "fails"} gets a turn, and is checked`,
    needs("a POSIX shell"),
    async (t) => {
      const { repo, bridge, play } = startAgent(t);
      const [began, go] = [repo.beside("began"), repo.beside("go")];
      const check = `touch ${began}; until test -e ${go}; do sleep 0.02; done; ${outcome}`;
      bridge.home.configure({ backends: { agent: AGENT }, workspaces: { [repo.path]: { check } } });
      const { runId } = await play([{ write: "a.txt" }], { check: true, waitMs: 0 });
      await eventually(() => fs.existsSync(began));

      await steer(bridge, runId, [{ write: "b.txt" }]);
      fs.writeFileSync(go, "");

      const run = await bridge.wait(runId);
      assert.deepEqual([run.status, changedPaths(run), run.check.rounds], ["succeeded", ["a.txt", "b.txt"], 2]);
    },
  );
}

test("a message that races with the run's end is either refused or acted on", async (t) => {
  const { repo, bridge } = startAgent(t);
  for (let round = 0; round < 8; round++) {
    const { runId, release } = await startHeld(bridge, repo, [], AS_AGENT);
    await runWhen(bridge, runId, (run) => run.sessionId);
    release();
    await bridge.call("wait_runs", { runIds: [runId], waitMs: round * 8 });

    const { ok } = await steer(bridge, runId, [{ write: `${round}.txt` }]);

    assert.deepEqual(changedPaths(await bridge.wait(runId)), ok ? [`${round}.txt`] : []);
  }
});

test("a message that no turn saw through is named, after a cancel or a crash", async (t) => {
  const { repo, bridge } = startAgent(t);
  const other = startBridge(t, { home: bridge.home });
  const running = await startHanging(bridge, repo, [], AS_AGENT);
  const queued = await bridge.delegate(repo, "The task.", { ...AS_AGENT, waitMs: 0 });
  await steer(other, queued.runId, "For the queued one.");
  await steer(other, running.runId, [{ write: "heard.txt" }, { sleep: 100_000 }]);
  await eventually(() => repo.has("heard.txt"));

  const cancelled = await other.call("cancel_run", { runId: queued.runId });
  bridge.child.kill("SIGKILL");

  assert.match(`${cancelled.warnings}`, /could be given this message: For the queued one\./);
  assert.match(`${(await other.wait(running.runId)).warnings}`, /had finished with this message: .*heard\.txt/);
});

test("a finished run, a backend with no session and a message that is too long are refused", async (t) => {
  const repo = makeRepo(t);
  const { resumeArgs: _resumeArgs, ...once } = SCRIPTED;
  const bridge = startBridge(t, { config: { backends: { once } } });
  const finished = await bridge.delegate(repo, []);
  const live = await startHanging(bridge, repo, [], { backend: "once" });

  assertFailure(await steer(bridge, finished.runId, "More."), "invalid_argument", "continueRunId");
  assertFailure(await steer(bridge, live.runId, "More."), "unsupported", "no session");
  assertFailure(await steer(bridge, live.runId, "x".repeat(100_001)), "invalid_argument", "100000 bytes");
  assert.equal(isAlive(live.pid), true);
});

test(
  "a check that passed is not reported for the work of a later turn that fails",
  needs("a POSIX shell"),
  async (t) => {
    const { repo, bridge, play } = startAgent(t);
    const [began, go] = [repo.beside("began"), repo.beside("go")];
    const checkCommand = `touch ${began}; until test -e ${go}; do sleep 0.02; done`;
    bridge.home.configure({ backends: { agent: AGENT }, workspaces: { [repo.path]: { check: checkCommand } } });
    const { runId } = await play([{ write: "a.txt" }], { check: true, waitMs: 0 });
    await eventually(() => fs.existsSync(began));

    await steer(bridge, runId, [{ write: "b.txt" }, { exit: 1 }]);
    fs.writeFileSync(go, "");

    const run = await bridge.wait(runId);
    assert.deepEqual([run.status, changedPaths(run), run.check], ["failed", ["a.txt", "b.txt"], undefined]);
  },
);
