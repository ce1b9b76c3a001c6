// npm run bench -- [SUITE...] [--tree FOLDER] [--peer] [--against SERVER.MJS] [--only in-place|terminal|isolated]
// Suites: start-up, tiny, 5k, 50k, dirty, load, evidence, conversations, isolation, and tree, which copies FOLDER. The default is all that can run.
import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { makeCheckout } from "./checkouts.mjs";
import { conversations } from "./conversations.mjs";
import { evidence } from "./evidence.mjs";
import { isolation } from "./isolation.mjs";
import { load } from "./load.mjs";
import { startUp } from "./start-up.mjs";
import { heading, report } from "./timing.mjs";
import { tools } from "./tools.mjs";

const options = {
  tree: { type: "string" },
  peer: { type: "boolean" },
  against: { type: "string" },
  only: { type: "string" },
};
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const LARGE = { edit: 1.5, transfer: 2 };
const CHECKOUTS = {
  tiny: { title: "Two files", rounds: 40 },
  "5k": { title: "5,000 files, 5,000 refs", files: 5000, refs: 5000, rounds: 20 },
  "50k": { title: "50,000 files, 5,000 refs", files: 50_000, refs: 5000, rounds: 12, worktreeRounds: 3, goals: LARGE },
  dirty: { title: "5,000 files, all dirty", files: 5000, dirty: 5000, rounds: 12 },
  tree: { title: "The given tree", tree: values.tree, rounds: 8, worktreeRounds: 3, goals: LARGE },
};
const medians = {};

async function onCheckout(scope, name) {
  medians[name] = await tools(scope, await makeCheckout(scope, CHECKOUTS[name]), CHECKOUTS[name], values);
  if (name !== "dirty" || !medians.dirty) return;
  const tenth = { title: "5,000 files, 500 dirty", files: 5000, dirty: 500, rounds: 12 };
  medians.tenth = await tools(scope, await makeCheckout(scope, tenth), tenth, { only: "in-place" });
}

const SUITES = {
  "start-up": (scope) => startUp(scope, values),
  ...Object.fromEntries(Object.keys(CHECKOUTS).map((name) => [name, (scope) => onCheckout(scope, name)])),
  load,
  evidence,
  conversations,
  isolation,
};
const runnable = (name) =>
  (name !== "tree" || values.tree) &&
  (!["load", "evidence", "isolation"].includes(name) || process.platform === "linux");
const chosen = positionals.length > 0 ? positionals : Object.keys(SUITES).filter(runnable);
const unknown = chosen.find((name) => !SUITES[name] || !runnable(name));
if (unknown)
  throw new Error(`Cannot run "${unknown}". The suites are ${Object.keys(SUITES).join(", ")}; tree needs --tree.`);

console.log(`Node ${process.versions.node}, ${cpus().length} x ${cpus()[0].model}. Medians of interleaved rounds.`);
for (const name of chosen) {
  const cleanUps = [];
  try {
    await SUITES[name]({ after: (cleanUp) => cleanUps.push(cleanUp) });
  } finally {
    for (const cleanUp of cleanUps) await cleanUp();
  }
}
for (const [title, large, small] of [
  ["Ten times the files", "50k", "5k"],
  ["Ten times the dirty files", "dirty", "tenth"],
]) {
  if (!medians[large] || !medians[small]) continue;
  heading(title);
  for (const step of ["workspace_status", "no-op", "edit", "undo_run"])
    report(step, medians[large][step], medians[small][step], "the smaller checkout", 10);
}
