// A failed check's result and a repair's task hold the failures, wherever they are in the log.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { AGENT, ROOT, startBridge } from "../support/bridge.mjs";
import { nodeCommand } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const logOf = (runner) => fs.readFileSync(join(ROOT, "test", "fixtures", "logs", `${runner}.txt`), "utf8");
const NAMES = [/adds.days/, /parses.a.leap.year/, /rounds.halves/, /keeps.the.zone/];
/** How each runner tells of the second failure. */
const DETAILS = {
  "node-tap": "1900 !== 2000",
  "node-spec": "1900 !== 2000",
  tape: "actual:   1900",
  jest: "Received: 1900",
  vitest: "expected 1900 to be 2000",
  pytest: "assert 1900 == 2000",
  go: "got 1900, want 2000",
  cargo: "left: 1900",
};
/** The output of other suites, which pass though they speak of errors. */
const others = (count) => "ok - fails on bad input\nError: connection refused, as this test expects\n".repeat(count);

/** Runs a check that prints `output` and ends with `status`. The agent's answer is the repair's task. */
function checking(t, output, status = 1) {
  const repo = makeRepo(t);
  fs.writeFileSync(repo.beside("output"), output);
  const code = `process.stdout.write(fs.readFileSync(${JSON.stringify(repo.beside("output"))})); process.exitCode = ${status};`;
  const workspaces = { [repo.path]: { check: nodeCommand(repo, "check", code) } };
  const bridge = startBridge(t, { config: { backends: { agent: AGENT }, workspaces } });
  return { bridge, delegate: (steps, args) => bridge.delegate(repo, steps, { check: true, waitMs: 120_000, ...args }) };
}

function assertHolds(text, parts) {
  for (const part of parts) assert.ok(part.test?.(text) ?? text.includes(part), `${part} is missing from:\n${text}`);
}

for (const [runner, detail] of Object.entries(DETAILS)) {
  test(`four failures early in a 128 KB log of ${runner} reach the repair and the result`, async (t) => {
    const { bridge, delegate } = checking(t, `${others(100)}${logOf(runner)}${others(1700)}the last line\n`);

    const run = await delegate([{ write: "new.txt" }], { backend: "agent", repairs: 1 });

    for (const text of [await bridge.read(run.runId, "answer"), run.check.outputTail]) {
      assertHolds(text, [...NAMES, detail, /the last line\s*$/]);
    }
    assert.ok(run.truncated.includes("check.outputTail"));
  });
}

test("they stay when a long answer and patch crowd the result, also beside another run", async (t) => {
  const { bridge, delegate } = checking(t, `${logOf("tape")}${others(1700)}the last line\n`);
  const steps = [
    { write: "new.txt", content: "line\n".repeat(9000) },
    { answer: "words ", times: 9000 },
  ];

  const run = await delegate(steps);
  const { runs } = await bridge.call("wait_runs", { runIds: [run.runId, run.runId] });

  assertHolds(run.check.outputTail, [...NAMES, /the last line\s*$/]);
  assertHolds(runs[0].check.outputTail, [/^not ok 1/m, /the last line\s*$/]);
});

test("they are found behind a monorepo's labels, in the middle of more output than a log keeps", async (t) => {
  const filler = `${"progress ".repeat(100)}\n`.repeat(10_000);
  const { delegate } = checking(t, filler + logOf("tape").replace(/^/gm, "dates:test: ") + filler);

  assertHolds((await delegate([])).check.outputTail, [...NAMES, DETAILS.tape]);
});

test("a compiler's complaints are kept where no test ran, and hundreds of failures still show the first in full", async (t) => {
  const compiler = "src/a.ts(3,7): error TS2322: Type 'string' is not assignable to type 'number'.\n";
  const filler = "built another file\n".repeat(5000);

  const built = await checking(t, filler + compiler + filler).delegate([]);
  const many = await checking(t, logOf("node-tap").repeat(100) + filler).delegate([]);

  assertHolds(built.check.outputTail, [compiler]);
  assertHolds(many.check.outputTail, ["41 !== 42", DETAILS["node-tap"]]);
});

test("a check that passes gives just its end", async (t) => {
  const output = `${logOf("tape")}${others(1700)}the last line\n`;

  const { check } = await checking(t, output, 0).delegate([{ answer: "words ", times: 9000 }]);

  assert.ok(check.outputTail.length > 300 && check.outputTail.length < 700 && output.endsWith(check.outputTail));
});
