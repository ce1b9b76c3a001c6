// Nothing that a run starts outlives it, and nothing else is touched.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, isAlive, makeHome, startBridge } from "../support/bridge.mjs";
import { assertOk, listed } from "../support/checkout.mjs";
import { cancelRequest, makeClock, runWhen, writeScript } from "../support/checks.mjs";
import {
  assertContained,
  DEFAULT_TIMEOUT_MS,
  ENDINGS,
  ESCAPES,
  environmentFor,
  makeEscape,
  NEEDS_LINUX,
  parentOf,
  startBystander,
  startLoose,
} from "../support/processes.mjs";
import { makeRepo } from "../support/repo.mjs";

const SIDE_BY_SIDE = { ...NEEDS_LINUX, concurrency: 8 };

for (const containment of ["kernel", "sweep"]) {
  describe(`${containment} containment`, SIDE_BY_SIDE, () => {
    const start = (t, options) => startBridge(t, { env: environmentFor(t, containment), ...options });

    for (const [when, ending] of Object.entries(ENDINGS)) {
      for (const [kind, habit] of Object.entries(ESCAPES)) {
        test(`a descendant that ${habit} is gone when ${when}`, (t) =>
          assertContained(t, { kind, ending, containment, env: environmentFor(t, containment) }));
      }
    }

    test("a stray gets TERM and time to finish, and what it then writes is in the patch", async (t) => {
      const run = await start(t).delegate(makeRepo(t), makeEscape(t, "last-words").command("exit"));

      assert.deepEqual(listed(run), ["added edit.txt", "added last-words.txt"]);
      assert.equal(run.strayProcesses, 1);
    });

    test("ending one run spares the server's other run and an unrelated process", async (t) => {
      const [repo, otherRepo] = [makeRepo(t), makeRepo(t)];
      const [fugitive, other] = [makeEscape(t, "double-fork"), makeEscape(t, "double-fork")];
      const bridge = start(t);
      const { runId } = await startLoose(bridge, repo, fugitive);
      const spared = await startLoose(bridge, otherRepo, other);
      const bystander = startBystander(t, repo.path);

      await bridge.call("cancel_run", { runId });

      fugitive.assertEnded();
      assert.deepEqual([spared.worker, await other.stray(), bystander].map(isAlive), [true, true, true]);
    });

    test("a worker that signals its whole process group harms neither the server nor the clean-up", async (t) => {
      const fugitive = makeEscape(t, "double-fork");

      const run = await start(t).delegate(makeRepo(t), `(${fugitive.command("exit")}); kill -KILL 0`);

      fugitive.assertEnded();
      assert.deepEqual([run.status, run.signal, run.treeTerminated], ["failed", "SIGKILL", true]);
    });

    test("workers that tidy up after themselves raise no alarm while others fork all around", async (t) => {
      const bridge = start(t);
      await startLoose(bridge, makeRepo(t), makeEscape(t, "chain"));
      const busy = "for n in 1 2 3 4 5 6 7 8; do (true | true) & done; wait; echo done > done.txt";

      const runs = await Promise.all([1, 2, 3, 4, 5, 6].map(() => bridge.delegate(makeRepo(t), busy)));

      for (const run of runs) {
        assert.deepEqual(
          [run.status, run.treeTerminated, run.strayProcesses, run.warnings],
          ["succeeded", true, 0, []],
        );
      }
    });

    test("the repository's check is contained like the worker", async (t) => {
      const repo = makeRepo(t);
      const fugitive = makeEscape(t, "clear-environment");
      const config = { workspaces: { [repo.path]: { check: fugitive.command("exit") } } };

      const run = await start(t, { config }).delegate(repo, "echo new > new.txt", { check: true });

      assert.equal(run.check.passed, true);
      await fugitive.stray();
      fugitive.assertEnded();
    });
  });
}

