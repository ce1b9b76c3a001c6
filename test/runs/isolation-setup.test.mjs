// The setup command prepares a copy, and what it writes is not the worker's change.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import {
  assertOk,
  finishedRun,
  isolatedRun,
  lines,
  listed,
  nodeCommand,
  withScripts,
  writes,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const withSetup = (repo, code) => ({
  bridge: { config: { workspaces: { [repo.path]: { setup: nodeCommand(repo, "setup", code) } } } },
});

test("setup prepares a fresh copy once, and what it writes is not the worker's change", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "modules/\n", "lock.txt": "a\n" });
  repo.write("mine.txt", "mine\n");
  const setup = withSetup(
    repo,
    `fs.mkdirSync("modules"); fs.copyFileSync("mine.txt", "modules/copy");
    fs.writeFileSync("generated.txt", ""); fs.appendFileSync("lock.txt", "setup\\n");`,
  );
  const { bridge, run, followUp } = await isolatedRun(t, repo, [{ write: "one.txt" }], setup);
  assert.equal(fs.readFileSync(join(run.isolatedPath, "modules/copy"), "utf8"), "mine\n");

  const second = assertOk(await followUp([{ write: "two.txt" }]));

  assert.deepEqual(listed(second), ["added one.txt", "added two.txt"]);
  assertOk(await bridge.call("apply_run", { runId: second.runId }));
  assert.equal(repo.git("status", "--short", "--ignored"), "?? mine.txt\n?? one.txt\n?? two.txt\n");
  assert.equal(fs.existsSync(run.isolatedPath), false);
});

test("a file that the worker adds to a folder that setup made, ignored until then, keeps the copy", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "vendor/\n" });
  const setup = withSetup(repo, 'fs.mkdirSync("vendor"); fs.writeFileSync("vendor/installed", "");');
  const steps = [{ write: "vendor/by-worker.txt" }, { git: ["add", "-f", "vendor/by-worker.txt"] }];
  const { run, apply } = await isolatedRun(t, repo, steps, setup);

  assertOk(await apply());

  assert.ok([repo.path, run.isolatedPath].some((root) => fs.existsSync(join(root, "vendor/by-worker.txt"))));
});

test("setup does not run for an in-place run", async (t) => {
  const repo = makeRepo(t);

  await finishedRun(t, repo, [], withSetup(repo, 'fs.writeFileSync("generated.txt", "");'));

  assert.equal(repo.has("generated.txt"), false);
});

test("a setup that fails ends the run with its output, before the worker starts", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, withSetup(repo, 'console.error("no such package"); process.exit(2);').bridge);

  const run = await bridge.delegate(repo, [{ write: repo.beside("started") }], { isolate: true });

  assert.equal(run.status, "failed");
  assert.match(run.error, /setup.*no such package/is);
  assert.equal(fs.existsSync(repo.beside("started")), false);
});

test("a file that setup made and the worker edited arrives as a new file", async (t) => {
  const repo = makeRepo(t);
  const bridge = withScripts(repo, { setup: writes("lock", "setup\n") });
  const made = await finishedRun(t, repo, [{ append: "lock" }], { bridge, isolate: true });

  assertOk(await made.apply());

  assert.deepEqual([listed(made.run), repo.read("lock")], [["added lock"], "setup\nfrom the worker\n"]);
});

for (const [distance, line, outcome, arrives] of [
  ["far from", 15, "arrives without it", { 15: "worker" }],
  ["next to", 6, "is a conflict", {}],
]) {
  test(`a worker's edit ${distance} a setup's ${outcome}`, async (t) => {
    const repo = makeRepo(t, { lock: lines() });
    const bridge = withScripts(repo, { setup: writes("lock", lines({ 5: "setup" })) });
    const steps = [{ write: "lock", content: lines({ 5: "setup", [line]: "worker" }) }];
    const made = await finishedRun(t, repo, steps, { bridge, isolate: true });

    const { ok } = await made.apply();

    assert.deepEqual([made.run.changes.added, ok, repo.read("lock")], [1, line in arrives, lines(arrives)]);
  });
}

test("the user's uncommitted file that setup removed does not give way to the worker's", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes", "mine\n");
  const bridge = withScripts(repo, { setup: 'fs.rmSync("notes");' });
  const made = await finishedRun(t, repo, [{ write: "notes" }], { bridge, isolate: true });

  assert.deepEqual([(await made.apply()).conflicts, repo.read("notes")], [["notes"], "mine\n"]);
});
