// Every result fits in 10,000 bytes, says what was cut, and read_run pages the whole.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { SCRIPTED, startBridge } from "../support/bridge.mjs";
import { largeFile } from "../support/checkout.mjs";
import { assertFailure, onlyBackends, runFolder, runWhen, startHanging } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

/** A server whose every tool result is checked, when the test ends, for its size and its twin text block. */
function startChecked(t, options) {
  const bridge = startBridge(t, options);
  t.after(() => {
    for (const { result } of bridge.messages.filter((message) => message.result?.content)) {
      const text = JSON.stringify(result.structuredContent);
      assert.ok(Buffer.byteLength(text) <= 10_000, `${Buffer.byteLength(text)} bytes: ${text.slice(0, 200)}`);
      assert.equal(result.content.length, 1);
      assert.ok(Buffer.byteLength(result.content[0].text) <= 10_000);
      assert.deepEqual(JSON.parse(result.content[0].text), result.structuredContent);
      assert.equal(Boolean(result.isError), !result.structuredContent.ok);
    }
  });
  return bridge;
}

const writeMany = (count, name) => ({
  js: `import fs from "node:fs"; for (let n = 0; n < ${count}; n++) fs.writeFileSync("${name}" + n, n + "\\n")`,
});

test("a 5 MB answer is cut, and its pages join to the whole", async (t) => {
  const bridge = startChecked(t);
  const piece = 'ascii, é, 日本語, 🙂, "quoted"\n';
  const times = Math.ceil(5_000_000 / Buffer.byteLength(piece));

  const run = await bridge.delegate(makeRepo(t), [{ write: "new.txt" }, { answer: piece, times }]);

  assert.deepEqual([run.status, run.truncated], ["succeeded", ["answer"]]);
  assert.ok(run.answer.length > 2000 && run.answer.isWellFormed());
  assert.match(run.changes.patch, /\+from the worker/);
  assert.ok((await bridge.read(run.runId, "answer")) === piece.repeat(times));
});

test("a 5 MB answer that is streamed in 50,000 parts arrives whole", async (t) => {
  const events = [{ when: { type: "part" }, answerPart: "{text}" }];
  const bridge = startChecked(t, { config: { backends: { scripted: { ...SCRIPTED, events } } } });
  const line = `${JSON.stringify({ type: "part", text: "x".repeat(100) })}\n`;

  const run = await bridge.delegate(makeRepo(t), [
    { js: `process.stdout.write(${JSON.stringify(line)}.repeat(50_000))` },
  ]);

  assert.deepEqual([run.status, run.truncated], ["no_changes", ["answer"]]);
  const last = await bridge.call("read_run", { runId: run.runId, part: "answer", offset: 4_999_999 });
  assert.deepEqual([last.text, last.nextOffset], ["x", null]);
});

test("3,000 changed files keep exact counts, and the list and the patch page whole", async (t) => {
  const repo = makeRepo(t);
  const bridge = startChecked(t);

  const run = await bridge.delegate(repo, [writeMany(3000, "file-"), { answer: "done" }]);
  const status = await bridge.call("workspace_status", { workspacePath: repo.path });

  assert.deepEqual([run.changes.fileCount, run.changes.added, run.answer], [3000, 3000, "done"]);
  for (const field of ["changes.files", "changes.patch", "git.changedFiles"])
    assert.ok(run.truncated.includes(field), field);
  assert.ok(status.truncated.includes("git.changedFiles"));
  assert.equal(new Set((await bridge.read(run.runId, "files")).match(/file-\d+/g)).size, 3000);
  const one = await bridge.read(run.runId, "patch", { path: "file-29" });
  assert.deepEqual(one.match(/^\+.*/gm), ["+++ b/file-29", "+29"]);
  fs.writeFileSync(repo.beside("patch"), await bridge.read(run.runId, "patch"));
  repo.git("apply", "--reverse", repo.beside("patch"));
  assert.equal(repo.git("status", "--porcelain"), "");
});

test("16 wordy runs share one result, each keeping its id, status, counts and cost", async (t) => {
  const repo = makeRepo(t);
  const bridge = startChecked(t);
  const steps = [
    writeMany(20, "a-fairly-long-file-name-"),
    { answer: "words ", times: 5000 },
    { emit: { type: "usage", input: 1, output: 1, cost: 0.5 } },
    { emit: { type: "error", text: "sorry ".repeat(500) } },
  ];
  const started = await Promise.all(
    Array.from({ length: 16 }, () => bridge.delegate(repo, steps, { isolate: true, waitMs: 0 })),
  );
  const runIds = started.map((run) => run.runId);

  const { runs } = await bridge.call("wait_runs", { runIds, waitMs: 280_000 });

  assert.deepEqual(
    runs.map((run) => [
      run.runId,
      run.backend,
      run.status,
      run.changes.fileCount,
      run.changes.added,
      run.usage.costUsd,
    ]),
    runIds.map((runId) => [runId, "scripted", "failed", 20, 20, 0.5]),
  );
  assert.equal((await bridge.wait(runIds[0])).worktreeRoot, repo.path);
});