describe("the reaper", SIDE_BY_SIDE, () => {
  test("is not upset by the user's Perl settings or locale, and passes them on unchanged", async (t) => {
    const env = { PERL5OPT: "-Mno::such::module", PERL_UNICODE: "SDA", PERLIO: ":crlf", LC_ALL: "xx_XX.none" };

    const bridge = startBridge(t, { env });
    const run = await bridge.delegate(makeRepo(t), 'echo "é $PERL5OPT $PERL_UNICODE $PERLIO $LC_ALL $PERL_BADLANG."');

    assert.equal(run.containment, "kernel");
    assert.equal(run.answer.trim(), `é ${Object.values(env).join(" ")} .`);
    assert.doesNotMatch(run.stderrTail, /perl/i);
  });

  test("leaves the worker no ignored signal and no spare descriptor", async (t) => {
    const run = await startBridge(t).delegate(makeRepo(t), "grep SigIgn /proc/self/status; ls /proc/$$/fd; true");

    assert.match(run.answer, /^SigIgn:\s+0+$/m);
    // Higher ones can come from whatever started the tests.
    assert.deepEqual(run.answer.match(/^\d$/gm), ["0", "1", "2"]);
  });

  test("can be killed: the sweep then ends the tree, and the run is no success", async (t) => {
    const fugitive = makeEscape(t, "clear-environment");
    const bridge = startBridge(t);
    const { runId, worker } = await startLoose(bridge, makeRepo(t), fugitive);

    process.kill(parentOf(worker), "SIGKILL");
    const run = await bridge.wait(runId);

    fugitive.assertEnded();
    assert.deepEqual([run.status, run.containment, run.treeTerminated], ["failed", "sweep", true]);
    assert.deepEqual(listed(run), ["added edit.txt"]);
  });

  test("can be stopped without pinning a cancel", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const bridge = startBridge(t);
    const { runId, worker } = await startLoose(bridge, makeRepo(t), fugitive);
    const reaper = parentOf(worker);

    process.kill(reaper, "SIGSTOP");
    const run = await bridge.call("cancel_run", { runId });

    fugitive.assertEnded();
    assert.deepEqual([run.status, run.treeTerminated, isAlive(reaper)], ["cancelled", true, false]);
  });
});

describe("a Git filter of the user's", SIDE_BY_SIDE, () => {
  /** A server whose user filters `*.big` through `clean`, and a checkout in which Git must read such a file. */
  function withFilter(t, clean, { stale = true, ...options } = {}) {
    const home = makeHome(t);
    fs.writeFileSync(join(home.path, ".gitconfig"), `[filter "big"]\nclean = ${JSON.stringify(clean)}\n`);
    const repo = makeRepo(t, { ".gitattributes": "*.big filter=big\n", ...(stale && { "data.big": "old\n" }) });
    if (stale) repo.write("data.big", "new\n");
    return { repo, bridge: startBridge(t, { home, ...options }) };
  }
  const elsewhere = (fugitive, ending) => `(cd .. && ${fugitive.command(ending)}) </dev/null >&2; cat`;

  test("that forks does not outlive the run", async (t) => {
    const fugitive = makeEscape(t, "hold-stdout");
    const { repo, bridge } = withFilter(t, elsewhere(fugitive, "exit"));

    assertOk(await bridge.delegate(repo, "echo new > new.txt", { allowDirty: true }));

    await fugitive.stray();
    fugitive.assertEnded();
  });

  test("that hangs before the worker starts obeys the deadline", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const clock = makeClock(t);
    const { repo, bridge } = withFilter(t, elsewhere(fugitive, "stay"), clock.options);
    const { runId } = await bridge.delegate(repo, "echo new > new.txt", { allowDirty: true, waitMs: 0 });
    await fugitive.worker();

    clock.advance(DEFAULT_TIMEOUT_MS);
    const run = await bridge.wait(runId);

    assert.equal(run.status, "timed_out");
    assert.equal(repo.has("new.txt"), false);
    fugitive.assertEnded();
  });

  test("that hangs ends with a killed server", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const { repo, bridge } = withFilter(t, elsewhere(fugitive, "stay"));
    bridge.delegate(repo, "true", { allowDirty: true });
    await fugitive.worker();

    bridge.child.kill("SIGKILL");

    await eventually(() => !fugitive.isLoose());
    fugitive.assertEnded();
  });

  test("that hangs in workspace_status ends when the request is cancelled", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const { repo, bridge } = withFilter(t, elsewhere(fugitive, "stay"));
    bridge.request("tools/call", { name: "workspace_status", arguments: { workspacePath: repo.path } }, "status");
    await fugitive.worker();

    cancelRequest(bridge, "status");

    await eventually(() => !fugitive.isLoose());
    fugitive.assertEnded();
  });

  test("that hangs while the evidence is taken is given up, and the run says that it has none", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const clock = makeClock(t);
    const { repo, bridge } = withFilter(t, elsewhere(fugitive, "stay"), { stale: false, ...clock.options });
    const { runId } = await bridge.delegate(repo, "echo new > data.big", { waitMs: 0 });
    await fugitive.worker();

    const run = await runWhen(bridge, runId, ({ status }) => {
      clock.advance(DEFAULT_TIMEOUT_MS);
      return status !== "running";
    });

    fugitive.assertEnded();
    assert.deepEqual([run.ok, run.changes], [false, null]);
    assert.match(run.error, /filter/);
  });
});

test("a hook that the worker's own commit runs is contained", NEEDS_LINUX, async (t) => {
  const repo = makeRepo(t);
  const fugitive = makeEscape(t, "double-fork");
  writeScript(join(repo.path, ".git", "hooks", "post-commit"), fugitive.command("exit"));

  const run = await startBridge(t).delegate(repo, "git commit -q --allow-empty -m hooked");

  assert.equal(run.strayProcesses, 1);
  fugitive.assertEnded();
});
