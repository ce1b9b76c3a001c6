// What the evidence costs beside large ignored folders and a submodule, and its memory at size. Linux only.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { startBridge } from "../support/bridge.mjs";
import { runFolder } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";
import { EDIT, makeCheckout } from "./checkouts.mjs";
import { expect, heading, interleave, peakOf, report, time } from "./timing.mjs";

const MIB = 2 ** 20;

/** The 10 GB are sparse, which a walk cannot tell. */
function addIgnoredFolders(repo) {
  for (let number = 0; number < 100_000; number++) repo.write(`node_modules/p${number >> 5}/${number}.js`, "1");
  for (let number = 0; number < 1000; number++) {
    repo.write(`data/${number % 20}/${number}.bin`, "");
    fs.truncateSync(join(repo.path, `data/${number % 20}/${number}.bin`), 10e6);
  }
}

async function beside(scope) {
  const repos = {};
  for (const name of ["plain", "ignored", "submodule"]) {
    repos[name] = await makeCheckout(scope, { files: 500 });
    repos[name].write(".git/info/exclude", ".env\nnode_modules/\ndata/\n");
    repos[name].write(".env", "PORT=3000\n");
  }
  addIgnoredFolders(repos.ignored);
  const library = await makeCheckout(scope, { files: 500 });
  repos.submodule.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library.path, "library");
  repos.submodule.commit();
  const bridge = startBridge(scope);
  const ms = await interleave(30, async (lap) => {
    for (const [name, repo] of Object.entries(repos)) {
      expect(await lap(name, () => bridge.delegate(repo, EDIT)), "succeeded");
      repo.git("checkout", "-q", "a.txt", "b.txt");
    }
  });
  report("edit beside 100,000 ignored files, 10 GB", ms.ignored, ms.plain, "without them", 1.5);
  report("edit beside a submodule", ms.submodule, ms.plain, "without it");
}

/** A run and its undo, in a new server. */
async function atSize(scope, name, task, goal) {
  const bridge = startBridge(scope);
  let runId;
  const ms = await time(async () => {
    ({ runId } = expect(await bridge.delegate(makeRepo(scope), task, { waitMs: 600_000 }), "succeeded"));
    expect(await bridge.call("undo_run", { runId }));
  });
  report(`${name}, memory`, peakOf(bridge), undefined, "peak resident size, run and undo", goal, "MiB");
  report(`${name}, time`, ms, undefined, "run and undo, the worker included");
  return Number.parseInt(execFileSync("du", ["-sk", runFolder(bridge.home, runId)]), 10) / 1024;
}

export async function evidence(scope) {
  heading("Evidence");
  await beside(scope);
  const LARGE = { binary: "cat /dev/urandom", text: "base64 /dev/urandom" };
  for (const [kind, source] of Object.entries(LARGE)) {
    const name = `three 90 MB ${kind} files`;
    const stored = await atSize(scope, name, `for f in a b c; do ${source} | head -c 90000000 >$f; done`, 150);
    report(`${name}, stored`, stored, 270e6 / MIB, "their size", 1.5, "MiB");
  }
  const many = "for d in $(seq 100); do mkdir $d; for f in $(seq 1000); do echo $d $f >$d/$f.txt; done; done";
  await atSize(scope, "100,000 new files", many, 250);
}
