// npm run soak -- [--servers 8] [--runs 2000] [--conversations 400] [--seed 1] [--no-disk]. Linux only.
// The seed fixes each run's worker and fault; how they interleave is left to a loaded machine.
import { spawn, spawnSync } from "node:child_process";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { defer } from "../support/repo.mjs";
import { soakConversations } from "./conversations.mjs";
import { soak, withScope } from "./faults.mjs";

const { values } = parseArgs({
  options: {
    servers: { type: "string", default: "8" },
    runs: { type: "string", default: "2000" },
    conversations: { type: "string", default: "400" },
    seed: { type: "string", default: "1" },
    "no-disk": { type: "boolean" },
  },
});
const numbers = [values.servers, values.runs, values.conversations, values.seed].map(Number);
const [servers, runs, conversations, seed] = numbers;
if (process.platform !== "linux" || !numbers.every(Number.isInteger) || servers < 3 || runs < 1) {
  console.error("The soak needs Linux, and whole numbers: at least 3 servers and 1 run.");
  process.exit(2);
}

/** Keeps a core busy for as long as this process lives. */
function loadProcessor(t) {
  const spinner = spawn(process.execPath, ["-e", `while (process.ppid === ${process.pid});`], { stdio: "ignore" });
  defer(t, () => spinner.kill());
}

function fillDisks() {
  const namespace = ["--mount", ...(process.getuid() === 0 ? [] : ["--map-root-user"])];
  const tests = fileURLToPath(new URL("full-disk.mjs", import.meta.url));
  return spawnSync("unshare", [...namespace, process.execPath, "--test", tests], { stdio: "inherit" }).status === 0;
}

const parts = await withScope(async (t) => {
  loadProcessor(t);
  const inPlace = await withScope((scope) => soak(scope, { servers, runs, seed }));
  return [inPlace, await withScope((scope) => soakConversations(scope, { servers, runs: conversations, seed }))];
});
const [figures, problems] = [
  Object.assign(...parts.map((part) => part.figures)),
  parts.flatMap((part) => part.problems),
];
for (const [name, value] of Object.entries(figures)) console.log(`${name.padEnd(22)} ${value}`);
console.log([`${problems.length} problems`, ...problems].join("\n  "));
const disksPassed = values["no-disk"] || fillDisks();
process.exit(problems.length === 0 && disksPassed ? 0 : 1);
