// The macOS and BSD path, which reads the process table from `ps`. On Linux the server is told that it is on macOS.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { isAlive, startBridge } from "../support/bridge.mjs";
import { assertOk } from "../support/checkout.mjs";
import { pathWith, runWhen, writeScript } from "../support/checks.mjs";
import {
  assertContained,
  ENDINGS,
  ESCAPES,
  findProgram,
  makeEscape,
  NEEDS_LINUX,
  NEEDS_POSIX,
  startLoose,
} from "../support/processes.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

// Through NODE_OPTIONS, so that the watchdog gets it too.
const PRETEND = encodeURIComponent('Object.defineProperty(process, "platform", { value: "darwin" })');
const ON_MACOS = process.platform === "linux" ? { NODE_OPTIONS: `--import=data:text/javascript,${PRETEND}` } : {};
const containment = "best-effort";

/** An environment whose `ps` is the shell script `body`, in which `real_ps` is the machine's own. */
function withPs(t, body) {
  const folder = makeFolder(t);
  writeScript(join(folder, "ps"), `real_ps() { '${findProgram("ps")}' "$@"; }\n${body}`);
  return { ...ON_MACOS, ...pathWith(folder) };
}

describe("best-effort containment", { ...NEEDS_POSIX, concurrency: 8 }, () => {
  // Its limits: a descendant that leaves the group and also clears its environment, or that outruns `ps`.
  for (const kind of ["hold-stdout", "double-fork", "ignore-term", "stop"]) {
    for (const [when, ending] of Object.entries(ENDINGS)) {
      test(`a descendant that ${ESCAPES[kind]} is gone when ${when}`, (t) =>
        assertContained(t, { kind, ending, containment, env: ON_MACOS }));
    }
  }

  test("ending one run spares the server's other run", async (t) => {
    const [fugitive, other] = [makeEscape(t, "double-fork"), makeEscape(t, "double-fork")];
    const bridge = startBridge(t, { env: ON_MACOS });
    await startLoose(bridge, makeRepo(t), other);

    const run = await bridge.delegate(makeRepo(t), fugitive.command("exit"));

    fugitive.assertEnded();
    assert.deepEqual([run.strayProcesses, isAlive(await other.stray())], [1, true]);
  });

  test("while ps fails, the run says that its end is unconfirmed and the lock is held", async (t) => {
    const repo = makeRepo(t);
    const fugitive = makeEscape(t, "double-fork");
    const broken = repo.beside("broken");
    const bridge = startBridge(t, { env: withPs(t, `[ -e '${broken}' ] && exit 1; real_ps "$@"`) });

    const run = await bridge.delegate(repo, `: > '${broken}'; ${fugitive.command("exit")}`);
    const next = await bridge.delegate(repo, "true", { allowDirty: true, waitMs: 0 });
    await runWhen(bridge, next.runId, ({ activity }) => activity.text.includes(run.runId));
    fs.rmSync(broken);

    assert.equal(run.treeTerminated, false);
    assertOk(await bridge.wait(next.runId));
    fugitive.assertEnded();
  });
});

describe("ps output in the format of macOS", { ...NEEDS_LINUX, concurrency: 4 }, () => {
  // Written after ps(1), not captured. The ids are beyond any that Linux hands out, so nothing real can be signalled.
  const SYSTEM = `    1     0     1 Ss   Mon Sep  2 08:01:07 2024     /sbin/launchd
5000301     1 5000301 U<s  Mon Sep  2 08:01:12 2024     /Applications/Some App.app/Contents/MacOS/Some App 1 2 3
5000302 5000301 5000301 Z    Tue Sep 10 23:59:59 2024     <defunct>
5000303 5000301 5000303 ?E   Tue Sep 10 23:59:59 2024     (node)
5000304     1 5000304 SN+  Tue Sep 10 23:59:59 2024     sh -c one\\012two CLI_AGENT_BRIDGE_MARK=7`;
  // Rows get its widths, its padded start time and its state letters. GNU's long options are refused.
  const MACOS_PS = `case " $*" in *" --"*) echo "ps: illegal option -- -" >&2; exit 1;; esac
    [ "$1" = -p ] || printf '%s\\n' '${SYSTEM}'
    real_ps "$@" | awk '{
      state = $4; sub(/^D/, "U", state); gsub(/l/, "", state)
      start = sprintf("%s %s %2d %s %s", $5, $6, $7, $8, $9)
      row = sprintf("%5d %5d %5d %-4s %-28s", $1, $2, $3, state, start)
      $1 = $2 = $3 = $4 = $5 = $6 = $7 = $8 = $9 = ""; sub(/^ +/, "")
      print row, (state ~ /^Z/ ? "<defunct>" : $0)
    }'`;

  for (const when of ["the worker exits", "the run is cancelled", "the server is killed"]) {
    test(`shows a double-forked descendant when ${when}`, (t) =>
      assertContained(t, { kind: "double-fork", ending: ENDINGS[when], containment, env: withPs(t, MACOS_PS) }));
  }

  test("raises no alarm over the system's own processes", async (t) => {
    const run = await startBridge(t, { env: withPs(t, MACOS_PS) }).delegate(makeRepo(t), "true");

    assert.deepEqual([run.status, run.treeTerminated, run.strayProcesses], ["no_changes", true, 0]);
  });
});
