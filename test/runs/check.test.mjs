import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { isAlive, pidIn, SCRIPTED, startBridge } from "../support/bridge.mjs";
import { LITTERS, NEEDS_FIX, withCheck } from "../support/check-commands.mjs";
import { assertOk, LINUX, listed } from "../support/checkout.mjs";
import { needs } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const hangs = (repo) => `fs.writeFileSync(${JSON.stringify(repo.beside("pid"))}, String(process.pid));
  setTimeout(() => {}, 120_000);`;

test("a passing check is reported with its command and output, and runs at the top of the checkout", async (t) => {
  const { repo, command, delegate } = withCheck(t, NEEDS_FIX);

  const run = await delegate([{ write: "../fixed.txt" }], { workspacePath: join(repo.path, "sub"), repairs: 3 });

  const { outputTail, ...check } = run.check;
  assert.deepEqual([run.status, check], ["succeeded", { passed: true, command, exitCode: 0, rounds: 1 }]);
  assert.match(outputTail, /all is well/);
});

test("a failing check fails the run and keeps its changes", async (t) => {
  const { bridge, delegate } = withCheck(t, NEEDS_FIX);

  const run = await delegate([{ write: "wrong.txt" }, { answer: "done" }]);

  assert.deepEqual([run.ok, run.status, run.code], [false, "failed", "check_failed"]);
  assert.deepEqual([run.check.passed, run.check.exitCode, run.check.rounds], [false, 3, 1]);
  assert.deepEqual([run.exitCode, run.answer, listed(run)], [0, "done", ["added wrong.txt"]]);
  assert.match(await bridge.read(run.runId, "check"), /fixed\.txt is missing/);
});

test("a long check output ends the result with its last lines, and can be read whole", async (t) => {
  const { bridge, delegate } = withCheck(t, 'console.log("first line\\n" + "filler\\n".repeat(9000) + "last line");');

  const run = await delegate([{ write: "new.txt" }]);

  assert.match(run.check.outputTail, /last line\s*$/);
  assert.match(await bridge.read(run.runId, "check"), /first line\n(filler\n){9000}last line/);
});

test("the check runs only when asked for, and only after a worker that ended well", async (t) => {
  const { repo, delegate } = withCheck(t, LITTERS);

  const unasked = await delegate([], { check: false });
  const failed = await delegate([{ write: "new.txt" }, { exit: 1 }]);

  assert.deepEqual([unasked.check, failed.check, failed.code], [undefined, undefined, "worker_failed"]);
  assert.equal(repo.has("coverage.txt"), false);
});

test("a check that is not configured is refused before the worker starts, with the lines to add", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  const refusal = await bridge.delegate(repo, [{ write: "new.txt" }], { check: true });

  assert.deepEqual([refusal.ok, refusal.code, repo.has("new.txt")], [false, "config", false]);
  for (const part of [join(bridge.home.state, "backends.json"), '"workspaces"', JSON.stringify(repo.path), '"check"']) {
    assert.ok(refusal.error.includes(part), refusal.error);
  }
});

test("repairs without a check, or with a backend that cannot resume, are refused", async (t) => {
  const { repo, delegate } = withCheck(t, NEEDS_FIX, { once: { ...SCRIPTED, resumeArgs: undefined } });

  const unchecked = await delegate([{ write: "new.txt" }], { repairs: 1, check: false });
  const unresumable = await delegate([{ write: "new.txt" }], { repairs: 1, backend: "once" });

  assert.deepEqual([unchecked.code, unresumable.code, repo.has("new.txt")], ["invalid_argument", "unsupported", false]);
});

test("a repair request carries the check's output to the same session", async (t) => {
  const echo = 'fs.writeFileSync("fixed.txt", process.argv[1] + " " + fs.readFileSync(0))';
  const { repo, delegate } = withCheck(t, NEEDS_FIX, { echo: { ...SCRIPTED, resumeArgs: ["-e", echo, "<session>"] } });

  const run = assertOk(await delegate([{ write: "first.txt" }], { backend: "echo", repairs: 1 }));

  assert.match(repo.read("fixed.txt"), new RegExp(`^${run.sessionId} .*fixed\\.txt is missing`, "s"));
});

test("repairs stop at their limit", async (t) => {
  const { repo, delegate } = withCheck(t, NEEDS_FIX);

  const run = await delegate([{ onRepair: [{ append: "tries.txt", content: "x" }] }], { repairs: 2 });

  assert.deepEqual([run.code, run.check.rounds, repo.read("tries.txt")], ["check_failed", 3, "xx"]);
});

