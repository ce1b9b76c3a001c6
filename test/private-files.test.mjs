import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { assertOk, finishedRun, POSIX, stateOf } from "./support/checkout.mjs";
import { makeRepo } from "./support/repo.mjs";

test("a private clean file that the worker deleted or replaced comes back private", POSIX, async (t) => {
  const repo = makeRepo(t, { "deleted.key": "a\n", "replaced.key": "b\n" });
  for (const name of ["deleted.key", "replaced.key"]) fs.chmodSync(join(repo.path, name), 0o600);
  const before = stateOf(repo);
  const steps = [{ remove: "deleted.key" }, { remove: "replaced.key" }, { write: "replaced.key" }];
  const { undo } = await finishedRun(t, repo, steps, { allowDirty: false });

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});
