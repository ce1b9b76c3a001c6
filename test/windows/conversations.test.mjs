// Conversations, questions, steering and detached runs, with the worker's input passing through a Job Object's launcher.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { AGENT, eventually, isAlive, makeHome, ROOT, startBridge } from "../support/bridge.mjs";
import { assertOk, listed, withScripts } from "../support/checkout.mjs";
import { runFolder, runWhen, startHanging, startHeld } from "../support/checks.mjs";
import { EDIT } from "../support/copies.mjs";
import { defer, makeFolder, makeRepo } from "../support/repo.mjs";

const ask = (bridge, repo, steps, args) => bridge.delegate(repo, steps, { backend: "agent", ...args });

test("an agent answers, edits in its folder, runs what is allowed, and is denied what cmd would add to it", async (t) => {
  const repo = makeRepo(t);
  const config = { backends: { agent: AGENT }, workspaces: { [repo.path]: { allow: ["mkdir *", "echo a> ran.txt"] } } };
  const denied = ["mkdir a & echo x> b.txt", "mkdir %USERNAME%"];
  const steps = [{ edit: "新.txt" }, { run: "echo a> ran.txt" }, ...denied.map((run) => ({ run })), { answer: "é✓" }];

  const run = assertOk(await ask(startBridge(t, { config }), repo, steps));

  assert.deepEqual([run.answer, listed(run)], ["é✓", ["added ran.txt", "added 新.txt"]]);
  assert.deepEqual([run.denials.length, run.strayProcesses], [2, 0]);
});

test("the person is asked once, and always is remembered", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { config: { backends: { agent: AGENT } }, initialize: false });
  const client = { capabilities: { elicitation: {} }, clientInfo: { name: "test", version: "1" } };
  await bridge.request("initialize", { protocolVersion: "2025-11-25", ...client });
  const questions = () => bridge.messages.filter(({ method }) => method === "elicitation/create");
  const command = { run: "echo a>> ran.txt" };

  const running = ask(bridge, repo, [command, command]);
  const { id } = await eventually(() => questions()[0]);
  bridge.send({ id, result: { action: "accept", content: { decision: "always" } } });

  assertOk(await running);
  assert.deepEqual([repo.read("ran.txt"), questions().length], ["a\r\na\r\n", 1]);
});

test("an agent is steered from another server", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { config: { backends: { agent: AGENT } } });
  const { runId } = await startHanging(bridge, repo, [{ write: "first.txt" }], { backend: "agent" });

  const message = JSON.stringify([{ write: "second.txt" }]);
  assertOk(await startBridge(t, { home: bridge.home }).call("steer_run", { runId, message }));

  assert.deepEqual(listed(assertOk(await bridge.wait(runId))), ["added first.txt", "added second.txt"]);
});

test("a one-way worker is steered by ending its job and resuming its session", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId, pid } = await startHanging(bridge, repo, [{ write: "first.txt" }]);
  await runWhen(bridge, runId, (run) => run.sessionId);

  assertOk(await bridge.call("steer_run", { runId, message: JSON.stringify([{ write: "second.txt" }]) }));

  assert.deepEqual(listed(assertOk(await bridge.wait(runId))), ["added first.txt", "added second.txt"]);
  assert.equal(isAlive(pid), false);
});

test("an MCP server that is started with npx reaches the agent as a program with plain arguments", async (t) => {
  const home = makeHome(t, {
    backends: { agent: AGENT },
    mcpServers: { docs: { command: "npx", args: ["--version"] } },
  });

  assertOk(await ask(startBridge(t, { home }), makeRepo(t), EDIT, { mcpServers: ["docs"] }));

  const heard = fs.readFileSync(join(home.path, "agent-heard.ndjson"), "utf8").trim().split("\n").map(JSON.parse);
  const [{ command, args }] = heard.find(({ method }) => method === "session/new").params.mcpServers;
  assert.match(execFileSync(command, args, { encoding: "utf8", windowsHide: true }), /^\d+\.\d+\.\d+/);
});

test("a detached run is checked after its server was killed and its plugin removed", async (t) => {
  const [repo, plugin] = [makeRepo(t), makeFolder(t)];
  fs.mkdirSync(join(plugin, "dist"));
  for (const name of ["dist/server.mjs", "backends.json", "ps1-runner.ps1"]) {
    fs.copyFileSync(join(ROOT, name), join(plugin, name));
  }
  const home = makeHome(t, withScripts(repo, { check: 'fs.statSync("new.txt")' }).config);
  const first = startBridge(t, { home, entry: join(plugin, "dist", "server.mjs") });
  const { runId, release } = await startHeld(first, repo, EDIT, { detach: true, isolate: true, check: true });
  const { owner } = JSON.parse(fs.readFileSync(join(runFolder(home, runId), "record.json")));
  defer(t, () => eventually(() => !isAlive(owner.pid)));

  first.child.kill("SIGKILL");
  await first.exited;
  fs.rmSync(plugin, { recursive: true });
  release();
  const second = startBridge(t, { home });
  const run = await second.wait(runId);

  assert.deepEqual([run.status, run.check?.passed], ["succeeded", true], run.error);
  assertOk(await second.call("apply_run", { runId }));
  assert.ok(repo.has("new.txt"));
});
