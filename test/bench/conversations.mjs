// The time that the bridge adds to a conversation, and the cost of detaching.
import * as fs from "node:fs";
import { createInterface } from "node:readline";
import { AGENT, eventually, makeHome, startBridge, terminal } from "../support/bridge.mjs";
import { makeRepo } from "../support/repo.mjs";
import { expect, heading, interleave, median, report, run } from "./timing.mjs";

const ROUNDS = 20;
/** A worker step that notes the time, by the clock that this process reads too. */
const stamp = (file) => ({
  js: `import fs from "node:fs"; fs.writeFileSync(${JSON.stringify(file)}, String(performance.timeOrigin + performance.now()));`,
});
const now = () => performance.timeOrigin + performance.now();
const stampIn = (file) => eventually(() => fs.existsSync(file) && Number(fs.readFileSync(file, "utf8")));
const asking = (command) => ({ ask: { kind: "execute", title: "Shell", rawInput: { command } } });

/** A host whose person says yes at once. `answeredAt` is when. */
function startHost(scope, home) {
  const bridge = startBridge(scope, { home, initialize: false });
  bridge.request("initialize", { protocolVersion: "2025-11-25", capabilities: { elicitation: {} } });
  createInterface({ input: bridge.child.stdout }).on("line", (line) => {
    const { id, method } = JSON.parse(line);
    if (method !== "elicitation/create") return;
    bridge.answeredAt = now();
    bridge.send({ id, result: { action: "accept", content: { decision: "once" } } });
  });
  return bridge;
}

async function latencies(scope, repo, home, detach) {
  const [host, other] = [startHost(scope, home), startBridge(scope, { home })];
  const samples = {
    "an allowed command's answer": [],
    "a question, to the host": [],
    "a person's answer": [],
    "a steering message": [],
  };
  for (let round = 0; round < ROUNDS; round++) {
    const [a, b, c, d] = [..."abcd"].map((name) => repo.beside(`${name}-${detach}-${round}`));
    const steps = [stamp(a), asking("npm test"), stamp(b), asking("npm run lint"), stamp(c), { sleep: 60_000 }];
    const { runId } = expect(await host.delegate(repo, steps, { backend: "agent", isolate: true, detach, waitMs: 0 }));
    const waiting = host.wait(runId);
    const [began, allowed, approved] = [await stampIn(a), await stampIn(b), await stampIn(c)];
    const sent = now();
    expect(await other.call("steer_run", { runId, message: JSON.stringify([stamp(d)]) }));
    const spans = [allowed - began, host.answeredAt - allowed, approved - host.answeredAt, (await stampIn(d)) - sent];
    for (const [at, list] of Object.values(samples).entries()) list.push(spans[at]);
    expect(await waiting);
  }
  for (const [name, list] of Object.entries(samples)) {
    report(name + (detach ? ", detached" : ""), median(list), undefined, "the worker's own step included", 50);
  }
}

async function detaching(scope, repo, home) {
  const bridge = startBridge(scope, { home });
  const ms = await interleave(ROUNDS, async (lap) => {
    await lap("node", () => run(process.execPath, ["-e", ""]));
    for (const detach of [false, true]) {
      expect(await lap(detach, () => bridge.delegate(repo, "echo more >>base.txt", { isolate: true, detach })));
    }
    const { runId } = await bridge.delegate(repo, [{ sleep: 60_000 }], {
      backend: "agent",
      mode: "read-only",
      waitMs: 0,
    });
    expect(
      JSON.parse((await lap("steer", () => terminal(scope, ["steer", runId, "Stop.", "--json"], { home }))).stdout),
    );
    await bridge.wait(runId);
    await lap("runs", () => terminal(scope, ["runs", "--all"], { home, cwd: repo.path }));
  });
  report("delegate_task, detached edit", ms.true, ms.false, "the same, not detached");
  report("terminal steer", ms.steer, ms.node, "node");
  report("terminal runs --all, 100 runs", ms.runs, ms.node, "node");
}

export async function conversations(scope) {
  const repo = makeRepo(scope);
  const home = makeHome(scope, { backends: { agent: AGENT }, workspaces: { [repo.path]: { allow: ["npm test"] } } });
  heading("Conversations");
  for (const detach of [false, true]) await latencies(scope, repo, home, detach);
  await detaching(scope, repo, home);
}
