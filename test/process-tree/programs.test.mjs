// A desktop host starts the server with a PATH that lacks what the user's shell has.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { assertOk } from "../support/checkout.mjs";
import { writeScript } from "../support/checks.mjs";
import { findProgram, NEEDS_POSIX } from "../support/processes.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

function makeShortPath(t) {
  const folder = makeFolder(t);
  for (const name of ["git", "sh"]) fs.symlinkSync(findProgram(name), join(folder, name));
  return folder;
}

/** A CLI as npm installs it under nvm. The `node` beside it gives itself away in NODE_FROM. */
function installUnderNvm(t) {
  const prefix = makeFolder(t);
  writeScript(join(prefix, "bin", "node"), `NODE_FROM=nvm exec '${process.execPath}' "$@"`);
  const script = '#!/usr/bin/env node\nconsole.log(process.env.NODE_FROM ?? "the server");';
  fs.writeFileSync(join(prefix, "cli.js"), script, { mode: 0o755 });
  fs.symlinkSync("../cli.js", join(prefix, "bin", "cli"));
  return join(prefix, "bin", "cli");
}

async function answerOf(t, command, PATH) {
  const bridge = startBridge(t, { config: { backends: { cli: { command, buildArgs: [] } } }, env: { PATH } });
  return assertOk(await bridge.delegate(makeRepo(t), [], { backend: "cli" })).answer.trim();
}

describe("with a short PATH", { ...NEEDS_POSIX, concurrency: 4 }, () => {
  test("a CLI under nvm runs with the node beside it", async (t) => {
    assert.equal(await answerOf(t, installUnderNvm(t), makeShortPath(t)), "nvm");
  });

  test("the system's old node does not get in its way", async (t) => {
    const path = makeShortPath(t);
    writeScript(join(path, "node"), "echo too old >&2; exit 1");

    assert.equal(await answerOf(t, installUnderNvm(t), path), "nvm");
  });

  test("a CLI with no node beside it runs with the server's", async (t) => {
    assert.equal(await answerOf(t, fs.realpathSync(installUnderNvm(t)), makeShortPath(t)), "the server");
  });

  test("list_backends finds its version", async (t) => {
    const config = { backends: { cli: { command: installUnderNvm(t), buildArgs: [] } } };
    const bridge = startBridge(t, { config, env: { PATH: makeShortPath(t) } });

    assert.match(JSON.stringify(await bridge.call("list_backends", { backend: "cli" })), /"version":"nvm"/);
  });

  test("a check finds node", async (t) => {
    const repo = makeRepo(t);
    const config = { workspaces: { [repo.path]: { check: "node -e 0" } } };
    const bridge = startBridge(t, { config, env: { PATH: makeShortPath(t) } });

    assert.equal((await bridge.delegate(repo, "echo > new.txt", { check: true })).check.passed, true);
  });

  test("a PATH that has node reaches other programs unchanged", async (t) => {
    const PATH = makeShortPath(t);
    writeScript(join(PATH, "node"), "exit 1");
    const command = join(installUnderNvm(t), "..", "other");
    writeScript(command, 'echo "$PATH"');

    assert.equal(await answerOf(t, command, PATH), PATH);
  });
});
