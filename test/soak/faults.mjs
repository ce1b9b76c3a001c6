// Many runs on a few shared checkouts, with random faults, and what must hold all the same.
import * as fs from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, makeHome, startBridge } from "../support/bridge.mjs";
import { storedRuns } from "../support/checks.mjs";
import {
  ESCAPES,
  environmentFor,
  findProgram,
  killEverything,
  makeEscape,
  signal,
  watchdogOf,
} from "../support/processes.mjs";
import { seeded } from "../support/random.mjs";
import { makeRepo } from "../support/repo.mjs";

const CHECKOUTS = 4;
/** The first servers are never killed: their memory is measured, and they answer for the dead. */
const SPARED = 2;
export const STUCK_MS = 180_000;
/** Resident memory drifts with the collector's habits. What is left after a collection shows a leak. */
const HEAP_PROBE = `process.on("SIGUSR2", () => {
  gc();
  gc(); // Buffers that one collection found dead are counted until the next.
  const { heapUsed, external } = process.memoryUsage();
  console.error("live bytes", heapUsed + external);
})`;
const FLOCK = findProgram("flock");

export const isLive = (run) => run.status === "queued" || run.status === "running";
export const readIfThere = (path) => (fs.existsSync(path) ? fs.readFileSync(path, "utf8") : "");

/** Gives `work` a stand-in for a test context, and cleans up after it. */
export async function withScope(work) {
  const cleanUps = [];
  try {
    return await work({ after: (cleanUp) => cleanUps.push(cleanUp) });
  } finally {
    for (const cleanUp of cleanUps) await cleanUp();
  }
}

// ---- Servers ----

function startServer(world, index) {
  const env = environmentFor(world.t, index % 2 === 0 ? "kernel" : "sweep");
  const nodeArgs = ["--expose-gc", "--import", `data:text/javascript,${encodeURIComponent(HEAP_PROBE)}`];
  const bridge = startBridge(world.t, { home: world.home, env, nodeArgs });
  const died = bridge.exited.then(() => {
    if (!bridge.killed && !world.over) world.problems.push(`server ${index} died by itself: ${bridge.stderr}`);
  });
  /** Resolves to nothing if the server dies first. */
  bridge.ask = (name, args) => Promise.race([bridge.call(name, args), died]);
  world.servers[index] = Object.assign(bridge, { index });
}

function killServer({ world, bridge }, kill = () => bridge.child.kill("SIGKILL")) {
  if (bridge.killed) return;
  bridge.killed = true;
  kill();
  startServer(world, bridge.index);
}

function killAll(target) {
  killServer(target, () => killEverything(target.bridge, target.worker));
}

function killWatchdog({ bridge }) {
  const watchdog = watchdogOf(bridge);
  if (watchdog) signal(watchdog, "SIGKILL");
}

// ---- Faults ----

/** `share` is in runs per hundred. `stays` makes the worker wait for its fault; the others strike at any moment. */
const FAULTS = {
  none: { share: 62, ends: [] },
  timeout: { share: 2, stays: true, ends: ["timed_out"], args: { timeoutMs: 5000 } },
  "early cancel": { share: 8, ends: ["cancelled"], strike: cancel },
  cancel: { share: 8, stays: true, ends: ["cancelled"], strike: cancel },
  "killed worker": { share: 5, stays: true, ends: ["failed"], strike: ({ worker }) => signal(worker, "SIGKILL") },
  "killed watchdog": { share: 5, ends: [], strike: killWatchdog },
  "early killed server": { share: 4, fatal: true, ends: [], strike: killServer },
  "killed server": { share: 3, fatal: true, stays: true, ends: [], strike: killServer },
  "all killed": { share: 3, fatal: true, stays: true, ends: [], strike: killAll },
};

async function cancel({ world, started, plan }) {
  const run = await started;
  if (run) await world.servers[plan.number % SPARED].call("cancel_run", { runId: run.runId });
}

