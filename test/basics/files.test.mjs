// Removing and copying trees, and long paths, under the rules of Windows and of the Node releases that get them wrong.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ENTRY, eventually, startBridge } from "../support/bridge.mjs";
import { assertOk, finishedRun, listed, POSIX } from "../support/checkout.mjs";
import { pathWith, writeScript } from "../support/checks.mjs";
import { findProgram } from "../support/processes.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const isEmptied = (home, name) => fs.readdirSync(join(home.state, name)).every((each) => each === ".gitignore");

test("the server never calls fs.rmSync or fs.cpSync", () => {
  assert.deepEqual(fs.readFileSync(ENTRY, "utf8").match(/\b(rm|cp)Sync\(/g), null);
});

test("an isolated run is continued, applied and cleared away on a Node whose rmSync and cpSync crash", async (t) => {
  const crash = 'import fs from "node:fs"; fs.rmSync = fs.cpSync = () => process.exit(9);';
  const bridge = { nodeArgs: ["--import", `data:text/javascript,${encodeURIComponent(crash)}`] };
  const repo = makeRepo(t);
  repo.write("笔记.txt", "mine\n");
  const first = await finishedRun(t, repo, [{ write: "新/一.txt" }], { isolate: true, bridge });

  const { runId, isolatedPath } = assertOk(await first.followUp([{ write: "新/二.txt" }]));
  assertOk(await first.bridge.call("apply_run", { runId }));

  assert.deepEqual([repo.has("新/一.txt"), repo.has("新/二.txt"), fs.existsSync(isolatedPath)], [true, true, false]);
  await eventually(() => isEmptied(first.bridge.home, "trash"));
});

test("clearing a copy away removes its links, dangling or not, and nothing that they lead to", POSIX, async (t) => {
  const repo = makeRepo(t);
  const outside = makeFolder(t);
  fs.writeFileSync(join(outside, "kept.txt"), "kept\n");
  fs.chmodSync(outside, 0o750);
  const task = `ln -s '${outside}' folder; ln -s nowhere dangling; touch "$(printf 'not\\377text')" || true`;
  const { bridge, discard } = await finishedRun(t, repo, task, { isolate: true });

  assertOk(await discard());

  await eventually(() => isEmptied(bridge.home, "trash"));
  assert.deepEqual([fs.readdirSync(outside), fs.statSync(outside).mode & 0o777], [["kept.txt"], 0o750]);
});

/** Like Git for Windows, this Git fails where a file's whole path is over 260 characters, unless core.longpaths is on. */
function withShortPaths(t) {
  const [folder, git] = [makeFolder(t), findProgram("git")];
  const body = `case " $* " in *" core.longpaths=true "*) exec '${git}' "$@";; esac
    [ "$1" = -C ] && place=$2 || place=$PWD
    if [ "$('${git}' -C "$place" config core.longpaths)" != true ] && find "$place" | grep -q '.\\{261\\}'; then
      echo 'fatal: Filename too long' >&2; exit 128
    fi
    exec '${git}' "$@"`;
  writeScript(join(folder, "git"), body);
  return pathWith(folder);
}

test("a path that fits in the checkout still works in a copy, for the bridge and the worker", POSIX, async (t) => {
  const repo = makeRepo(t);
  const name = `${"a".repeat(255 - repo.path.length - 10)}/long.txt`;
  repo.write(name, "base\n");
  repo.commit();
  const bridge = startBridge(t, { env: withShortPaths(t) });

  const run = assertOk(await bridge.delegate(repo, `echo more >> ${name} && git status`, { isolate: true }));

  assert.ok(join(run.isolatedPath, name).length > 260);
  assert.deepEqual(listed(run), [`modified ${name}`]);
});
