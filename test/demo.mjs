// `npm run demo`: the real server and real Git in a scratch repository. The workers are scripted: no model is involved.
import assert from "node:assert/strict";
import { AGENT, startBridge } from "./support/bridge.mjs";
import { assertOk, stateOf } from "./support/checkout.mjs";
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
const CHECK = `const total = require("./cart.js").total([{ price: 250, quantity: 2 }]);
console.log(total === 500 ? "2 x 250 is 500" : "2 x 250 should be 500, not " + total);
process.exitCode = total === 500 ? 0 : 1;`;

const changelog = (line) => ({ append: "CHANGELOG.md", content: `- ${line}\n` });
const edit = (from, to) => ({ write: "cart.js", content: MINE.replace(from, to) });
const TEST = "node test.js";
const SCRIPTS = {
  "scripted-a": [edit("item.price;", "item.price + item.quantity;"), { run: "git push" }],
  "scripted-b": [edit("item.price;", "item.price * item.quantity;"), { run: TEST }, changelog("Count quantities.")],
  "scripted-c": [{ write: "README.md", content: "Prices are in cents.\n" }, changelog("Add a README.")],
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
    check ? `${check.passed ? paint(32, "passed") : paint(31, "failed")}: ${check.outputTail.trim()}` : "",
  ]);
  const widths = [12, 11, 7, 7, 7, 0];
  for (const row of [["worker", "status", "files", "lines", "time", "check"], ...rows]) {
    show(row.map((cell, column) => cell.padEnd(widths[column])).join(""));
  }
}

async function tellStory(scope) {
  console.log("cli-agent-bridge demo: the real server and real Git, with scripted workers in place of models.");
  const repo = makeRepo(scope, { "cart.js": COMMITTED, "test.js": CHECK, "CHANGELOG.md": "# Changes\n" });
  const backends = Object.fromEntries(Object.keys(SCRIPTS).map((name) => [name, AGENT]));
  const bridge = startBridge(scope, { config: { backends, workspaces: { [repo.path]: { allow: [TEST] } } } });
  const delegate = async (backend, args) =>
    assertOk(await bridge.delegate(repo, SCRIPTS[backend], { backend, isolate: true, waitMs: 0, ...args })).runId;

  heading("1. total() ignores quantities, and you have an uncommitted edit in the same file");
  repo.write("cart.js", MINE);
  showDiff(repo.git("diff"));
  const before = stateOf(repo);

  heading("2. delegate_task, wait_runs: two workers try to fix it while a third writes docs, each in its own copy");
  const checked = { checkCommand: TEST };
  const runIds = [
    await delegate("scripted-a", checked),
    await delegate("scripted-b", checked),
    await delegate("scripted-c"),
  ];
  const [wrong, fix, docs] = runIds;
  const { runs } = await bridge.call("wait_runs", { runIds });
  showComparison(runs);
  assert.deepEqual(
    runs.map((run) => run.check?.passed),
    [false, true, undefined],
  );
  assert.deepEqual(stateOf(repo), before);

  heading("3. read_run: a worker may run the test that you allowed, and nothing else unasked");
  const actions = [await bridge.read(fix, "actions"), await bridge.read(wrong, "actions")].join("");
  show(
    actions
      .match(/(allowed|denied)\t.*/g)
      .filter((line) => !line.includes("settings"))
      .join("\n"),
  );
  assert.match(actions, /allowed\tnode test.js \(it is the run's check.*denied\tgit push/s);

  heading("4. apply_run: the fix goes in beside your edit; the docs clash with it in the changelog, and get markers");
  assertOk(await bridge.call("discard_run", { runId: wrong }));
  assertOk(await bridge.call("apply_run", { runId: fix }));
  const { conflicts } = assertOk(await bridge.call("apply_run", { runId: docs, markers: true }));
  showDiff(repo.git("diff"));
  assert.deepEqual(conflicts, ["CHANGELOG.md"]);
  assert.match(repo.read("cart.js"), /EUR.*item.price \* item.quantity/s);

  heading("5. undo_run: both runs are gone, and your edit is intact");
  for (const runId of [docs, fix]) assertOk(await bridge.call("undo_run", { runId }));
  showDiff(repo.git("diff"));
  assert.deepEqual(stateOf(repo), before);
}

const cleanUps = [];
try {
  await tellStory({ after: (cleanUp) => cleanUps.push(cleanUp) });
} finally {
  for (const cleanUp of cleanUps) await cleanUp();
}
