// `npm run demo`: the real server and real Git in a scratch repository. The workers are scripted: no model is involved.
import assert from "node:assert/strict";
import { SCRIPTED, startBridge } from "./support/bridge.mjs";
import { assertOk, nodeCommand, stateOf } from "./support/checkout.mjs";
import { makeRepo } from "./support/repo.mjs";

const COMMITTED = `exports.currency = "USD";

// Prices are in cents.
exports.format = (cents) => (cents / 100).toFixed(2);

exports.total = (items) => {
  let sum = 0;
  for (const item of items) sum += item.price;
  return sum;
};
`;
const MINE = COMMITTED.replace("USD", "EUR");
const CHECK = `const total = require(process.cwd() + "/cart.js").total([{ price: 250, quantity: 2 }]);
console.log(total === 500 ? "2 x 250 is 500" : "2 x 250 should be 500, not " + total);
process.exitCode = total === 500 ? 0 : 1;`;

const edit = (sum) => ({ write: "cart.js", content: MINE.replace("item.price;", `${sum};`) });
const SCRIPTS = {
  "scripted-a": [edit("item.price + item.quantity"), { write: "NOTES.md", content: "Fixed the total.\n" }],
  "scripted-b": [edit("item.price * item.quantity")],
  "scripted-c": [{ answer: "It looks fine to me." }],
};

const paint = (code, text) => (process.stdout.isTTY && !process.env.NO_COLOR ? `\x1b[${code}m${text}\x1b[0m` : text);
const heading = (text) => console.log(`\n${paint(1, text)}`);
const show = (text) => console.log(text.trimEnd().replace(/^/gm, "   "));

function showDiff(diff) {
  const changed = diff.split("\n").filter((line) => /^[-+]/.test(line));
  show(changed.map((line) => paint(/^(---|\+\+\+)/.test(line) ? 2 : line[0] === "+" ? 32 : 31, line)).join("\n"));
}

function showComparison(runs) {
  const rows = runs.map(({ backend, status, changes, check, durationMs }) => [
    backend,
    status,
    String(changes.fileCount),
    `+${changes.added} -${changes.deleted}`,
    `${(durationMs / 1000).toFixed(1)} s`,
    `${check.passed ? paint(32, "passed") : paint(31, "failed")}: ${check.outputTail.trim()}`,
  ]);
  const widths = [12, 11, 7, 7, 7, 0];
  for (const row of [["worker", "status", "files", "lines", "time", "check"], ...rows]) {
    show(row.map((cell, column) => cell.padEnd(widths[column])).join(""));
  }
}

async function tellStory(scope) {
  console.log("cli-agent-bridge demo: the real server and real Git, with scripted workers in place of models.");
  const repo = makeRepo(scope, { "cart.js": COMMITTED });
  const backends = Object.fromEntries(Object.keys(SCRIPTS).map((name) => [name, SCRIPTED]));
  const workspaces = { [repo.path]: { check: nodeCommand(repo, "check", CHECK) } };
  const bridge = startBridge(scope, { config: { backends, workspaces } });

  heading("1. total() ignores quantities, and you have an uncommitted edit in the same file");
  repo.write("cart.js", MINE);
  showDiff(repo.git("diff"));
  const before = stateOf(repo);

  heading("2. delegate_task, wait_runs: three workers try at once, each isolated and then checked");
  const runIds = [];
  for (const [backend, steps] of Object.entries(SCRIPTS)) {
    runIds.push(assertOk(await bridge.delegate(repo, steps, { backend, isolate: true, check: true, waitMs: 0 })).runId);
  }
  const { runs } = await bridge.call("wait_runs", { runIds });
  showComparison(runs);
  assert.deepEqual(
    runs.map((run) => run.check.passed),
    [false, true, false],
  );
  assert.deepEqual(stateOf(repo), before);
  const { runId, backend } = runs[1];

  heading(`3. read_run: the patch of ${backend} holds its change, and not yours`);
  const patch = await bridge.read(runId, "patch");
  showDiff(patch);
  assert.doesNotMatch(patch, /EUR/);

  heading("4. apply_run: your checkout now has both");
  assertOk(await bridge.call("apply_run", { runId }));
  showDiff(repo.git("diff"));
  assert.equal(repo.read("cart.js"), SCRIPTS[backend][0].content);

  heading("5. undo_run: the worker's change is gone, and your edit is intact");
  assertOk(await bridge.call("undo_run", { runId }));
  showDiff(repo.git("diff"));
  assert.deepEqual(stateOf(repo), before);
}

const cleanUps = [];
try {
  await tellStory({ after: (cleanUp) => cleanUps.push(cleanUp) });
} finally {
  for (const cleanUp of cleanUps) await cleanUp();
}