function drawPlans({ servers, runs, seed }) {
  const random = seeded(seed);
  const faults = Object.entries(FAULTS).flatMap(([name, { share }]) => Array(share).fill(name));
  return Array.from({ length: runs }, (_, number) => {
    const fault = random.pick(faults);
    const first = FAULTS[fault].fatal ? SPARED : 0;
    return {
      number,
      fault,
      server: first + random.below(servers - first),
      checkout: random.below(CHECKOUTS),
      kind: random.chance(0.25) || FAULTS[fault].stays ? random.pick(Object.keys(ESCAPES)) : undefined,
      delayMs: random.below(2 ** random.below(10)),
    };
  });
}

// ---- One run ----

/** Every process of a run inherits a flock, so the next worker notices an overlap or a survivor by itself. */
function taskFor({ number, fault }, repo, fugitive) {
  return `exec 9>'${repo.beside("flock")}'
    '${FLOCK}' -n 9 || echo ${number} >>'${repo.beside("overlaps")}'
    echo token-${number} >slot-${number % 16}.txt
    echo ${number} >>'${repo.beside("edited")}'
    ${fugitive?.command(FAULTS[fault].stays ? "stay" : "exit") ?? ""}`;
}

async function outcomeOf(world, bridge, runId) {
  const args = { runIds: [runId], waitMs: STUCK_MS };
  return ((await bridge.ask("wait_runs", args)) ?? (await world.servers[0].call("wait_runs", args))).runs[0];
}

async function play(t, world, plan) {
  const { stays, strike, args } = FAULTS[plan.fault];
  const [bridge, repo] = [world.servers[plan.server], world.repos[plan.checkout]];
  const fugitive = plan.kind && makeEscape(t, plan.kind);
  const task = taskFor(plan, repo, fugitive);
  const call = { backend: "sh", task, workspacePath: repo.path, allowDirty: true, waitMs: 0, ...args };
  const started = bridge.ask("delegate_task", call);
  let over = false;
  const outcome = started.then((run) => (run?.runId ? outcomeOf(world, bridge, run.runId) : run));
  outcome.finally(() => {
    over = true;
  });
  if (stays) await eventually(() => over || fugitive.workerNow(), 2 * STUCK_MS);
  await sleep(plan.delayMs);
  if (!over) await strike?.({ world, bridge, plan, started, worker: fugitive?.workerNow() });
  const run = await outcome;
  if (run) return judge(world, { plan, run, bridge, fugitive });
  world.outcomes.push("unanswered");
}

function judge(world, { plan, run, bridge, fugitive }) {
  const { ends, stays } = FAULTS[plan.fault];
  const allowed = [...ends, ...(stays ? [] : ["succeeded"]), ...(bridge.killed ? ["interrupted"] : [])];
  const calm = run.status === "succeeded" && !bridge.killed;
  const checks = {
    "stuck lock": isLive(run),
    survivor: fugitive?.isLoose(),
    "wrong status": !allowed.includes(run.status),
    "false alarm": !run.treeTerminated || (calm && (run.warnings.length > 0 || (!fugitive && run.strayProcesses > 0))),
  };
  for (const [problem, found] of Object.entries(checks)) {
    if (found) world.problems.push(`${problem}: ${JSON.stringify(plan)} gave ${JSON.stringify(run)}`);
  }
  world.outcomes.push(run.status);
}

// ---- The whole ----

/** Each edit must be in exactly one stored patch, even if its server died before it could name the run. */
async function auditPatches(world) {
  const credited = new Map();
  for (const runId of storedRuns(world.home)) {
    const run = await outcomeOf(world, world.servers[0], runId);
    if (isLive(run)) world.problems.push(`never finished: ${JSON.stringify(run)}`);
    const tokens = [...(run.changes?.patch ?? "").matchAll(/^\+token-(\d+)$/gm)].map((match) => match[1]);
    if (tokens.length > 1) world.problems.push(`${runId} is credited with the edits of runs ${tokens}`);
    for (const token of tokens) credited.set(token, (credited.get(token) ?? 0) + 1);
  }
  const logged = (name) => world.repos.flatMap((repo) => readIfThere(repo.beside(name)).split("\n").filter(Boolean));
  for (const number of logged("overlaps")) world.problems.push(`overlap: run ${number} found another at work`);
  for (const number of logged("edited")) {
    if (credited.get(number) !== 1) world.problems.push(`run ${number} is in ${credited.get(number) ?? 0} patches`);
  }
  return logged("edited").length;
}

