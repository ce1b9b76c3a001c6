// One editing run at a time in a worktree, whoever asks and however the path is spelt.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { ENTRY, isAlive, makeHome, pidIn, startBridge, terminal } from "../support/bridge.mjs";
import { assertOk, LINUX, listed, POSIX } from "../support/checkout.mjs";
import { contents, runWhen, startHanging, startHeld } from "../support/checks.mjs";
import { defer, makeFolder, makeRepo } from "../support/repo.mjs";

const failing = (names) => ({
  nodeArgs: ["--import", new URL(`../support/faults.mjs?fail=${names}`, import.meta.url).href],
});
const gitFiles = (repo) => fs.readdirSync(join(repo.path, ".git")).sort();
const unlock = (t, repo, home) => terminal(t, ["unlock"], { home, cwd: repo.path });

/** Like `startHeld`, but resolves only once the worker runs. */
async function hold(bridge, repo, steps) {
  const holder = await startHeld(bridge, repo, steps);
  await runWhen(bridge, holder.runId, (run) => run.sessionId);
  return holder;
}

/** Starts a run, and resolves to it once it says that it waits for `holder`. */
async function queueBehind(holder, bridge, repo, steps, args) {
  const { runId } = assertOk(await bridge.delegate(repo, steps, { allowDirty: true, waitMs: 0, ...args }));
  const run = await runWhen(bridge, runId, (run) => run.status !== "queued" || run.activity?.text.includes(holder));
  assert.equal(run.status, "queued");
  return run;
}

/** Puts back the ticket of a run that is over, as `edit` changes it. */
async function plantTicket(bridge, repo, edit) {
  const before = gitFiles(repo);
  const { runId } = await startHanging(bridge, repo);
  const name = gitFiles(repo).find((file) => !before.includes(file));
  const ticket = JSON.parse(repo.read(`.git/${name}`));
  await bridge.call("cancel_run", { runId });
  repo.write(`.git/${name}`, edit(ticket));
  return join(repo.path, ".git", name);
}
const ownedBy = (change) => (ticket) => JSON.stringify({ ...ticket, owner: { ...ticket.owner, ...change } });

