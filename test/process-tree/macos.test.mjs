// Containment, the lock and nesting under the rules of macOS, which has no subreaper, no /proc and no lasting name.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { ENTRY, eventually, isAlive, makeHome, pidIn, startBridge, terminal } from "../support/bridge.mjs";
import { assertOk, filesIn, listed } from "../support/checkout.mjs";
import { assertFailure, pathWith, runWhen, startHanging, startHeld, writeScript } from "../support/checks.mjs";
import { onMacOS } from "../support/macos.mjs";
import {
  assertContained,
  ENDINGS,
  ESCAPES,
  killEverything,
  makeEscape,
  NEEDS_LINUX,
  NEEDS_POSIX,
  signal,
  startBystander,
} from "../support/processes.mjs";
import { defer, makeFolder, makeRepo } from "../support/repo.mjs";

const containment = "best-effort";
const SIDE_BY_SIDE = { ...NEEDS_POSIX, concurrency: 4 };
/** For tests that break a tool or rename the machine. */
const IMITATED = { ...NEEDS_LINUX, concurrency: 4 };

/** A process that belongs to no run and has no parent, as after `nohup sleep 120 &` in a terminal that then closed. */
function startOrphan(t, cwd) {
  const pid = Number(execFileSync("/bin/sh", ["-c", "sleep 120 >/dev/null 2>&1 & echo $!"], { cwd }));
  defer(t, () => signal(pid, "SIGKILL"));
  return pid;
}

function assertSuspects(run, pid) {
  assert.equal(run.treeTerminated, false);
  assert.match(run.warnings.join("\n"), RegExp(`\\b${pid} \\((perl|sleep)\\)`));
  assert.ok(isAlive(pid), "it was signalled");
}

describe("a descendant", SIDE_BY_SIDE, () => {
  for (const [when, ending] of Object.entries(ENDINGS)) {
    test(`that stays in its group is gone when ${when}`, (t) =>
      assertContained(t, { kind: "hold-stdout", ending, containment, env: onMacOS(t) }));
  }

  test("that calls setsid is gone when the run is cancelled", (t) =>
    assertContained(t, { kind: "setsid", ending: ENDINGS["the run is cancelled"], containment, env: onMacOS(t) }));

  test("that shows its environment is found by the marker, and the server's other run is spared", async (t) => {
    const [repo, otherRepo] = [makeRepo(t), makeRepo(t)];
    const detach = (file) => ({
      js: `import { spawn } from "node:child_process"; import fs from "node:fs";
        const child = spawn(process.execPath, ["-e", "setTimeout(() => {}, 120000)"], { detached: true, stdio: "ignore" });
        fs.writeFileSync(${JSON.stringify(file)}, String(child.pid));
        child.unref();`,
    });
    const bridge = startBridge(t, { env: onMacOS(t) });
    await startHanging(bridge, otherRepo, [detach(otherRepo.beside("pid"))]);

    const run = await bridge.delegate(repo, [detach(repo.beside("pid"))]);

    const alive = [await pidIn(repo.beside("pid")), await pidIn(otherRepo.beside("pid"))].map(isAlive);
    assert.deepEqual([run.strayProcesses, run.treeTerminated, alive], [1, true, [false, true]]);
  });
});

describe("a descendant that was seen while its parent lived", IMITATED, () => {
  for (const ending of ["exit", "kill"]) {
    test(`is ended as an orphan, when ${ending === "exit" ? "the worker exits" : "the server is killed"}`, async (t) => {
      const repo = makeRepo(t);
      const fugitive = makeEscape(t, "setsid");
      const [looks, parted] = [repo.beside("looks"), repo.beside("parted")];
      const env = onMacOS(t, { ps: `echo >> '${looks}'` });
      const bridge = startBridge(t, { env });
      const rest = ending === "exit" ? "" : `: > '${parted}'; sleep 120`;
      const { runId } = await bridge.delegate(repo, `(${fugitive.command("stay")}); ${rest}`, { waitMs: 0 });
      const parent = await fugitive.worker();
      const before = fs.statSync(looks).size;
      await eventually(() => fs.statSync(looks).size >= before + 2);

      process.kill(parent);
      if (ending === "kill") await eventually(() => fs.existsSync(parted) && bridge.child.kill("SIGKILL"));
      const run = await startBridge(t, { home: bridge.home, env }).wait(runId);

      fugitive.assertEnded();
      assert.equal(run.treeTerminated, true);
    });
  }
});

