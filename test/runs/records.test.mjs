// The run store: private, read as untrusted input, and cleaned only of what is its own.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ENTRY, eventually, isAlive, makeHome, SCRIPTED, startBridge, terminal } from "../support/bridge.mjs";
import {
  assertFailure,
  contents,
  listRuns,
  makeClock,
  needs,
  onlyBackends,
  peek,
  runFolder,
  runWhen,
  startHanging,
  startHeld,
  storedRuns,
} from "../support/checks.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const DAY = 24 * 3_600_000;
const recordOf = (home, runId) => join(runFolder(home, runId), "record.json");
const trashEmptied = (home) => eventually(() => fs.readdirSync(join(home.state, "trash")).join() === ".gitignore");
const rewrite = (change) => (file) => fs.writeFileSync(file, JSON.stringify(change(JSON.parse(fs.readFileSync(file)))));

/** Every call that takes a run's id. */
const callsOn = (runId) => [
  ["wait_runs", { runIds: [runId] }],
  ["read_run", { runId, part: "answer" }],
  ["cancel_run", { runId }],
  ["apply_run", { runId }],
  ["undo_run", { runId }],
  ["discard_run", { runId }],
  ["delegate_task", { continueRunId: runId, task: "[]" }],
];

test("a run is found by its whole id: never by a prefix or a path", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId, pid } = await startHanging(bridge, repo);
  const near = [runId.slice(0, -1), `${runId}0`, `${runId}\n`, "latest", "*", "..", "x".repeat(300)];
  const paths = [`${runId}/`, `./${runId}`, `../runs/${runId}`, `..\\runs\\${runId}`, runFolder(bridge.home, runId)];

  for (const [tool, args] of [...near, ...paths].flatMap(callsOn))
    assertFailure(await bridge.call(tool, args), "unknown_run");

  assert.ok(isAlive(pid));
});

const DAMAGE = {
  "cut short": (file) => fs.truncateSync(file, 40),
  empty: (file) => fs.truncateSync(file, 0),
  huge: (file) => fs.truncateSync(file, 2 ** 28),
  null: rewrite(() => null),
  "of a later format": rewrite((record) => ({ ...record, format: 99 })),
  "dated beyond the calendar": rewrite((record) => ({ ...record, createdAt: 1e300 })),
  "wrong inside": rewrite((record) => ({ ...record, run: { ...record.run, changes: 7 } })),
  "only a format number": rewrite(({ format }) => ({ format })),
  "another run's": (file, healthy) => fs.copyFileSync(healthy, file),
  "a folder": (file) => {
    fs.rmSync(file);
    fs.mkdirSync(file);
  },
  ...(process.platform !== "win32" && {
    "a FIFO": (file) => {
      fs.rmSync(file);
      execFileSync("mkfifo", [file]);
    },
    "a symlink": (file) => {
      fs.renameSync(file, `${file}.real`);
      fs.symlinkSync(`${file}.real`, file);
    },
  }),
};

test("a damaged record makes that run unreadable, without a hang, and harms no other", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const healthy = await bridge.delegate(repo, []);
  const { runId } = await bridge.delegate(repo, []);
  const file = recordOf(bridge.home, runId);
  const original = fs.readFileSync(file);

  for (const [kind, damage] of Object.entries(DAMAGE)) {
    await t.test(`when it is ${kind}`, async () => {
      fs.rmSync(file, { recursive: true });
      fs.writeFileSync(file, original);
      damage(file, recordOf(bridge.home, healthy.runId));

      for (const [tool, args] of callsOn(runId)) assertFailure(await bridge.call(tool, args), "unreadable_run", runId);
      assert.equal((await listRuns(bridge, repo)).filter((run) => run.runId === healthy.runId).length, 1);
    });
  }
  assert.equal((await bridge.delegate(repo, [{ write: "new.txt" }])).status, "succeeded");
});