describe("the lock", { concurrency: 4 }, () => {
  test("is shared by the root, a subfolder and a link, across servers and state folders, in order", async (t) => {
    const repo = makeRepo(t, { "sub/base.txt": "base\n" });
    fs.symlinkSync(repo.path, repo.beside("link"), "junction");
    const log = (content) => [{ append: repo.beside("log"), content }];
    const holder = await hold(startBridge(t), repo, log("holder "));
    const waiters = [];
    for (const [name, path] of [
      ["subfolder", join(repo.path, "sub")],
      ["link", repo.beside("link")],
      ["root", repo.path],
    ]) {
      const bridge = startBridge(t);
      const { runId } = await queueBehind(holder.runId, bridge, { path }, log(`${name} `));
      waiters.push(() => bridge.wait(runId));
    }

    holder.release();

    for (const finished of waiters) assertOk(await finished());
    assert.equal(repo.read("../log"), "holder subfolder link root ");
  });

  test("moves with a checkout that is renamed mid-run, and is released there", POSIX, async (t) => {
    const repo = makeRepo(t);
    const [first, second] = [startBridge(t), startBridge(t)];
    const holder = await startHanging(first, repo);
    const moved = { path: repo.beside("moved") };
    fs.renameSync(repo.path, moved.path);
    const { runId } = await queueBehind(holder.runId, second, moved, [{ write: "second.txt" }]);

    await first.call("cancel_run", { runId: holder.runId });

    assert.deepEqual(listed(await second.wait(runId)), ["added second.txt"]);
  });

  test("belongs to one worktree: a linked one does not wait", async (t) => {
    const repo = makeRepo(t);
    repo.git("worktree", "add", "-q", "--detach", repo.beside("linked"));
    const bridge = startBridge(t);
    const holder = await startHanging(bridge, repo);

    const run = await bridge.delegate({ path: repo.beside("linked") }, [{ write: "linked.txt" }]);

    assert.deepEqual([run.status, isAlive(holder.pid)], ["succeeded", true]);
  });

  test("serves first users who arrive together, one at a time and without hard links", async (t) => {
    const repo = makeRepo(t);
    const home = makeHome(t);
    const env = {
      CLI_AGENT_BRIDGE_BACKENDS: join(home.state, "backends.json"),
      CLI_AGENT_BRIDGE_HOME: join(home.path, "not", "yet"),
    };
    const bridges = [1, 2, 3].map(() => startBridge(t, { home, env, ...failing("link") }));
    await Promise.all(bridges.map((bridge) => bridge.ready));
    const log = (content) => ({ append: repo.beside("log"), content });
    const work = (n) => [log("in "), { write: `${n}.txt` }, { sleep: 30 }, log("out ")];

    const runs = await Promise.all(
      [...bridges, ...bridges].map((bridge, n) =>
        bridge.delegate(repo, work(n), { allowDirty: true, waitMs: 200_000 }),
      ),
    );

    assert.equal(repo.read("../log"), "in out ".repeat(6));
    for (const [n, run] of runs.entries()) assert.deepEqual(listed(run), [`added ${n}.txt`]);
  });

  test("stays with a frozen owner, who then finishes well", POSIX, async (t) => {
    const repo = makeRepo(t);
    const frozen = startBridge(t);
    const holder = await hold(frozen, repo, [{ write: "holder.txt" }]);
    frozen.child.kill("SIGSTOP");
    defer(t, () => frozen.child.kill("SIGCONT"));
    holder.release();

    const other = startBridge(t, { home: frozen.home });
    const waiter = await other.delegate(repo, [{ write: "waiter.txt" }], { allowDirty: true, timeoutMs: 5000 });
    frozen.child.kill("SIGCONT");

    assert.deepEqual([waiter.status, repo.has("waiter.txt")], ["timed_out", false]);
    assert.deepEqual(listed(assertOk(await frozen.wait(holder.runId))), ["added holder.txt"]);
  });

  test("keeps the rest waiting when a run in the middle of the queue gives up", async (t) => {
    const repo = makeRepo(t);
    const bridge = startBridge(t);
    const holder = await startHanging(bridge, repo);
    const middle = await queueBehind(holder.runId, bridge, repo, []);
    const last = await queueBehind(holder.runId, bridge, repo, [{ js: `process.kill(${holder.pid}, 0)` }]);

    await bridge.call("cancel_run", { runId: middle.runId });
    await bridge.call("cancel_run", { runId: holder.runId });

    assert.match((await bridge.wait(last.runId)).stderrTail, /ESRCH/, "the holder's worker was still there");
  });

  test("strands nobody when its release fails", async (t) => {
    const repo = makeRepo(t);
    const before = gitFiles(repo);
    const clumsy = startBridge(t, failing("unlink,rm"));
    assertOk(await clumsy.delegate(repo, []));
    assert.notDeepEqual(gitFiles(repo), before, "the release did not fail");

    assert.equal((await clumsy.delegate(repo, [])).status, "no_changes");
    assert.equal((await startBridge(t).delegate(repo, [])).status, "no_changes");
    assert.deepEqual(gitFiles(repo), before);
  });

  test("leaves nothing in the repository, and nothing in the state folder but the runs", async (t) => {
    const repo = makeRepo(t);
    const before = contents(repo.path);
    const bridge = startBridge(t);
    const besideRuns = () =>
      fs.readdirSync(bridge.home.state, { recursive: true }).filter((name) => !/^runs/.test(name));
    assertOk(await bridge.delegate(repo, []));
    const afterOne = besideRuns();

    for (const steps of [[], [{ exit: 1 }], []]) await bridge.delegate(repo, steps);

    assert.deepEqual(besideRuns(), afterOne);
    assert.deepEqual(contents(repo.path), before);
  });

  test("leaks nothing into push --mirror", async (t) => {
    const repo = makeRepo(t);
    const mirror = repo.beside("mirror.git");
    repo.git("init", "-q", "--bare", mirror);
    await startHanging(startBridge(t), repo, [{ write: "new.txt" }]);

    repo.git("push", "-q", "--mirror", mirror);

    assert.equal(repo.git("-C", mirror, "for-each-ref", "--format=%(refname)"), "refs/heads/main\n");
  });

  const guest = { uid: 65534, gid: 65534 };
  const canBeGuest = process.getuid?.() === 0 && spawnSync(process.execPath, [ENTRY, "--version"], guest).status === 0;
  const TWO_USERS = { skip: !canBeGuest && "needs root, and a checkout that other users can read" };

  test("works both ways between two users of a group-shared repository", TWO_USERS, async (t) => {
    const repo = makeRepo(t, undefined, { init: ["--shared=group"] });
    const home = makeHome(t);
    fs.writeFileSync(join(home.path, ".gitconfig"), `[safe]\ndirectory = ${repo.path}\n`);
    execFileSync("chown", ["-R", `${guest.uid}:${guest.gid}`, home.path]);
    execFileSync("chgrp", ["-R", String(guest.gid), repo.beside("")]);
    execFileSync("chmod", ["-R", "g+rwX", repo.beside("")]);
    const [owner, visitor] = [startBridge(t), startBridge(t, { home, ...guest })];
    const first = await startHanging(owner, repo);
    const second = await queueBehind(first.runId, visitor, repo, [
      { write: "guest.txt" },
      { hang: repo.beside("pid") },
    ]);

    await owner.call("cancel_run", { runId: first.runId });
    await pidIn(repo.beside("pid"));
    const third = await queueBehind(second.runId, owner, repo, [{ write: "owner.txt" }]);

    assert.deepEqual(listed(await visitor.call("cancel_run", { runId: second.runId })), ["added guest.txt"]);
    assert.deepEqual(listed(await owner.wait(third.runId)), ["added owner.txt"]);
  });

  test("is free after this machine has restarted", LINUX, async (t) => {
    const repo = makeRepo(t);
    const bridge = startBridge(t);
    await plantTicket(
      bridge,
      repo,
      ownedBy({ boot: "an earlier boot", folder: join(bridge.home.state, "owners", "x") }),
    );

    assert.equal((await bridge.delegate(repo, [])).status, "no_changes");
  });

  test("is free after a power cut has left a ticket empty", async (t) => {
    const repo = makeRepo(t);
    const bridge = startBridge(t);
    fs.utimesSync(await plantTicket(bridge, repo, () => ""), 86_400, 86_400);

    assert.equal((await bridge.delegate(repo, [])).status, "no_changes");
  });
});

