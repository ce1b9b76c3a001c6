// An isolated copy of a project as Windows installs it: shims, junctions, and a venv whose scripts are programs.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { delimiter, join } from "node:path";
import { test } from "node:test";
import { eventually, startBridge } from "../support/bridge.mjs";
import { assertOk, finishedRun, listed, stateOf, withScripts } from "../support/checkout.mjs";
import { EDIT } from "../support/copies.mjs";
import { findProgram } from "../support/processes.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const trashOf = ({ home }) => fs.readdirSync(join(home.state, "trash")).filter((name) => name !== ".gitignore");

test("a copy has node_modules, .env and read-only files, its Git is its own, and all of it goes", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\nnode_modules/\n" });
  repo.write(".env", "PORT=1\n");
  repo.write("node_modules/dépendance/index.js", "module.exports = 42;");
  fs.chmodSync(join(repo.path, "node_modules/dépendance/index.js"), 0o444);
  repo.git("branch", "wip");
  const before = stateOf(repo);
  const bridge = withScripts(repo, {
    check: 'fs.statSync(".env"); require(process.cwd() + "/node_modules/dépendance")',
  });
  const steps = [{ write: join(repo.path, "new.txt") }, { git: ["branch", "-D", "wip"] }];

  const done = await finishedRun(t, repo, steps, { bridge, isolate: true, check: true });

  assert.deepEqual([listed(done.run), done.run.check.passed, stateOf(repo)], [["added new.txt"], true, before]);
  assertOk(await done.discard());
  await eventually(() => trashOf(done.bridge).length === 0);
  assert.deepEqual(stateOf(repo), before);
});

test("a file past 260 characters is copied and cleared away", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n" });
  const name = `node_modules/${"很深的文件夹-deep/".repeat(22)}index.js`;
  repo.write(name, "deep\n");

  const { bridge, run, discard } = await finishedRun(t, repo, EDIT, { isolate: true });

  assert.deepEqual([fs.readFileSync(join(run.isolatedPath, name), "utf8"), run.warnings], ["deep\n", []]);
  assertOk(await discard());
  await eventually(() => trashOf(bridge).length === 0);
});

test("a workspace's junction leads into the copy, and clearing it away follows none", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n", "packages/a/index.js": "" });
  const outside = makeFolder(t);
  fs.writeFileSync(join(outside, "kept.txt"), "");
  fs.mkdirSync(join(repo.path, "node_modules"));
  try {
    fs.symlinkSync(join(repo.path, "packages", "a"), join(repo.path, "node_modules", "a"), "junction");
  } catch (error) {
    if (error.code === "ENOTSUP") return t.skip("needs junctions, which Wine 8 lacks");
    throw error;
  }
  fs.symlinkSync(outside, join(repo.path, "node_modules", "linked"), "junction");

  const { bridge, run, discard } = await finishedRun(t, repo, EDIT, { isolate: true });

  const targetOf = (name) => fs.realpathSync.native(join(run.isolatedPath, "node_modules", name));
  assert.deepEqual([targetOf("a"), targetOf("linked")], [join(run.isolatedPath, "packages", "a"), outside]);
  assertOk(await discard());
  await eventually(() => trashOf(bridge).length === 0);
  assert.deepEqual([repo.has("packages/a/index.js"), fs.readdirSync(outside)], [true, ["kept.txt"]]);
});

const PYTHON = findProgram("python.exe");

test("a venv's Python and its pip.exe work on the copy", { skip: !PYTHON && "needs Python" }, async (t) => {
  // The checkout's path is ASCII and the copy's is not, as with D:\work and a Chinese user name.
  const repo = makeRepo(t, { ".gitignore": ".venv/\n__pycache__/\n", "src/mine.py": "WORD = 'original'\n" });
  const root = fs.mkdtempSync(join(repo.path, "..", "..", "bridge-ascii-"));
  const path = join(root, "repo");
  fs.renameSync(repo.path, path);
  t.after(() => fs.rmSync(root, { recursive: true, force: true }));
  const venv = join(path, ".venv");
  execFileSync(PYTHON, ["-m", "venv", venv], { windowsHide: true });
  fs.writeFileSync(join(venv, "Lib", "site-packages", "mine.pth"), `${join(path, "src")}\r\n`);
  // With -I, Python ignores PYTHONPATH and finds the package only through the venv.
  const check = 'python -I -c "import mine; print(mine.WORD)" && pip --version';
  const PATH = Object.keys(process.env).find((name) => name.toUpperCase() === "PATH");
  const env = { [PATH]: [join(venv, "Scripts"), process.env.PATH].join(delimiter), VIRTUAL_ENV: venv, PYTHONUTF8: "1" };
  const bridge = startBridge(t, { config: { workspaces: { [path]: { check } } }, env });
  const steps = [{ write: "src/mine.py", content: "WORD = 'edited'\n" }];

  const { runId } = await bridge.delegate({ path }, steps, { isolate: true, check: true, waitMs: 0 });
  const run = assertOk(await eventually(() => bridge.wait(runId).then((each) => each.check && each), 300_000));

  assert.match(run.check.outputTail, /^edited\r?$/m);
  assert.ok(run.check.outputTail.includes(join(run.isolatedPath, ".venv")), run.check.outputTail);
});