describe("an orphan that hides its environment", SIDE_BY_SIDE, () => {
  for (const kind of ["double-fork", "clear-environment", "ignore-term"]) {
    test(`and ${ESCAPES[kind]} is ended in an isolated copy`, async (t) => {
      const fugitive = makeEscape(t, kind);
      const bridge = startBridge(t, { env: onMacOS(t) });

      const run = await bridge.delegate(makeRepo(t), fugitive.command("exit"), { isolate: true });

      fugitive.assertEnded();
      assert.deepEqual([run.status, run.treeTerminated, run.strayProcesses], ["succeeded", true, 1]);
    });
  }

  test("is ended in a subfolder of a copy whose path is not ASCII, also by the watchdog", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const state = join(makeFolder(t), "état 状态");
    fs.renameSync(makeHome(t).state, state);
    const bridge = startBridge(t, { env: { ...onMacOS(t), CLI_AGENT_BRIDGE_HOME: state } });
    await bridge.delegate(makeRepo(t), `mkdir sub; cd sub; ${fugitive.command("stay")}`, { isolate: true, waitMs: 0 });
    await fugitive.worker();

    bridge.child.kill("SIGKILL");

    await eventually(() => !fugitive.isLoose());
    fugitive.assertEnded();
  });

  test("is named in the user's checkout, and does not hold up the next run", async (t) => {
    const repo = makeRepo(t);
    const bridge = startBridge(t, { env: onMacOS(t) });
    const { runId, release } = await startHeld(bridge, repo);
    await runWhen(bridge, runId, (run) => run.sessionId);
    const orphan = startOrphan(t, repo.path);

    release();

    assertSuspects(await bridge.wait(runId), orphan);
    const next = assertOk(await bridge.delegate(repo, "echo new > new.txt"));
    assert.deepEqual([next.treeTerminated, next.warnings], [true, []]);
  });

  for (const when of ["the worker exits", "the server is killed"]) {
    test(`never leaves the run claiming an empty tree, when ${when}`, async (t) => {
      const fugitive = makeEscape(t, "double-fork");

      const run = await ENDINGS[when].play({ t, repo: makeRepo(t), fugitive, env: onMacOS(t) });

      // A look at the right moment may have caught it before it was orphaned.
      if (fugitive.isLoose()) assertSuspects(run, await fugitive.stray());
      else assert.equal(run.treeTerminated, true);
    });
  }
});

test("processes that are older, elsewhere or someone's children raise no alarm", NEEDS_POSIX, async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { env: onMacOS(t) });
  const older = startOrphan(t, repo.path);
  const { runId, release } = await startHeld(bridge, repo, [], { isolate: true });
  const { isolatedPath } = await runWhen(bridge, runId, (run) => run.sessionId);
  const others = [older, startOrphan(t, repo.path), startBystander(t, isolatedPath)];

  release();
  const run = await bridge.wait(runId);

  assert.deepEqual([run.treeTerminated, run.strayProcesses, others.map(isAlive)], [true, 0, [true, true, true]]);
});

describe("a broken tool", IMITATED, () => {
  test("without lsof, each new orphan is named, and none is signalled even in a copy", async (t) => {
    const bridge = startBridge(t, { env: onMacOS(t, { lsof: "exit 1" }) });
    const { runId, release } = await startHeld(bridge, makeRepo(t), [], { isolate: true });
    const { isolatedPath } = await runWhen(bridge, runId, (run) => run.sessionId);
    const orphan = startOrphan(t, isolatedPath);

    release();
    const run = await bridge.wait(runId);

    // Other tests make orphans too, and only a few are named.
    assert.deepEqual([run.treeTerminated, isAlive(orphan)], [false, true]);
    assert.match(run.warnings.join("\n"), /\d+ \(\S+\)/);
  });

  test("while ps fails, the run says that its end is unconfirmed and the lock is held", async (t) => {
    const repo = makeRepo(t);
    const fugitive = makeEscape(t, "hold-stdout");
    const broken = repo.beside("broken");
    const bridge = startBridge(t, { env: onMacOS(t, { ps: `[ -e '${broken}' ] && exit 1` }) });

    const run = await bridge.delegate(repo, `: > '${broken}'; ${fugitive.command("exit")}`);
    const next = await bridge.delegate(repo, "true", { allowDirty: true, waitMs: 0 });
    await runWhen(bridge, next.runId, ({ activity }) => activity.text.includes(run.runId));
    fs.rmSync(broken);

    assert.equal(run.treeTerminated, false);
    assertOk(await bridge.wait(next.runId));
    fugitive.assertEnded();
  });

  test("the rows of the system's own processes raise no alarm", async (t) => {
    // Written after ps(1), not captured. The ids are beyond any that Linux hands out, so nothing real can be signalled.
    const rows = `5000301     1 5000301 U<s  Mon Sep  2 08:01:12 2024     /Applications/Some App.app/Some App 1 2 3
5000302 5000301 5000301 Z    Tue Sep 10 23:59:59 2024     <defunct>
5000303 5000301 5000303 ?E   Tue Sep 10 23:59:59 2024     (node)
5000304     1 5000304 SN+  Tue Sep 10 23:59:59 2024     sh -c one\\012two CLI_AGENT_BRIDGE_MARK=7`;
    const env = onMacOS(t, { ps: `[ "$1" = -p ] || printf '%s\\n' '${rows}'` });

    const run = await startBridge(t, { env }).delegate(makeRepo(t), "true");

    assert.deepEqual([run.status, run.treeTerminated, run.strayProcesses], ["no_changes", true, 0]);
  });

  test("a git that only asks for the developer tools is not blamed on the folder", async (t) => {
    const [repo, folder] = [makeRepo(t), makeFolder(t)];
    writeScript(join(folder, "git"), "echo 'xcode-select: note: No developer tools were found.' >&2; exit 1");

    const result = await startBridge(t, { env: pathWith(folder) }).delegate(repo, "true");

    assertFailure(result, "system_error", "No developer tools", "Install Git");
  });
});

