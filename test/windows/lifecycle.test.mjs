// Containment, the lock and recovery over real Job Objects.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ENTRY, eventually, isAlive, pidIn, startBridge } from "../support/bridge.mjs";
import { assertOk, listed } from "../support/checkout.mjs";
import { runFolder, runWhen, startHanging, startHeld } from "../support/checks.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const EXCLUSIVE = 0x10000000; // libuv's UV_FS_O_EXLOCK

/** Steps that edit a file and leave two detached processes: one holds stdout, one is an orphan with no environment. */
function makeStrays(repo) {
  const files = [repo.beside("holder"), repo.beside("orphan")];
  const linger = `const [, file] = process.argv;
    fs.writeFileSync(file + ".new", String(process.pid));
    fs.renameSync(file + ".new", file);
    setTimeout(() => {}, 120000)`;
  const orphan = `child_process.spawn(process.execPath, process.argv.slice(1), { detached: true, stdio: "ignore", env: {} }).unref()`;
  const commands = [
    ["-e", linger, files[0]],
    ["-e", orphan, "--", "-e", linger, files[1]],
  ];
  const js = `import { spawn } from "node:child_process";
    for (const args of ${JSON.stringify(commands)}) spawn(process.execPath, args, { detached: true, stdio: "inherit" }).unref();`;
  return {
    steps: [{ write: "edit.txt" }, { js }, ...files.map((until) => ({ until }))],
    survivors: async () => (await Promise.all(files.map(pidIn))).filter(isAlive),
  };
}

/** A copy of the bridge whose runner script is changed by `edit`. */
function withRunner(t, edit) {
  const [from, to] = [join(dirname(ENTRY), ".."), makeFolder(t)];
  fs.mkdirSync(join(to, "dist"));
  for (const name of ["dist/server.mjs", "backends.json"]) fs.copyFileSync(join(from, name), join(to, name));
  fs.writeFileSync(join(to, "ps1-runner.ps1"), edit(fs.readFileSync(join(from, "ps1-runner.ps1"), "utf8")));
  return { entry: join(to, "dist", "server.mjs") };
}

async function assertEnded(run, status, strays) {
  assert.deepEqual(await strays.survivors(), []);
  assert.deepEqual([run.status, run.containment, run.treeTerminated], [status, "kernel", true], run.error);
  assert.deepEqual(listed(run), ["added edit.txt"]);
}

test("a tidy worker leaves no stray, and its output and exit code arrive", async (t) => {
  const run = await startBridge(t).delegate(makeRepo(t), [{ answer: "é✓" }, { stderr: "oops" }, { exit: 7 }]);

  assert.deepEqual([run.answer, run.stderrTail, run.exitCode, run.strayProcesses], ["é✓", "oops", 7, 0]);
});

test("nothing survives the worker's exit", async (t) => {
  const repo = makeRepo(t);
  const strays = makeStrays(repo);

  const run = await startBridge(t).delegate(repo, strays.steps);

  await assertEnded(run, "succeeded", strays);
  assert.ok(run.strayProcesses >= 2);
});

test("nothing survives a timeout", async (t) => {
  const repo = makeRepo(t);
  const strays = makeStrays(repo);

  const run = await startBridge(t).delegate(repo, [...strays.steps, { sleep: 120_000 }], { timeoutMs: 25_000 });

  await assertEnded(run, "timed_out", strays);
});

test("nothing survives a cancel from another server", async (t) => {
  const repo = makeRepo(t);
  const strays = makeStrays(repo);
  const bridge = startBridge(t);
  const { runId, pid } = await startHanging(bridge, repo, strays.steps);

  const run = await startBridge(t, { home: bridge.home }).call("cancel_run", { runId });

  assert.equal(isAlive(pid), false);
  await assertEnded(run, "cancelled", strays);
});