test("a record that names some other process as its server gets nothing signalled", async (t) => {
  const first = startBridge(t);
  const { runId } = await first.delegate(makeRepo(t), []);
  await first.stop();
  const bystander = startBridge(t);
  const claim = ({ run, owner, ...rest }) => ({
    ...rest,
    phase: "working",
    run: { ...run, status: "running" },
    owner: { ...owner, pid: bystander.child.pid },
  });
  rewrite(claim)(recordOf(first.home, runId));
  const clock = makeClock(t);
  const bridge = startBridge(t, { home: first.home, ...clock.options });

  const cancelling = bridge.call("cancel_run", { runId });
  await eventually(() => {
    clock.advance(60_000);
    return bridge.messages.some((message) => message.result?.content);
  });

  assertFailure(await cancelling, "busy");
  assert.equal((await bystander.delegate(makeRepo(t), [])).status, "no_changes");
});

test("a stored log that became a FIFO or a symlink is neither waited on nor followed", needs("FIFOs"), async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId } = await bridge.delegate(repo, [{ stderr: "the log" }]);
  const log = join(runFolder(bridge.home, runId), "stderr");
  fs.writeFileSync(repo.beside("private"), "not the log");

  for (const replace of [() => execFileSync("mkfifo", [log]), () => fs.symlinkSync(repo.beside("private"), log)]) {
    fs.rmSync(log);
    replace();
    assertFailure(await bridge.call("read_run", { runId, part: "stderr" }), "unreadable_run");
  }
});

test("a write replaces a record's name rather than following it", needs("symlinks"), async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId, release } = await startHeld(bridge, repo, [{ write: "new.txt" }]);
  await runWhen(bridge, runId, (run) => run.sessionId);
  const file = recordOf(bridge.home, runId);
  fs.writeFileSync(repo.beside("precious"), "precious");
  fs.symlinkSync(repo.beside("precious"), repo.beside("link"));
  fs.renameSync(repo.beside("link"), file);

  release();
  await runWhen(bridge, runId, (run) => run.status === "succeeded");

  assert.equal(fs.readFileSync(repo.beside("precious"), "utf8"), "precious");
});

test("state is private to the user, whatever the umask", needs("file modes"), async (t) => {
  const path = makeFolder(t);
  const umask = process.umask(0);
  const bridge = startBridge(t, { home: { path }, ...onlyBackends(t, { scripted: SCRIPTED }) });
  process.umask(umask);

  await bridge.delegate(makeRepo(t), [{ write: "new.txt" }], { isolate: true });

  const state = join(path, ".cli-agent-bridge");
  for (const name of [".", ...fs.readdirSync(state)])
    assert.equal(fs.statSync(join(state, name)).mode & 0o077, 0, name);
});

test("servers that launch at once lose no record", async (t) => {
  const [repo, home] = [makeRepo(t), makeHome(t)];
  const bridges = [startBridge(t, { home }), startBridge(t, { home })];
  await Promise.all(bridges.map((bridge) => bridge.ready));
  const review = (bridge, answer) => bridge.delegate(repo, [{ answer }], { mode: "read-only" });

  const runs = await Promise.all(["a", "b", "c", "d", "e", "f"].map((answer, at) => review(bridges[at % 2], answer)));

  const stored = await Promise.all(runs.map((run) => peek(bridges[0], run.runId)));
  assert.deepEqual([stored.map((run) => run.answer).join(""), storedRuns(home).length], ["abcdef", 6]);
});

test("a record that cannot be written stops the launch, and the server recovers when it can", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const runs = join(bridge.home.state, "runs");
  fs.writeFileSync(runs, "not a folder");

  const refused = await bridge.delegate(repo, [{ write: "never.txt" }]);
  fs.rmSync(runs);

  assert.equal(refused.ok, false);
  assert.ok(refused.error.includes(runs), refused.error);
  assert.equal((await bridge.delegate(repo, [])).status, "no_changes");
  assert.equal(repo.has("never.txt"), false);
});

/** Has a server, `days` from now, run one task, and stop once the `expiring` runs have gone. */
async function useLater(t, home, days, expiring = []) {
  const clock = makeClock(t);
  clock.advance(days * DAY);
  const bridge = startBridge(t, { home, ...clock.options });
  const { runId } = await bridge.delegate(makeRepo(t), []);
  await eventually(() => !expiring.some((run) => fs.existsSync(runFolder(home, run.runId))));
  await bridge.stop();
  return runId;
}