test("text that grows sixfold as JSON still fits, in every field at once", async (t) => {
  const bridge = startChecked(t);
  const wide = "\u0001".repeat(20_000);
  const denials = Array.from({ length: 300 }, (_, n) => ({
    emit: { type: "denial", text: `${n}${wide.slice(-100)}` },
  }));
  const events = ["answer", "error", "activity"].map((type) => ({ emit: { type, text: wide } }));

  const run = await bridge.delegate(makeRepo(t), [
    { write: "a", content: wide },
    { stderr: wide },
    ...denials,
    ...events,
  ]);

  for (const field of ["answer", "stderrTail", "denials", "changes.patch"])
    assert.ok(run.truncated.includes(field), field);
  assert.equal(await bridge.read(run.runId, "answer"), wide);
});

test("refusals and listings fit too", async (t) => {
  const wordy = { ...SCRIPTED, command: "absent-cli", notes: "note ".repeat(2000) };
  const backends = Object.fromEntries(Array.from({ length: 12 }, (_, n) => [`wordy-${n}`, wordy]));
  const bridge = startChecked(t, onlyBackends(t, backends));

  const listing = await bridge.call("list_backends");

  assert.deepEqual(
    listing.backends.map((backend) => backend.name),
    Object.keys(backends),
  );
  assert.notDeepEqual(listing.truncated, []);
  assertFailure(await bridge.call("cancel_run", { ["k".repeat(50_000)]: 1 }), "invalid_argument");
});

test("a plain worker's answer and stderrTail are the ends of its output", async (t) => {
  const bridge = startChecked(t, { config: { backends: { scripted: { ...SCRIPTED, events: undefined } } } });
  const text = `${"filler\n".repeat(20_000)}the end`;

  const run = await bridge.delegate(makeRepo(t), [{ stdout: text }, { stderr: text }]);

  assert.ok(run.answer.endsWith("the end") && run.stderrTail.endsWith("the end"));
  assert.equal(await bridge.read(run.runId, "stderr"), text);
});

test("a stored log keeps both ends within 16 MiB and marks the cut", async (t) => {
  const bridge = startChecked(t);
  const flood = 'process.stderr.write(("x".repeat(1023) + "\\n").repeat(20 * 1024))';
  const steps = [{ stderr: "first\n" }, { js: flood }, { stderr: "last\n" }, { exit: 1 }];

  const { runId, error, stderrTail } = await bridge.delegate(makeRepo(t), steps);

  const log = await bridge.read(runId, "stderr");
  assert.match(log.replace(/^x*\n/gm, ""), /^first\n.*\d+ bytes.*\nlast\n$/);
  const folder = runFolder(bridge.home, runId);
  const stored = fs.readdirSync(folder).reduce((sum, name) => sum + fs.statSync(join(folder, name)).size, 0);
  assert.ok(log.length > 8 * 2 ** 20 && stored < 16.1 * 2 ** 20, `${log.length} read, ${stored} stored`);
  for (const text of [error, stderrTail]) assert.match(text, /last\s*$/);
});

test("read_run refuses what it cannot give rather than returning nothing", async (t) => {
  const bridge = startChecked(t);
  const { runId } = await bridge.delegate(makeRepo(t), [{ write: "new.txt" }, { answer: "done" }]);
  const read = (args) => bridge.call("read_run", { runId, ...args });

  assertFailure(await read({ part: "patch", path: "base.txt" }), "invalid_argument", "base.txt");
  assertFailure(await read({ part: "answer", path: "new.txt" }), "invalid_argument", "path");
  assertFailure(await read({ part: "answer", offset: 5 }), "invalid_argument", "offset");
  const { text, nextOffset } = await read({ part: "answer", offset: 4 });
  assert.deepEqual([text, nextOffset], ["", null]);
});

test("a row that stands in for a run names the warnings and error that it leaves out", async (t) => {
  const bridge = startChecked(t);
  const { runId } = await bridge.delegate(makeRepo(t), [largeFile("large.bin"), { exit: 3 }]);

  const { runs } = await bridge.call("wait_runs", { runIds: Array(16).fill(runId) });

  assert.deepEqual(runs[0].truncated.toSorted(), ["changes.files", "error", "git", "warnings"]);
});

test("a long answer can be paged whole while the run is live, and after its server is killed", async (t) => {
  const bridge = startBridge(t);
  const other = startChecked(t, { home: bridge.home });
  const { runId } = await startHanging(bridge, makeRepo(t), [{ answer: "0123456789", times: 5000 }]);
  await runWhen(other, runId, (run) => run.answer);
  assert.equal((await other.read(runId, "answer")).length, 50_000);

  bridge.child.kill("SIGKILL");

  assert.equal((await other.wait(runId)).status, "interrupted");
  assert.equal((await other.read(runId, "answer")).length, 50_000);
});

test("next sends the caller to read_run only for a patch that was cut", async (t) => {
  const [repo, bridge] = [makeRepo(t), startChecked(t)];

  const small = await bridge.delegate(repo, [{ write: "small.txt" }]);
  const large = await bridge.delegate(repo, [{ write: "large.txt", content: "line\n".repeat(5000) }], {
    isolate: true,
  });

  assert.match(small.next, /^Call undo_run/);
  assert.match(large.next, /^Call read_run.*apply_run/);
});

test("a run's title is its task's first paragraph, cut between words", async (t) => {
  const [repo, bridge] = [makeRepo(t), startChecked(t)];

  for (const task of ["\n# Fix the\n# dates\n\n# They are wrong.", `# ${"longer ".repeat(40)}`]) {
    await bridge.delegate(repo, task);
  }

  const { runs } = await bridge.call("workspace_status", { workspacePath: repo.path });
  assert.deepEqual(
    runs.map(({ task }) => task),
    [`#${" longer".repeat(10)}...`, "# Fix the # dates"],
  );
});