describe("unlock", { concurrency: 4 }, () => {
  test("is harmless on a free checkout", async (t) => {
    const repo = makeRepo(t);
    const before = contents(repo.path);

    const result = await unlock(t, repo);

    assert.equal(result.status, 0, result.stderr);
    assert.deepEqual(contents(repo.path), before);
  });

  test("fails outside a repository", async (t) => {
    const result = await unlock(t, { path: makeFolder(t) });

    assert.equal(result.status, 1);
    assert.match(result.stderr, /Git/i);
  });

  test("names a live holder and refuses", async (t) => {
    const repo = makeRepo(t);
    const bridge = startBridge(t);
    const holder = await startHanging(bridge, repo);
    const before = gitFiles(repo);

    const result = await unlock(t, repo, bridge.home);

    assert.equal(result.status, 1, result.stdout);
    assert.ok(result.stderr.includes(holder.runId), result.stderr);
    assert.deepEqual([gitFiles(repo), isAlive(holder.pid)], [before, true]);
  });

  for (const [whose, edit] of Object.entries({
    "from another machine": ownedBy({ host: "elsewhere", boot: "another boot" }),
    "from another PID namespace": ownedBy({ namespace: "pid:[1]" }),
    "from another user": ownedBy({ user: 12345 }),
    "that is damaged": () => "{ not a ticket",
  })) {
    test(`clears a ticket ${whose}, and the run that pointed to it goes on`, async (t) => {
      const repo = makeRepo(t);
      const bridge = startBridge(t);
      await plantTicket(bridge, repo, edit);
      const { runId } = await queueBehind("unlock", bridge, repo, [{ write: "new.txt" }]);

      const result = await unlock(t, repo, bridge.home);

      assert.equal(result.status, 0, result.stderr);
      assert.deepEqual(listed(await bridge.wait(runId)), ["added new.txt"]);
    });
  }
});
