import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join, relative } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { assertOk, nodeCommand } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const FILES = { "app/src/a.txt": "a\n", "app-old/a.txt": "a\n" };
const says = (repo, name) => nodeCommand(repo, name, `console.log("ran", "${name}", process.cwd());`);

function linkedWorktree(repo, path = repo.beside("linked")) {
  repo.git("worktree", "add", "-q", "--detach", path);
  return path;
}

/** Which configured commands a checked run starts, and where. */
async function commandsRun(t, repo, workspaces, workspacePath, args = {}) {
  const bridge = startBridge(t, { config: { workspaces } });
  const run = assertOk(await bridge.delegate(repo, [{ write: "new.txt" }], { workspacePath, check: true, ...args }));
  const rows = [...(await bridge.read(run.runId, "check")).matchAll(/^ran (\S+) (.*?)\r?$/gm)];
  return rows.map(([, name, cwd]) => `${name} in ${relative(run.isolatedPath ?? run.worktreeRoot, cwd) || "."}`);
}

test("a checkout's check and setup both serve its linked worktrees", async (t) => {
  const repo = makeRepo(t, FILES);
  const workspaces = { [repo.path]: { check: says(repo, "check"), setup: says(repo, "setup") } };

  const ran = await commandsRun(t, repo, workspaces, linkedWorktree(repo), { isolate: true });

  assert.deepEqual(ran, ["setup in .", "check in ."]);
});

test("a linked worktree's own entry wins, even when it lies inside the main one", async (t) => {
  const repo = makeRepo(t, FILES);
  const linked = linkedWorktree(repo, join(repo.path, "linked"));
  const workspaces = { [linked]: { check: says(repo, "own") }, [repo.path]: { check: says(repo, "main") } };

  assert.deepEqual(await commandsRun(t, repo, workspaces, linked), ["own in ."]);
});

test("a subfolder's entry wins inside it and runs there, and what it does not set comes from above", async (t) => {
  const repo = makeRepo(t, FILES);
  const workspaces = {
    [join(repo.path, "app")]: { check: says(repo, "inner") },
    [repo.path]: { check: says(repo, "outer"), setup: says(repo, "setup") },
  };
  const from = (folder) => commandsRun(t, repo, workspaces, folder, { isolate: true });

  assert.deepEqual(await from(join(linkedWorktree(repo), "app/src")), ["setup in .", "inner in app"]);
  assert.deepEqual(await from(join(repo.path, "app-old")), ["setup in .", "outer in ."]);
});

test("an entry does not serve another repository that lies in its folder", async (t) => {
  const repo = makeRepo(t, FILES);
  const bridge = startBridge(t, { config: { workspaces: { [repo.beside("")]: { check: says(repo, "check") } } } });

  assert.equal((await bridge.delegate(repo, [], { check: true })).code, "config");
});

test("a setup and a check are told where the checkout is", async (t) => {
  const repo = makeRepo(t);
  const log = repo.beside("log");
  const note = nodeCommand(
    repo,
    "note",
    `fs.appendFileSync(${JSON.stringify(log)}, process.env.CLI_AGENT_BRIDGE_CHECKOUT);`,
  );

  await commandsRun(t, repo, { [repo.path]: { check: note, setup: note } }, repo.path, { isolate: true });

  assert.equal(fs.readFileSync(log, "utf8"), repo.path + repo.path);
});
