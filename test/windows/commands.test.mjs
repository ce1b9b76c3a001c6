// How a backend's command is found and started on Windows.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { assertOk, listed } from "../support/checkout.mjs";
import { assertFailure } from "../support/checks.mjs";
import { findProgram } from "../support/processes.mjs";
import { cleanEnvironment, makeFolder, makeRepo } from "../support/repo.mjs";

const AWKWARD = 'say "hi there" & echo %PATH% ^| !x! $(y) `z` \'é✓\' \\"\r\nsecond line <session> ends in \\';
const CLI = `#!/usr/bin/env node
const seen = { node: process.execPath, args: process.argv.slice(2), env: { ...process.env } };
require("node:fs").writeFileSync("seen.json", JSON.stringify(seen));`;

// Windows spells it Path, and a second spelling would be ignored.
const PATH = Object.keys(process.env).find((name) => name.toUpperCase() === "PATH");
const pathFrom = (...folders) => ({ [PATH]: [...folders, process.env.PATH].join(delimiter) });

/** A folder, with a space in its name, that holds `files` with CRLF line ends. */
function folderOf(t, files) {
  const folder = join(makeFolder(t), "Program Files");
  for (const [name, text] of Object.entries(files)) {
    fs.mkdirSync(dirname(join(folder, name)), { recursive: true });
    fs.writeFileSync(join(folder, name), name.endsWith(".js") ? text : text.replaceAll("\n", "\r\n"));
  }
  return folder;
}

/** Installs a package with the real npm, and returns the folder of its shims. */
function installWithNpm(t, bin, prepare = () => {}) {
  const manifest = JSON.stringify({ name: "fake-cli", version: "1.0.0", bin: { "fake-cli": bin } });
  const folder = folderOf(t, { "source/package.json": manifest, "source/cli.js": CLI });
  prepare(join(folder, "source"));
  const npm = join(dirname(findProgram("npm.cmd")), "node_modules", "npm", "bin", "npm-cli.js");
  const flags = ["--global", "--prefix", folder, "--install-links", "--offline", "--no-audit", "--no-fund"];
  const env = { ...cleanEnvironment(folder), npm_config_cache: join(folder, "cache") };
  execFileSync(process.execPath, [npm, "install", ...flags, join(folder, "source")], { env, windowsHide: true });
  return folder;
}

async function delegateTo(t, backend, { env, task = AWKWARD, repo = makeRepo(t) } = {}) {
  const config = { backends: { cli: { command: "fake-cli", buildArgs: ["", "<task>"], ...backend } } };
  const run = await startBridge(t, { config, env }).delegate(repo, [], { backend: "cli", task, allowDirty: true });
  const seen = () => assertOk(run) && JSON.parse(repo.read("seen.json"));
  return { run, repo, seen };
}

test("an awkward task arrives unchanged through a real npm shim, by any of its names", async (t) => {
  const folder = installWithNpm(t, "cli.js");

  for (const command of ["fake-cli", "FAKE-CLI.CMD", join(folder, "fake-cli"), join(folder, "fake-cli.ps1")]) {
    const { seen } = await delegateTo(t, { command }, { env: pathFrom(folder) });

    assert.deepEqual(seen().args, ["", AWKWARD]);
  }
});

test("a node.exe beside the shim is the one that runs", async (t) => {
  const folder = installWithNpm(t, "cli.js");
  fs.copyFileSync(process.execPath, join(folder, "node.exe"));

  const { seen } = await delegateTo(t, { command: join(folder, "fake-cli.cmd") });

  assert.equal(seen().node, join(folder, "node.exe"));
});

test("an npm shim for a native program starts that program", async (t) => {
  const folder = installWithNpm(t, "cli.exe", (source) => fs.copyFileSync(process.execPath, join(source, "cli.exe")));
  const buildArgs = [join(folder, "source", "cli.js"), "<task>"];

  const { seen } = await delegateTo(t, { buildArgs }, { env: pathFrom(folder) });

  assert.deepEqual([seen().node, ...seen().args], [join(folder, "node_modules", "fake-cli", "cli.exe"), AWKWARD]);
});

const shimOf = (script) => `@SETLOCAL
@IF EXIST "%~dp0\\node.exe" (
  "%~dp0\\node.exe"  "%~dp0\\${script}" %*
) ELSE (
  @SET PATHEXT=%PATHEXT:;.JS;=;%
  node  "%~dp0\\${script}" %*
)`;

