// Isolated conversations that are detached, steered, asked about, killed and partly applied, all at random.
import * as fs from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { AGENT, eventually, isAlive, makeHome, startBridge } from "../support/bridge.mjs";
import { stateOf } from "../support/checkout.mjs";
import { runFolder } from "../support/checks.mjs";
import { signal, watchdogOf } from "../support/processes.mjs";
import { seeded } from "../support/random.mjs";
import { makeRepo } from "../support/repo.mjs";
import { isLive, readIfThere, STUCK_MS, tally } from "./faults.mjs";

const FAULTS = ["none", "none", "none", "cancel", "killed server", "killed runner", "killed runner and watchdog"];
/** What the person does when asked. It is also the name of the file that the command would make. */
const PEOPLE = ["unasked", "unasked", "once", "deny", "silent"];

/** A host with a person behind it, who goes by the command's name. */
function startHost(world) {
  const bridge = startBridge(world.t, { home: world.home, initialize: false });
  bridge.request("initialize", { protocolVersion: "2025-11-25", capabilities: { elicitation: {} } });
  createInterface({ input: bridge.child.stdout }).on("line", (line) => {
    const { id, method, params } = JSON.parse(line);
    const decision = method === "elicitation/create" && /touch (once|deny)/.exec(params.message)?.[1];
    if (decision) bridge.send({ id, result: { action: "accept", content: { decision } } });
  });
  return bridge;
}

function drawPlans({ runs, seed }) {
  const random = seeded(seed);
  return Array.from({ length: runs }, (_, number) => {
    const fault = random.pick(FAULTS);
    return {
      number,
      fault,
      detach: fault.startsWith("killed runner") || random.chance(0.5),
      person: random.pick(PEOPLE),
      messages: random.pick([0, 0, 1, 2]),
      partial: random.chance(0.5),
      delayMs: random.below(2 ** random.below(9)),
    };
  });
}

/** The worker edits two files, leaves a process loose, perhaps asks, and waits to be let go. */
function stepsFor({ number, person }, repo) {
  return [
    { write: `a-${number}.txt` },
    { write: `b-${number}.txt` },
    { sh: `setsid sleep 600 >/dev/null 2>&1 & echo $! >'${repo.beside(`loose-${number}`)}'` },
    ...(person === "unasked" ? [] : [{ run: `touch ${person}-${number}` }]),
    { until: repo.beside(`go-${number}`) },
  ];
}

async function strike(world, lane, { fault }, runId) {
  const { pid } = JSON.parse(fs.readFileSync(join(runFolder(world.home, runId), "record.json"))).owner;
  if (fault === "cancel") await world.observer.call("cancel_run", { runId });
  if (fault.endsWith("watchdog")) signal(watchdogOf({ child: { pid } }) ?? pid, "SIGKILL");
  if (fault.startsWith("killed runner")) signal(pid, "SIGKILL");
  if (fault !== "killed server") return;
  lane.host.child.kill("SIGKILL");
  lane.host = startHost(world);
}

/** Returns the messages that the bridge accepted. They race with the fault, and with the run's end. */
async function steer(world, { number, messages }, runId) {
  const accepted = [];
  for (let at = 0; at < messages; at++) {
    const message = `message-${number}-${at}.`;
    if ((await world.observer.call("steer_run", { runId, message })).runId) accepted.push(message);
  }
  return accepted;
}

async function converse(world, lane, plan) {
  const { number, detach, person, delayMs } = plan;
  const { repo } = lane;
  const args = { backend: "agent", isolate: true, detach, waitMs: 0 };
  const { runId } = await lane.host.delegate(repo, stepsFor(plan, repo), args);
  const loose = await eventually(() => Number(readIfThere(repo.beside(`loose-${number}`))), STUCK_MS);
  lane.host.call("wait_runs", { runIds: [runId], waitMs: STUCK_MS }); // Through which the person is asked.
  const steering = sleep(delayMs / 2).then(() => steer(world, plan, runId));
  await sleep(delayMs);
  await strike(world, lane, plan, runId);
  fs.writeFileSync(repo.beside(`go-${number}`), "");
  const accepted = await steering;
  if (person === "silent") await sleep(300).then(() => world.observer.call("cancel_run", { runId }));
  const [run] = (await lane.host.call("wait_runs", { runIds: [runId], waitMs: STUCK_MS })).runs;
  return { run, accepted, loose };
}