test("nothing survives a killed server, its watchdog records the run, and the next run works", async (t) => {
  const repo = makeRepo(t);
  const strays = makeStrays(repo);
  const bridge = startBridge(t);
  const { runId, pid } = await startHanging(bridge, repo, strays.steps);

  bridge.child.kill("SIGKILL");
  await eventually(async () => !isAlive(pid) && (await strays.survivors()).length === 0);
  const next = startBridge(t, { home: bridge.home });

  assert.deepEqual(listed(await next.delegate(repo, [{ write: "next.txt" }], { allowDirty: true })), [
    "added next.txt",
  ]);
  const run = await next.wait(runId);
  await assertEnded(run, "interrupted", strays);
  assert.deepEqual(run.warnings, [], "the evidence was taken late");
});

test("two servers share one lock, whatever the case of the path", async (t) => {
  const repo = makeRepo(t);
  const [first, second] = [startBridge(t), startBridge(t)];
  const holder = await startHanging(first, repo, [{ write: "first.txt" }]);
  const shouted = { path: repo.path.toUpperCase() };
  const { runId } = await second.delegate(shouted, [{ write: "second.txt" }], { allowDirty: true, waitMs: 0 });
  await runWhen(second, runId, (run) => run.activity.text.includes(holder.runId));

  await first.call("cancel_run", { runId: holder.runId });

  assert.deepEqual(listed(await second.wait(runId)), ["added second.txt"]);
});

for (const [what, script, mention] of [
  ["reports an error", "'error policy forbids this'; exit 125", /policy forbids this/],
  ["exits 0 without a word", "exit 0", /job/i],
]) {
  test(`no job means no worker, when PowerShell ${what}`, async (t) => {
    const repo = makeRepo(t);
    const bridge = startBridge(
      t,
      withRunner(t, () => script),
    );

    const run = await bridge.delegate(repo, [{ write: "new.txt" }]);

    assert.deepEqual([run.status, repo.has("new.txt")], ["failed", false]);
    assert.match(run.error, mention);
  });
}

test("a worker starts where Add-Type cannot compile, as in PowerShell 5.1 under a non-ASCII TEMP", async (t) => {
  const broken = "function Add-Type { throw 'CS2001: Source file could not be found' }";
  const runner = withRunner(t, (text) => text.replace(/^try \{/m, `${broken}\ntry {`));

  assert.deepEqual(listed(await startBridge(t, runner).delegate(makeRepo(t), [{ write: "a.txt" }])), ["added a.txt"]);
});

test("a killed runner ends the run and its processes, and the next run works", async (t) => {
  const repo = makeRepo(t);
  const strays = makeStrays(repo);
  const announce = "[IO.File]::WriteAllText($env:RUNNER_FILE, $PID)";
  const runner = withRunner(t, (text) => text.replace(/^try \{/m, `${announce}\ntry {`));
  const bridge = startBridge(t, { ...runner, env: { RUNNER_FILE: repo.beside("runner") } });
  const { runId } = await startHanging(bridge, repo, strays.steps);

  process.kill(await pidIn(repo.beside("runner")));
  const run = await bridge.wait(runId);

  assert.deepEqual([run.status, await strays.survivors()], ["failed", []]);
  assertOk(await bridge.delegate(repo, [], { allowDirty: true }));
});

test("a record that a scanner holds for a moment is still replaced", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId, release } = await startHeld(bridge, repo, [{ write: "new.txt" }]);
  await runWhen(bridge, runId, (run) => run.sessionId);
  const folder = runFolder(bridge.home, runId);
  const held = await eventually(() => fs.promises.open(join(folder, "record.json"), EXCLUSIVE).catch(() => false));

  release();
  await eventually(() => fs.readdirSync(folder).some((name) => name.startsWith("record.json.")));
  await sleep(50);
  await held.close();

  assertOk(await bridge.wait(runId));
  assert.deepEqual(listed(await startBridge(t, { home: bridge.home }).wait(runId)), ["added new.txt"]);
});
