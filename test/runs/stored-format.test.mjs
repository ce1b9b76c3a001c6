// A run that release 0.1.0 stored must keep opening whole. Never regenerate the fixture: add one for each new format.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome, ROOT, startBridge } from "../support/bridge.mjs";
import { runFolder } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const FIXTURE = join(ROOT, "test", "fixtures", "format-1");
const expected = JSON.parse(fs.readFileSync(join(FIXTURE, "expected.json"), "utf8"));
const { runId } = expected.run;

function startWithFixture(t) {
  const home = makeHome(t);
  fs.cpSync(join(FIXTURE, "run"), runFolder(home, runId), { recursive: true });
  return startBridge(t, { home });
}

test("a stored run of format 1 gives every field and every part", async (t) => {
  const bridge = startWithFixture(t);

  const run = await bridge.wait(runId);

  for (const [field, value] of Object.entries(expected.run)) assert.deepEqual(run[field], value, field);
  for (const [part, text] of Object.entries(expected.parts)) assert.equal(await bridge.read(runId, part), text, part);
  assert.match(
    await bridge.read(runId, "patch", { path: "new.txt" }),
    /^diff --git a\/new.txt .*\+from the worker\n$/s,
  );
});

test("a stored run of format 1 is undone, down to the user's uncommitted edit, and applied again", async (t) => {
  const bridge = startWithFixture(t);
  const repo = makeRepo(t, expected.before);
  for (const name of Object.keys(expected.before)) fs.rmSync(join(repo.path, name));
  for (const [name, text] of Object.entries(expected.after)) repo.write(name, text);
  const files = () =>
    Object.fromEntries(fs.readdirSync(repo.path).flatMap((name) => (name === ".git" ? [] : [[name, repo.read(name)]])));

  for (const [tool, state] of Object.entries({ undo_run: expected.before, apply_run: expected.after })) {
    const result = await bridge.call(tool, { runId, workspacePath: repo.path });
    assert.equal(result.ok, true, result.error);
    assert.deepEqual(files(), state);
  }
});