test("finished runs go after 14 days, but not a live run or isolated work that nobody decided on", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const bridge = startBridge(t);
  const isolated = (name) => bridge.delegate(repo, [{ write: name }], { isolate: true });
  const [undecided, applied, discarded] = await Promise.all(["a", "b", "c"].map(isolated));
  const inPlace = await bridge.delegate(repo, [{ write: "d" }]);
  await bridge.call("apply_run", { runId: applied.runId });
  await bridge.call("discard_run", { runId: discarded.runId });
  const live = await startHanging(bridge, other);

  const recent = await useLater(t, bridge.home, 13);
  assert.equal(storedRuns(bridge.home).length, 6);
  const latest = await useLater(t, bridge.home, 15, [applied, discarded, inPlace]);

  assert.deepEqual(storedRuns(bridge.home), [undecided.runId, live.runId, recent, latest].sort());
  assertFailure(await bridge.call("undo_run", { runId: inPlace.runId }), "unknown_run");
  assert.equal((await bridge.call("apply_run", { runId: undecided.runId })).ok, true);
});

test("clean-up removes only what is provably the bridge's own", async (t) => {
  const bridge = startBridge(t);
  const repo = makeRepo(t);
  const [expired, moved, newer] = [
    await bridge.delegate(repo, []),
    await bridge.delegate(repo, []),
    await bridge.delegate(repo, []),
  ];
  const outside = repo.beside("outside");
  fs.renameSync(runFolder(bridge.home, moved.runId), outside);
  fs.symlinkSync(outside, runFolder(bridge.home, moved.runId), "junction");
  fs.symlinkSync(outside, join(runFolder(bridge.home, expired.runId), "link"), "junction");
  DAMAGE["of a later format"](recordOf(bridge.home, newer.runId));
  fs.mkdirSync(runFolder(bridge.home, "my-notes"));
  const before = contents(outside);

  await useLater(t, bridge.home, 15, [expired]);

  const left = storedRuns(bridge.home);
  assert.deepEqual(
    [expired.runId, newer.runId, "my-notes"].map((name) => left.includes(name)),
    [false, true, true],
  );
  assert.deepEqual(contents(outside), before);
});

test("an old run's 14 days start again when it is applied or undone", async (t) => {
  const [repo, clock, first] = [makeRepo(t), makeClock(t), startBridge(t)];
  const expiring = await first.delegate(repo, []);
  const { runId } = await first.delegate(repo, [{ write: "new.txt" }], { isolate: true });
  clock.advance(15 * DAY);
  const bridge = startBridge(t, { home: first.home, ...clock.options });
  for (const tool of ["apply_run", "undo_run"]) assert.equal((await bridge.call(tool, { runId })).ok, true);

  await useLater(t, first.home, 28, [expiring]);

  assert.deepEqual((await bridge.call("apply_run", { runId })).files, ["new.txt"]);
});

test("a terminal run clears a backlog of expired runs before it exits", async (t) => {
  const [repo, bridge, clock] = [makeRepo(t), startBridge(t), makeClock(t)];
  const { home } = bridge;
  const { runId } = await bridge.delegate(repo, []);
  const record = fs.readFileSync(recordOf(home, runId), "utf8");
  for (let count = 0; count < 1000; count++) {
    const copy = runId.slice(0, -4) + String(count).padStart(4, "0");
    fs.mkdirSync(runFolder(home, copy), { recursive: true });
    fs.writeFileSync(recordOf(home, copy), record.replaceAll(runId, copy));
  }
  clock.advance(15 * DAY);

  await terminal(t, ["run", "scripted", "[]"], { home, cwd: repo.path, ...clock.options });

  assert.equal(storedRuns(home).length, 1);
  await trashEmptied(home);
});

test("a discarded worktree is freed even if it holds read-only folders", needs("file modes"), async (t) => {
  const [repo, home] = [makeRepo(t), makeHome(t)];
  const user = process.getuid() === 0 ? { uid: 65534, gid: 65534 } : {}; // Root may remove anything.
  if (spawnSync(process.execPath, [ENTRY, "--version"], user).status !== 0) return t.skip("a guest cannot run Node");
  if (user.uid) execFileSync("chown", ["-R", `${user.uid}:${user.gid}`, repo.beside(""), home.path]);
  const bridge = startBridge(t, { home, ...user });
  const { runId } = await bridge.delegate(repo, "mkdir -p a/b; touch a/b/c; chmod -R a-w a", { isolate: true });

  assert.equal((await bridge.call("discard_run", { runId })).ok, true);

  await trashEmptied(home);
});
