// Every tool and terminal command on one checkout, each beside its floor.
import * as fs from "node:fs";
import { eventually, makeHome, startBridge, terminal } from "../support/bridge.mjs";
import { cleanEnvironment } from "../support/repo.mjs";
import { EDIT } from "./checkouts.mjs";
import { expect, heading, interleave, report, run } from "./timing.mjs";

const IDLE = { command: "true", buildArgs: [] };
const REVIEWER = { ...IDLE, brief: true, modes: { "read-only": { description: "Does nothing." } } };
const CONFIG = { backends: { true: IDLE, reviewer: REVIEWER } };

function floorsOf(repo, home) {
  const options = { cwd: repo.path, env: cleanEnvironment(home.path) };
  const status = () => run("git", ["status"], options);
  const around = async (...worker) => {
    await status();
    await run(...worker, options);
    await status();
  };
  const worktree = (path) => run("git", ["worktree", "add", "-q", "--detach", path], options);
  return { status, around, worktree, node: () => run(process.execPath, ["-e", ""], options) };
}

async function inPlace(bridge, repo, floors, rounds, goals) {
  const ms = await interleave(rounds, async (lap) => {
    const call = async (tool, args) => expect(await lap(tool, () => bridge.call(tool, args)));
    await lap("status", floors.status);
    await call("workspace_status", { workspacePath: repo.path });
    await lap("floor of no-op", () => floors.around("true", []));
    expect(await lap("no-op", () => bridge.delegate(repo, "x", { backend: "true", allowDirty: true })), "no_changes");
    await lap("floor of edit", () => floors.around("sh", ["-c", EDIT]));
    repo.git("checkout", "-q", "a.txt", "b.txt");
    const { runId } = expect(await lap("edit", () => bridge.delegate(repo, EDIT, { allowDirty: true })), "succeeded");
    await lap("ping", () => bridge.request("ping"));
    await call("wait_runs", { runIds: [runId] });
    await call("read_run", { runId, part: "patch" });
    for (const tool of ["cancel_run", "undo_run", "apply_run", "undo_run"]) await call(tool, { runId });
    await lap("paths", () => bridge.call("apply_run", { runId, paths: ["a.txt"] }).then(expect));
    repo.write("b.txt", `${repo.read("b.txt")}a clash\n`);
    await lap("markers", () => bridge.call("apply_run", { runId, markers: true }).then(expect));
    await lap("branch", () => bridge.call("apply_run", { runId, branch: runId }).then(expect));
    repo.git("branch", "-qD", runId);
    repo.git("checkout", "-q", "a.txt", "b.txt");
    const review = { backend: "reviewer", mode: "read-only" };
    expect(await lap("review", () => bridge.delegate(repo, "x", review)));
    await lap("true", () => run("true", ["--version"]));
    await call("list_backends", { backend: "true" });
  });
  report("workspace_status", ms.workspace_status, ms.status, "git status");
  report("delegate_task, no-op", ms["no-op"], ms["floor of no-op"], "status; worker; status", 4);
  report("delegate_task, two-file edit", ms.edit, ms["floor of edit"], "status; worker; status", goals.edit);
  for (const tool of ["undo_run", "apply_run"]) report(tool, ms[tool], ms.status, "git status", goals.transfer);
  for (const option of ["paths", "markers", "branch"])
    report(`apply_run, ${option}`, ms[option], ms.status, "git status");
  report("delegate_task, review with its diff", ms.review, ms["floor of no-op"], "status; worker; status");
  for (const tool of ["wait_runs", "read_run", "cancel_run"]) report(tool, ms[tool], ms.ping, "ping");
  report("list_backends, one probe", ms.list_backends, ms.true, "the probe alone");
  return ms;
}

