// Several runs at once on a terminal.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome, SCRIPTED, terminal } from "../support/bridge.mjs";
import { withScripts } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("several reviews share the checkout, and each answer is shown under its backend", async (t) => {
  const repo = makeRepo(t);
  const { config } = withScripts(repo, { setup: `fs.writeFileSync(${JSON.stringify(repo.beside("ran"))}, "")` });
  const home = makeHome(t, { ...config, backends: { second: SCRIPTED } });
  const task = JSON.stringify([{ answer: "Line 3 \x1b[2Jis wrong." }]);

  const { stdout } = await terminal(t, ["run", "scripted,second", task, "--mode", "read-only"], {
    home,
    cwd: repo.path,
  });

  assert.match(stdout, /- scripted -+\nLine 3 \\u001b\[2Jis wrong\.\n\n-+ second -+\nLine 3/);
  assert.deepEqual([fs.existsSync(join(home.state, "copies")), fs.existsSync(repo.beside("ran"))], [false, false]);
});

test("a table with every column fits 80 columns, and keeps the id, status, check and state", async (t) => {
  const repo = makeRepo(t);
  const home = makeHome(t, withScripts(repo, { check: "" }).config);
  const narrow = { home, cwd: repo.path, nodeArgs: ["--import", "data:text/javascript,process.stdout.columns=80"] };
  const task = JSON.stringify([{ write: "new.txt" }, { emit: { type: "usage", cost: 12.5 } }]);
  await terminal(t, ["run", "scripted", task, "--isolate", "--check"], narrow);

  const { stdout } = await terminal(t, ["runs"], narrow);

  assert.match(stdout, /^\w+-\w{10} +scripted +succeeded .*passed +unapplied /m);
  for (const line of stdout.split("\n")) assert.ok(line.length <= 80, line);
});
