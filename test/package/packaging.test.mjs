// However it is installed, outside this checkout, it delegates a task.
import assert from "node:assert/strict";
import { execFile, execFileSync, execSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { ROOT, startBridge } from "../support/bridge.mjs";
import { needs } from "../support/checks.mjs";
import { cleanEnvironment, makeFolder, makeRepo } from "../support/repo.mjs";

const MANIFEST = JSON.parse(fs.readFileSync(join(ROOT, "package.json"), "utf8"));
const STRIPS_TYPES = { skip: !process.features.typescript && "needs a Node that strips types" };
// Windows has npm only as a batch file, which needs a shell.
const shell = process.platform === "win32";

async function npm(t, cwd, ...args) {
  const env = Object.entries(cleanEnvironment(makeFolder(t))).filter(([name]) => !/^npm_/i.test(name));
  const all = [...args, "--offline", "--no-audit", "--no-fund", "--no-update-notifier"];
  const options = { cwd, env: Object.fromEntries(env), shell };
  return (
    await promisify(execFile)(
      shell ? ["npm", ...all.map((arg) => `"${arg}"`)].join(" ") : "npm",
      shell ? [] : all,
      options,
    )
  ).stdout;
}

/** Copies what the package ships, and nothing else. */
function copyInto(folder) {
  for (const name of ["package.json", ...MANIFEST.files].filter((each) => fs.existsSync(join(ROOT, each)))) {
    fs.cpSync(join(ROOT, name), join(folder, name), { recursive: true });
  }
  return folder;
}

async function assertDelegates(t, entry) {
  const bridge = startBridge(t, { entry, cwd: makeFolder(t) });
  const run = await bridge.delegate(makeRepo(t), [{ write: "new.txt" }]);
  assert.equal(run.status, "succeeded", run.error);
  assert.match(run.changes.patch, /\+from the worker/);
  // An unknown backend is refused with the names that exist, which shows the bundled ones without probing them.
  assert.match((await bridge.call("list_backends", { backend: "nothing" })).error, /claude/);
}

async function assertInstalls(t, source) {
  const prefix = makeFolder(t);
  await npm(t, prefix, "install", "--global", "--prefix", prefix, source);

  const command = shell ? join(prefix, `${MANIFEST.name}.cmd`) : join(prefix, "bin", MANIFEST.name);
  const printed = shell ? execSync(`"${command}" --version`) : execFileSync(command, ["--version"]);
  assert.equal(String(printed).trim(), MANIFEST.version);
  await assertDelegates(t, shell ? join(prefix, "node_modules", MANIFEST.name, "dist", "server.mjs") : command);
}

test("installed from npm pack, it delegates, and ships no tests or dependencies", async (t) => {
  const folder = makeFolder(t);
  const [packed] = Object.values(JSON.parse(await npm(t, ROOT, "pack", "--json", "--pack-destination", folder)));

  const names = packed.files.map((file) => file.path);
  for (const name of ["LICENSE", "NOTICE", "server.mts", "ps1-runner.ps1"]) assert.ok(names.includes(name), name);
  assert.deepEqual(
    [names.filter((name) => /^(test|node_modules)\//.test(name)), MANIFEST.dependencies],
    [[], undefined],
  );
  await assertInstalls(t, join(folder, packed.filename));
});

test("vendored as docs/hosts.md says, it delegates, and a bare node --test starts nothing", needs("tar"), async (t) => {
  const [folder, plugin] = [makeFolder(t), makeFolder(t)];
  await npm(t, ROOT, "pack", "--pack-destination", folder);
  execFileSync("tar", ["-xzf", join(folder, fs.readdirSync(folder)[0]), "--strip-components=1", "-C", plugin]);

  const options = { cwd: plugin, env: cleanEnvironment(folder), encoding: "utf8" };
  assert.match(execFileSync(process.execPath, ["--test", "--test-reporter=tap"], options), /^# tests 0$/m);
  for (const name of ["README.md", "LICENSE", "plugin.json", "mcp.json", ".claude-plugin/plugin.json"]) {
    assert.ok(fs.existsSync(join(plugin, name)), name);
  }
  await assertDelegates(t, join(plugin, "dist", "server.mjs"));
});

test("dist/server.mjs needs only backends.json above it, and on Windows ps1-runner.ps1", async (t) => {
  const folder = makeFolder(t);
  fs.mkdirSync(join(folder, "dist"));
  for (const name of ["dist/server.mjs", "backends.json", ...(shell ? ["ps1-runner.ps1"] : [])]) {
    fs.copyFileSync(join(ROOT, name), join(folder, name));
  }

  await assertDelegates(t, join(folder, "dist", "server.mjs"));
});

test("installed from a Git URL, with nothing to build or download, it delegates", async (t) => {
  const source = makeRepo(t, null);
  copyInto(source.path);
  source.commit();

  await assertInstalls(t, `git+${pathToFileURL(source.path)}`);
});

test("copied as a plain folder with an awkward name, it delegates", async (t) => {
  const folder = copyInto(join(makeFolder(t), "my tools (100%) #é 'x' $HOME"));

  await assertDelegates(t, join(folder, "dist", "server.mjs"));
});

test("started through a symlink, it delegates", needs("symlinks"), async (t) => {
  const link = join(makeFolder(t), "bridge");
  fs.symlinkSync(join(ROOT, "dist", "server.mjs"), link);

  await assertDelegates(t, link);
});

test("server.mts delegates without dist/", STRIPS_TYPES, async (t) => {
  const folder = copyInto(makeFolder(t));
  fs.rmSync(join(folder, "dist"), { recursive: true });

  await assertDelegates(t, join(folder, "server.mts"));
});

test("dist/ is what the sources compile to", STRIPS_TYPES, () => {
  const { status, stderr } = spawnSync(process.execPath, [join(ROOT, "scripts", "compile.mjs"), "--check"]);

  assert.equal(status, 0, String(stderr));
});