async function isolated(bridge, repo, floors, rounds, goals) {
  const bare = repo.beside("bare-worktree");
  // Removal goes on in the background, and would slow down the next step.
  const quiet = async () => {
    await eventually(() => !fs.readdirSync(`${bridge.home.state}/trash`).some((name) => name.startsWith("bin-")));
    await run("sync", []);
  };
  const ms = await interleave(rounds, async (lap) => {
    const call = async (tool, { runId }) => expect(await lap(tool, () => bridge.call(tool, { runId })));
    await lap("worktree", () => floors.worktree(bare));
    repo.git("worktree", "remove", "--force", bare);
    await run("sync", []);
    await call(
      "discard_run",
      expect(await lap("no-op", () => bridge.delegate(repo, "x", { backend: "true", isolate: true }))),
    );
    await quiet();
    const edited = expect(await bridge.delegate(repo, EDIT, { isolate: true }), "succeeded");
    await run("sync", []);
    await lap("status", floors.status);
    await call("apply_run", edited);
    await call("undo_run", edited);
    await quiet();
  });
  report("delegate_task, isolated no-op", ms["no-op"], ms.worktree, "git worktree add");
  report("apply_run, isolated", ms.apply_run, ms.status, "git status", goals.transfer);
  report("discard_run", ms.discard_run, ms.status, "git status");
}

async function commands(scope, home, repo, floors, rounds) {
  const ms = await interleave(rounds, async (lap) => {
    const command = async (name, ...args) => {
      const { status, stdout, stderr } = await lap(name, () =>
        terminal(scope, [name, ...args], { home, cwd: repo.path }),
      );
      if (status !== 0) throw new Error(stdout + stderr);
      return /\b\w{8,9}-[0-9a-f]{10}\b/.exec(stdout)?.[0];
    };
    await lap("node", floors.node);
    await lap("status", floors.status);
    await lap("around", () => floors.around("sh", ["-c", EDIT]));
    repo.git("checkout", "-q", "a.txt", "b.txt");
    const runId = await command("run", "sh", "--allow-dirty", EDIT);
    for (const name of ["watch", "diff", "cancel", "undo", "apply", "undo"]) await command(name, runId);
    await lap("branch", () => terminal(scope, ["apply", runId, "--branch", runId], { home }));
    repo.git("branch", "-qD", runId);
    for (const name of ["runs", "unlock"]) await command(name);
    await command("backends", "true");
  });
  report("terminal run, two-file edit", ms.run, ms.node + ms.around, "node; status; worker; status");
  for (const name of ["runs", "undo", "apply"])
    report(`terminal ${name}`, ms[name], ms.node + ms.status, "node; git status");
  report("terminal apply --branch", ms.branch, ms.node + ms.status, "node; git status");
  for (const name of ["watch", "diff", "cancel", "unlock", "backends"])
    report(`terminal ${name}`, ms[name], ms.node, "node");
}

async function terminalDiscard(scope, bridge, repo, floors, rounds) {
  const ms = await interleave(rounds, async (lap) => {
    const { runId } = expect(await bridge.delegate(repo, EDIT, { isolate: true }));
    await lap("floor", () => floors.node().then(floors.status));
    const { stdout } = await lap("discard", () => terminal(scope, ["discard", runId, "--json"], { home: bridge.home }));
    expect(JSON.parse(stdout));
  });
  report("terminal discard", ms.discard, ms.floor, "node; git status");
}

/** Returns the medians of the in-place tools, for the figures on growth. */
export async function tools(scope, repo, { title, rounds, worktreeRounds = rounds >> 1, goals = {} }, { only }) {
  const home = makeHome(scope, CONFIG);
  const [bridge, floors] = [startBridge(scope, { home }), floorsOf(repo, home)];

  heading(title);
  const ms = only && only !== "in-place" ? undefined : await inPlace(bridge, repo, floors, rounds, goals);
  if (!only || only === "terminal") await commands(scope, home, repo, floors, rounds);
  if (!only || only === "isolated") await isolated(bridge, repo, floors, worktreeRounds, goals);
  if (!only) await terminalDiscard(scope, bridge, repo, floors, 3);
  return ms;
}