describe("a large ignored folder", IMITATED, () => {
  for (const [how, cp] of [
    ["is cloned by cp", ""],
    ["is copied file by file if cp fails halfway", 'for last; do :; done; mkdir "$last"; : > "$last/0.js"; exit 1'],
  ]) {
    test(`${how}, with its links leading into the copy`, async (t) => {
      const repo = makeRepo(t, { ".gitignore": "node_modules/\n", "packages/a/index.js": "" });
      for (let number = 0; number < 200; number++) repo.write(`node_modules/${number}.js`, `${number}`);
      fs.symlinkSync(join(repo.path, "packages/a"), join(repo.path, "node_modules/a"));
      const env = onMacOS(t, { cp: `: > '${repo.beside("cloned")}'; ${cp}` });
      const before = filesIn(repo.path);
      const task = "cat node_modules/0.js node_modules/199.js | tee node_modules/1.js > node_modules/a/index.js";

      const run = await startBridge(t, { env }).delegate(repo, task, { isolate: true });

      assert.match(run.changes.patch, /packages\/a\/index.js\n@@.*\n\+0199$/m);
      assert.deepEqual([filesIn(repo.path), repo.has("../cloned")], [before, true]);
    });
  }
});

describe("after the Mac has changed its name", IMITATED, () => {
  async function startAtHome(t) {
    const [repo, home] = [makeRepo(t), makeHome(t)];
    const bridge = startBridge(t, { home, env: onMacOS(t, { hostName: "at-home.local" }) });
    const holder = await startHanging(bridge, repo, [{ write: "first.txt" }]);
    return { repo, bridge, holder, atWork: { home, env: onMacOS(t, { hostName: "dhcp-7.office.example" }) } };
  }

  test("unlock does not displace a live owner", async (t) => {
    const { repo, holder, atWork } = await startAtHome(t);

    const result = await terminal(t, ["unlock"], { ...atWork, cwd: repo.path });

    assert.equal(result.status, 1, result.stdout);
    assert.match(result.stderr, RegExp(`${holder.runId}.*alive`));
  });

  test("a dead owner is recovered without a person", async (t) => {
    const { repo, bridge, holder, atWork } = await startAtHome(t);
    killEverything(bridge, holder.pid);
    const next = startBridge(t, atWork);

    const run = await next.delegate(repo, [{ write: "second.txt" }], { allowDirty: true });

    assert.deepEqual([listed(run), isAlive(holder.pid)], [["added second.txt"], false]);
    assert.deepEqual(listed(await next.wait(holder.runId)), ["added first.txt"]);
  });
});

test("a worker cannot delegate, even if its CLI gives the bridge a clean environment", NEEDS_POSIX, async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const clean = 'env -i HOME="$HOME" PATH="$PATH" NODE_OPTIONS="$NODE_OPTIONS"';
  const task = `cd '${other.path}'; ${clean} '${process.execPath}' '${ENTRY}' run sh 'echo > nested.txt' --json`;

  const run = await startBridge(t, { env: onMacOS(t) }).delegate(repo, task);

  assert.match(run.answer, /nested_delegation/);
  assert.equal(other.has("nested.txt"), false);
});