/** Applies one file or both, takes that back out, and says whether each step was exact. */
async function decide({ host, repo }, { number, partial }, runId) {
  const [before, a, b] = [stateOf(repo), `a-${number}.txt`, `b-${number}.txt`];
  const { state } = await host.call("apply_run", { runId, ...(partial && { paths: [a] }) });
  const applied = state === (partial ? "partial" : "applied") && repo.has(a) && repo.has(b) !== partial;
  await host.call("undo_run", { runId, force: true }); // The evidence may have come late.
  await host.call("discard_run", { runId });
  return applied && isDeepStrictEqual(stateOf(repo), before);
}

async function play(world, lane, plan) {
  const { number, fault, detach, person } = plan;
  const { run, accepted, loose } = await converse(world, lane, plan);
  const files = run.changes?.files.map(({ path }) => path) ?? [];
  const heard = readIfThere(join(world.home.path, "agent-heard.ndjson")) + run.warnings;
  const mustFinish = person !== "silent" && (fault === "none" || (fault === "killed server" && detach));
  const checks = {
    "stuck lock": isLive(run),
    survivor: isAlive(loose),
    "wrong status": mustFinish && run.status !== "succeeded",
    "lost patch": !files.includes(`a-${number}.txt`) || !files.includes(`b-${number}.txt`),
    "lost message": accepted.some((message) => !heard.includes(message)),
    "unallowed command": files.some((path) => /^(deny|silent)-/.test(path)),
    "lost answer": mustFinish && person === "once" && plan.messages === 0 && !files.includes(`once-${number}`),
    "inexact apply or undo": !(await decide(lane, plan, run.runId)),
  };
  for (const [problem, found] of Object.entries(checks)) {
    if (found) world.problems.push(`${problem}: ${JSON.stringify(plan)} gave ${JSON.stringify(run)}`);
  }
  world.outcomes.push(run.status);
  world.messages += accepted.length;
}

export async function soakConversations(t, { servers, runs, seed }) {
  const world = { t, home: makeHome(t, { backends: { agent: AGENT } }), problems: [], outcomes: [], messages: 0 };
  world.observer = startBridge(t, { home: world.home });
  const plans = drawPlans({ runs, seed });
  const queue = [...plans];
  const lanes = Array.from({ length: servers }, async () => {
    const lane = { host: startHost(world), repo: makeRepo(t, { ".gitignore": ".env\nnode_modules/\n" }) };
    for (const name of [".env", "node_modules/left/index.js"]) lane.repo.write(name, "ignored\n");
    while (queue.length > 0) await play(world, lane, queue.shift());
  });
  await Promise.all(lanes);
  for (const [folder, problem] of Object.entries({ copies: "leftover copy", locks: "stuck lock" })) {
    const left = () => fs.readdirSync(join(world.home.state, folder)).filter((name) => name !== ".gitignore");
    await eventually(() => left().length === 0, 10_000).catch(() => world.problems.push(`${problem}: ${left()}`));
  }
  const figures = {
    conversations: `${runs}, ${plans.filter(({ detach }) => detach).length} detached`,
    "their faults": tally(plans.map(({ fault }) => fault)),
    "their questions": tally(plans.map(({ person }) => person)),
    "their outcomes": tally(world.outcomes),
    "messages traced": world.messages,
    "partial applies": plans.filter(({ partial }) => partial).length,
  };
  return { figures, problems: world.problems };
}