test("a repair that fails ends the run, with everything it changed", async (t) => {
  const { delegate } = withCheck(t, NEEDS_FIX);

  const run = await delegate([{ write: "a.txt" }, { onRepair: [{ write: "b.txt" }, { exit: 1 }] }], { repairs: 3 });

  assert.deepEqual([run.code, run.check.rounds], ["worker_failed", 1]);
  assert.deepEqual(listed(run), ["added a.txt", "added b.txt"]);
});

const WITH_LITTER = ["added coverage.txt", "added new.txt", "modified stamp.txt"];

test("cancelling during the check ends it and keeps the evidence", async (t) => {
  const { repo, bridge, delegate } = withCheck(t, (repo) => LITTERS + hangs(repo));
  const { runId } = await delegate([{ write: "new.txt" }], { waitMs: 0 });
  const pid = await pidIn(repo.beside("pid"));

  const run = await bridge.call("cancel_run", { runId });

  assert.deepEqual([run.status, listed(run), isAlive(pid)], ["cancelled", WITH_LITTER, false]);
});

test("a server killed during the check leaves no check running, and keeps the evidence", async (t) => {
  const { repo, bridge, delegate } = withCheck(t, (repo) => LITTERS + hangs(repo));
  const { runId } = await delegate([{ write: "new.txt" }], { waitMs: 0 });
  const pid = await pidIn(repo.beside("pid"));

  bridge.child.kill("SIGKILL");
  const run = await startBridge(t, { home: bridge.home }).wait(runId);

  assert.deepEqual([run.status, listed(run), isAlive(pid)], ["interrupted", WITH_LITTER, false]);
});

test("the deadline covers the check", async (t) => {
  const { delegate } = withCheck(t, hangs);

  const run = await delegate([], { timeoutMs: 5000 });

  assert.deepEqual([run.status, run.treeTerminated], ["timed_out", true]);
});

test("a daemon that the check starts does not outlive the run", LINUX, async (t) => {
  const { repo, delegate } = withCheck(
    t,
    (repo) => `const child = require("node:child_process").spawn("sleep", ["120"], { detached: true, stdio: "ignore" });
      fs.writeFileSync(${JSON.stringify(repo.beside("pid"))}, String(child.pid));
      child.unref();`,
  );

  const run = await delegate([{ write: "new.txt" }]);

  assert.deepEqual([run.check.passed, isAlive(await pidIn(repo.beside("pid")))], [true, false]);
});

test("waiting for several runs compares their status, counts, check and cost", async (t) => {
  const { bridge, delegate } = withCheck(t, NEEDS_FIX);
  const attempt = (write, cost) =>
    delegate([{ write }, { emit: { type: "usage", cost } }], { isolate: true, waitMs: 0 });
  const started = [await attempt("wrong.txt", 1), await attempt("fixed.txt", 2)];

  const { runs } = await bridge.call("wait_runs", { runIds: started.map((run) => run.runId) });

  assert.deepEqual(
    runs.map((run) => [run.status, run.changes.fileCount, run.changes.added, run.check.passed, run.usage.costUsd]),
    [
      ["failed", 1, 1, false, 1],
      ["succeeded", 1, 1, true, 2],
    ],
  );
});

test("a check may reopen its streams by name, as it can in a terminal", needs("/dev/stderr"), async (t) => {
  const repo = makeRepo(t);
  const check = "cat /dev/stdin && echo one > /dev/stdout && echo two > /dev/stderr";
  const bridge = startBridge(t, { config: { workspaces: { [repo.path]: { check } } } });

  const run = assertOk(await bridge.delegate(repo, [], { check: true }));

  assert.deepEqual(run.check.outputTail.split("\n").sort(), ["", "one", "two"]);
});

test("tails that are cut say so, and start at a whole character", async (t) => {
  const { delegate } = withCheck(t, 'console.log("错".repeat(2100));');

  const run = await delegate([{ stderr: "错".repeat(700) }]);

  assert.deepEqual(run.truncated.toSorted(), ["check.outputTail", "stderrTail"]);
  for (const tail of [run.check.outputTail, run.stderrTail]) assert.match(tail, /^错+\n?$/);
});

test("a repair that fails silently is not blamed on what an earlier turn printed", async (t) => {
  const { delegate } = withCheck(t, NEEDS_FIX);

  const run = await delegate([{ stderr: "earlier noise" }, { onRepair: [{ exit: 2 }] }], { repairs: 1 });

  assert.match(run.error, /status 2: It gave no reason/);
});