async function liveKibibytes(bridge) {
  const from = bridge.stderr.length;
  bridge.child.kill("SIGUSR2");
  const [, bytes] = await eventually(() => /live bytes (\d+)\n/.exec(bridge.stderr.slice(from)));
  return Math.round(bytes / 1024);
}

/** Taken while nothing runs, after every spared server has had a run in every checkout. */
async function measure(world) {
  const spared = world.servers.slice(0, SPARED);
  for (const bridge of spared) {
    for (const repo of world.repos) {
      const run = await bridge.delegate(repo, "true", { allowDirty: true, waitMs: STUCK_MS });
      if (run.status !== "no_changes") world.problems.push(`stuck lock: ${JSON.stringify(run)}`);
    }
  }
  const most = (read) => Math.max(...spared.map(({ child }) => read(`/proc/${child.pid}`)));
  const count = (folder) => fs.readdirSync(folder).length;
  return {
    "live heap (KiB)": Math.max(...(await Promise.all(spared.map(liveKibibytes)))),
    "resident (MiB)": most((path) => Math.round(readIfThere(`${path}/status`).match(/VmRSS:\s*(\d+)/)[1] / 1024)),
    descriptors: most((path) => count(`${path}/fd`)),
    "Git directory files": world.repos.reduce((sum, repo) => sum + count(join(repo.path, ".git")), 0),
    "owner files": fs.readdirSync(join(world.home.state, "owners"), { recursive: true }).length,
  };
}

/** How far each measure may rise after the first fifth. A server that has yet to launch anything has no owner files. */
const slackFor = (servers) => ({
  "live heap (KiB)": 2048,
  "resident (MiB)": 64,
  descriptors: 2,
  "Git directory files": 0,
  "owner files": 3 * servers,
});

export function tally(names) {
  const distinct = [...new Set(names)].sort();
  return distinct.map((name) => `${names.filter((other) => other === name).length} ${name}`).join(", ");
}

export async function soak(t, { servers, runs, seed }) {
  const began = Date.now();
  const repos = Array.from({ length: CHECKOUTS }, () => makeRepo(t));
  const world = { t, home: makeHome(t), repos, servers: [], outcomes: [], problems: [] };
  for (let index = 0; index < servers; index++) startServer(world, index);
  const plans = drawPlans({ servers, runs, seed });
  const samples = [];
  for (let fifth = 0; fifth < 5; fifth++) {
    const queue = plans.slice((fifth * runs) / 5, ((fifth + 1) * runs) / 5);
    const lane = async () => {
      while (queue.length > 0) await withScope((scope) => play(scope, world, queue.shift()));
    };
    await Promise.all(world.servers.map(lane));
    samples.push(await measure(world));
    console.error(`${world.outcomes.length} of ${runs} runs, ${world.problems.length} problems`);
  }
  const figures = {
    setting: `${servers} servers, ${runs} runs, ${CHECKOUTS} checkouts, seed ${seed}`,
    faults: tally(plans.map((plan) => plan.fault)),
    outcomes: tally(world.outcomes),
    "edits traced": await auditPatches(world),
  };
  for (const [name, slack] of Object.entries(slackFor(servers))) {
    const series = samples.map((sample) => sample[name]);
    figures[name] = series.join(" ");
    if (series.at(-1) > series[0] + slack) world.problems.push(`${name} grew: ${figures[name]}`);
  }
  world.over = true;
  return { figures: { ...figures, seconds: Math.round((Date.now() - began) / 1000) }, problems: world.problems };
}