for (const [manager, files] of Object.entries({
  pnpm: { "bin/fake-cli.CMD": shimOf("global\\5\\fake-cli\\cli.js"), "bin/global/5/fake-cli/cli.js": CLI },
  yarn: {
    "bin/fake-cli.cmd": '@"%~dp0\\..\\Data\\node_modules\\.bin\\fake-cli.cmd"   %*\n',
    "Data/node_modules/.bin/fake-cli.cmd": shimOf("..\\fake-cli\\cli.js"),
    "Data/node_modules/fake-cli/cli.js": CLI,
  },
})) {
  test(`a shim in the style of ${manager} is unwrapped`, async (t) => {
    const { seen } = await delegateTo(t, {}, { env: pathFrom(join(folderOf(t, files), "bin")) });

    assert.deepEqual(seen().args, ["", AWKWARD]);
  });
}

test("a PowerShell script gets its arguments exactly, and its exit code is kept", async (t) => {
  const script = `$json = ConvertTo-Json @($args | ForEach-Object { "$_" })
    [IO.File]::WriteAllText((Join-Path $PWD 'seen.json'), $json); exit 3`;
  const command = join(folderOf(t, { "it's.ps1": script }), "it's.ps1");
  const fixed = ["", "--flag", "-name:value", "007", "$true", "a ‘curly’ quote"];

  const { run, repo } = await delegateTo(t, { command, buildArgs: [...fixed, "<task>"] });

  assert.deepEqual(JSON.parse(repo.read("seen.json")), [...fixed, AWKWARD]);
  assert.equal(run.exitCode, 3);
});

for (const name of ["plain.cmd", "plain.bat"]) {
  test(`${name} runs with its task on stdin, and is refused when it needs arguments`, async (t) => {
    const command = join(folderOf(t, { [name]: "@echo ran> ran.txt\n" }), name);

    const without = await delegateTo(t, { command, buildArgs: [] });
    const needing = await delegateTo(t, { command });

    assert.deepEqual(listed(without.run), ["added ran.txt"]);
    assert.equal(needing.run.ok, false);
    assert.match(needing.run.error, /plain\.\w+.*(\.exe|stdin)/s);
    assert.equal(needing.repo.has("ran.txt"), false);
  });
}

test("a command line over the limit is refused, counting what quoting adds", async (t) => {
  const backend = { command: process.execPath, buildArgs: [join(folderOf(t, { "cli.js": CLI }), "cli.js"), "<task>"] };
  const fits = "x".repeat(30_000);

  assert.deepEqual((await delegateTo(t, backend, { task: fits })).seen().args, [fits]);
  for (const task of ["x".repeat(33_000), `x${'"'.repeat(17_000)}`]) {
    const { run, repo } = await delegateTo(t, backend, { task });

    assert.equal(run.ok, false);
    assert.match(run.error, /stdin/);
    assert.equal(repo.has("seen.json"), false);
  }
});

test("neither the current folder nor a relative PATH entry supplies Git or a CLI", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "*.exe\n" });
  for (const name of ["git.exe", "fake-cli.exe"]) fs.copyFileSync(process.execPath, join(repo.path, name));
  const config = { backends: { cli: { command: "fake-cli", buildArgs: [] } } };
  const bridge = startBridge(t, { config, cwd: repo.path, env: pathFrom(".", "", repo.path.slice(2)) });

  assert.deepEqual(listed(await bridge.delegate(repo, [{ write: "new.txt" }])), ["added new.txt"]);
  assertFailure(await bridge.delegate(repo, [], { backend: "cli", allowDirty: true }), "backend_unavailable");
});

test("environment names ignore case, and values keep theirs", async (t) => {
  const buildArgs = [join(folderOf(t, { "cli.js": CLI }), "cli.js")];
  const backend = { command: process.execPath, buildArgs, env: { colour: "Backend" } };

  const { seen } = await delegateTo(t, backend, { env: { COLOUR: "Host", Git_Dir: makeFolder(t) } });

  const named = (name) => Object.entries(seen().env).filter(([key]) => key.toUpperCase() === name);
  assert.deepEqual(
    named("COLOUR").map(([, value]) => value),
    ["Backend"],
  );
  assert.deepEqual(named("GIT_DIR"), []);
});
