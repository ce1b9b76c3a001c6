// What the evidence says of files that are ignored, hidden from Git or too large to save.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { assertOk, commitAll, finishedRun, largeFile, listed, TOO_LARGE } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("new ignored files are outside the evidence and undo, but assume-unchanged ones are not", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "*.log\n", "hidden.txt": "a\n" });
  repo.git("update-index", "--assume-unchanged", "hidden.txt");

  const { run, undo } = await finishedRun(t, repo, [
    { write: "a.log" },
    { write: "hidden.txt" },
    { write: "seen.txt" },
  ]);

  assert.deepEqual(listed(run), ["added seen.txt", "modified hidden.txt"]);
  assertOk(await undo());
  assert.deepEqual([repo.read("a.log"), repo.read("hidden.txt")], ["from the worker\n", "a\n"]);
});

test("an ignored file that the worker moved or removed is named in a warning", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "/app/local.json\n*.db\n", "app/main.js": "main\n" });
  for (const name of ["app/local.json", "dev.db"]) repo.write(name, "mine\n");

  const { run } = await finishedRun(t, repo, [{ rename: "app", to: "src" }, { remove: "dev.db" }]);

  assert.match(run.warnings.join("\n"), /app\/local\.json.*dev\.db/s);
});

test("a file that the worker starts to ignore is not reported as deleted", async (t) => {
  const repo = makeRepo(t, { "tracked.log": "kept\n" });
  repo.write("build/mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [
    { write: ".gitignore", content: "build/\n*.log\n" },
    { git: ["rm", "-q", "--cached", "tracked.log"] },
    ...commitAll("ignore"),
  ]);

  assert.deepEqual(listed(run), ["added .gitignore"]);
});

test("a file over 100 MiB is listed with a warning but not saved, and undo says so", async (t) => {
  const repo = makeRepo(t);
  for (const name of ["untouched.bin", "shrunk.bin"]) {
    repo.write(name, "");
    fs.truncateSync(join(repo.path, name), TOO_LARGE);
  }

  const steps = [largeFile("new.bin"), { write: "shrunk.bin" }, { append: "base.txt" }];
  const { run, undo } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["added new.bin", "modified base.txt", "modified shrunk.bin"]);
  assert.match(run.warnings.join("\n"), /new\.bin/);
  assert.doesNotMatch(run.warnings.join("\n"), /untouched/);
  const undone = assertOk(await undo());
  assert.match(undone.warnings.join("\n"), /shrunk\.bin/);
  assert.deepEqual([repo.read("base.txt"), repo.read("shrunk.bin")], ["base\n", "from the worker\n"]);
  assert.equal(fs.statSync(join(repo.path, "new.bin")).size, TOO_LARGE);
});

test("an ignored file that the worker moved over a tracked one stays out of the patch", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\n", ".env.example": "KEY=\n" });
  repo.write(".env", "KEY=mine\n");
  const { run, undo } = await finishedRun(t, repo, [{ rename: ".env", to: ".env.example" }, { write: "new.txt" }]);

  assertOk(await undo());

  assert.doesNotMatch(run.changes.patch, /mine/);
  assert.deepEqual([repo.read(".env"), repo.read(".env.example")], ["KEY=mine\n", "KEY=\n"]);
});
