// What pointed into the checkout points into the copy, and a write that reaches the checkout anyway is reported.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { test } from "node:test";
import { makeHome, startBridge } from "../support/bridge.mjs";
import {
  assertOk,
  filesIn,
  git,
  isolatedRun,
  listed,
  nodeCommand,
  POSIX,
  stateOf,
  withScripts,
} from "../support/checkout.mjs";
import { makeRecorder, pathWith, writeScript } from "../support/checks.mjs";
import { EDIT, needsProgram, readIn } from "../support/copies.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const PYTHON = needsProgram("python3", "-m", "venv", "--help");

async function recordedRun(t, repo, args, options = {}) {
  const { backend, seen } = makeRecorder(t);
  const bridge = startBridge(t, { ...options, config: { backends: { recorder: backend }, ...options.config } });
  const run = await bridge.delegate(repo, [], { backend: "recorder", isolate: true, ...args });
  return { copy: run.isolatedPath, ...seen() };
}

/** Whether `check` passes in a copy that is left alone, and in one where the worker plays `breaking`. */
async function checkResults(t, repo, check, breaking, options) {
  const bridge = startBridge(t, { config: { workspaces: { [repo.path]: { check } } }, ...options });
  const runs = [EDIT, breaking].map((steps) => bridge.delegate(repo, steps, { isolate: true, check: true }));
  return (await Promise.all(runs)).map((run) => run.check.passed);
}

test("a file that the task names by the checkout's path is written in the copy", async (t) => {
  const repo = makeRepo(t);

  const { run } = await isolatedRun(t, repo, [{ write: join(repo.path, "lib/x.js") }]);

  assert.deepEqual([listed(run), repo.has("lib"), run.warnings], [["added lib/x.js"], false, []]);
});

test("only whole paths are replaced, in each spelling that the caller may have used", POSIX, async (t) => {
  const repo = makeRepo(t);
  const link = repo.beside("link (1)");
  fs.symlinkSync(repo.path, link);
  const whole = (at) => `${at}/a, "${at}", file://${at}/b -I${at}/c X=${at}:${at} in ${at}. ${at}`;
  const others = `${repo.path}2 ${repo.path}-old ${repo.path}.bak /mnt${repo.path} ${dirname(repo.path)} $& $1`;
  const task = [whole(repo.path), whole(link), "~/repo/a", others].join("\n");
  const env = { HOME: dirname(repo.path), CLI_AGENT_BRIDGE_HOME: undefined };
  const { backend, seen } = makeRecorder(t);
  const home = makeHome(t, { backends: { recorder: backend } });
  const bridge = startBridge(t, { home, env: { ...env, CLI_AGENT_BRIDGE_HOME: home.state } });

  const { isolatedPath: copy } = await bridge.delegate(repo, [], {
    backend: "recorder",
    isolate: true,
    task,
    workspacePath: link,
  });

  assert.equal(seen().stdin, [whole(copy), whole(copy), `${copy}/a`, others].join("\n"));
});

test("a repair's task names the copy, wherever the check's output named the checkout", async (t) => {
  const repo = makeRepo(t);
  const check = 'console.log("FAIL", process.env.CLI_AGENT_BRIDGE_CHECKOUT); process.exit(1);';

  const { copy, stdin } = await recordedRun(
    t,
    repo,
    { task: "fix", check: true, repairs: 1 },
    withScripts(repo, { check }),
  );

  assert.ok(stdin.includes(`FAIL ${copy}`), stdin);
});

test("PATH and its like lead into the copy, but a CLI's home stays where it is", async (t) => {
  const repo = makeRepo(t);
  const variablesAt = (root) => ({ NODE_PATH: ["a", "b"].map((name) => join(root, name)).join(delimiter), TOP: root });
  const given = {
    ...variablesAt(repo.path),
    ...pathWith(join(repo.path, "bin")),
    CODEX_HOME: join(repo.path, ".codex"),
  };

  const { copy, env } = await recordedRun(t, repo, { task: "look" }, { env: given });

  assert.deepEqual({ NODE_PATH: env.NODE_PATH, TOP: env.TOP }, variablesAt(copy));
  assert.deepEqual([env.PATH.split(delimiter)[0], env.CODEX_HOME], [join(copy, "bin"), given.CODEX_HOME]);
});

test(
  "a check that names the checkout tests the copy, while a setup can still read from the checkout",
  POSIX,
  async (t) => {
    const repo = makeRepo(t, { ".gitignore": "deps/\n" });
    repo.write("deps/a.txt", "a\n");
    const workspace = { setup: `cp -R ${repo.path}/deps .`, check: `cd ${repo.path} && cat deps/a.txt new.txt` };

    const { run } = await isolatedRun(t, repo, EDIT, {
      check: true,
      bridge: { config: { workspaces: { [repo.path]: workspace } } },
    });

    assert.equal(run.check.passed, true);
  },
);

for (const [manager, target] of [
  ["relative", () => "../packages/left"],
  ["absolute", (repo) => join(repo.path, "packages/left")],
]) {
  test(
    `a workspace package behind a link that is ${manager} is the copy's own`,
    manager === "relative" ? POSIX : {},
    async (t) => {
      const repo = makeRepo(t, {
        ".gitignore": "node_modules/\n",
        "index.js": 'require("left");',
        "packages/left/index.js": "",
      });
      fs.mkdirSync(join(repo.path, "node_modules"));
      fs.symlinkSync(target(repo), join(repo.path, "node_modules/left"), "junction");
      const breaking = [{ write: "packages/left/index.js", content: "throw 1;" }];

      assert.deepEqual(await checkResults(t, repo, nodeCommand(repo, "check", "require(process.cwd());"), breaking), [
        true,
        false,
      ]);
    },
  );
}

test(
  "a link that leaves the checkout still finds its target, and one that comes back in finds the copy",
  POSIX,
  async (t) => {
    const repo = makeRepo(t, { ".gitignore": "ignored-*\n", "a.txt": "a\n" });
    fs.writeFileSync(repo.beside("common.txt"), "shared\n");
    fs.symlinkSync(repo.path, repo.beside("alias"));
    const links = { out: "../common.txt", back: "../alias/a.txt", whole: join(repo.path, "a.txt") };
    for (const [name, target] of Object.entries(links))
      for (const prefix of ["", "ignored-"]) fs.symlinkSync(target, join(repo.path, prefix + name));
    repo.commit("links");

    for (const base of [undefined, "HEAD"]) {
      const steps = ["back", "whole", "ignored-back", "ignored-whole"].map((append) => ({ append, content: "+" }));
      const { run } = await isolatedRun(t, repo, steps, { base });

      assert.deepEqual(
        ["a.txt", "out", "ignored-out"].map((name) => readIn(run, name)),
        ["a\n++++", "shared\n", "shared\n"],
      );
      assert.deepEqual([listed(run), repo.read("a.txt")], [["modified a.txt"], "a\n"]);
    }
  },
);

test("a shim of pnpm's names the copy, and the user's own files are left as they are", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n*.log\n" });
  const shim = (root) => `export NODE_PATH="${root}/node_modules/.pnpm/node_modules:$NODE_PATH"`;
  for (const name of ["node_modules/.bin/tool", "bin/mine", "run.log"])
    writeScript(join(repo.path, name), shim(repo.path));

  const { run } = await isolatedRun(t, repo, EDIT);

  const [original, copy] = [repo.path, run.isolatedPath].map((root) => filesIn(root));
  assert.deepEqual(copy["node_modules/.bin/tool"], { content: `#!/bin/sh\n${shim(run.isolatedPath)}\n`, mode: 0o755 });
  assert.deepEqual([copy["bin/mine"], copy["run.log"]], [original["bin/mine"], original["run.log"]]);
});

/** What an editable install leaves in site-packages: a path, or as setuptools does for a flat layout, a finder. */
const EDITABLES = {
  path: (source) => ({ "app.pth": `${source}\n` }),
  finder: (source) => ({
    "app.pth": "import __editable___app_finder\n",
    "__editable___app_finder.py": `import sys, importlib.util
MAPPING = {"app": "${source}/app"}
class Finder:
    def find_spec(name, *rest):
        return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py") if name in MAPPING else None
sys.meta_path.append(Finder)
`,
  }),
};

function pythonProject(t, place, kind) {
  const repo = makeRepo(t, { ".gitignore": ".venv/\n__pycache__/\n", "src/app/__init__.py": "" });
  const venv = place === "outside" ? repo.beside("venv") : join(repo.path, place === "inside" ? ".venv" : "unignored");
  execFileSync("python3", ["-m", "venv", "--without-pip", venv]);
  const packages = join(venv, "lib", fs.readdirSync(join(venv, "lib"))[0], "site-packages");
  for (const [name, text] of Object.entries(EDITABLES[kind](join(repo.path, "src"))))
    fs.writeFileSync(join(packages, name), text);
  fs.writeFileSync(join(venv, "bin/app-test"), `#!${venv}/bin/python\nimport app\n`, { mode: 0o755 });
  return { repo, venv, packages, active: { VIRTUAL_ENV: venv, ...pathWith(join(venv, "bin")) } };
}

for (const [place, kind, isActive] of [
  ["inside", "path", true],
  ["inside", "finder", false],
  ["inside and not ignored", "path", true],
  ["outside", "path", true],
  ["outside", "path", false],
  ["outside", "finder", false],
]) {
  test(
    `a broken package fails its check: venv ${place}, ${isActive ? "active" : "not active"}, by ${kind}`,
    PYTHON,
    async (t) => {
      const { repo, venv, active } = pythonProject(t, place, kind);
      const breaking = [{ write: "src/app/__init__.py", content: "raise Exception\n" }];
      const check = isActive ? "PYTHONPATH=. app-test" : `venv=${venv}; $venv/bin/app-test`;
      const [before, home] = [stateOf(repo), makeHome(t, { workspaces: { [repo.path]: { check } } })];
      const spaced = {
        CLI_AGENT_BRIDGE_HOME: join(home.path, "my state"),
        CLI_AGENT_BRIDGE_BACKENDS: join(home.state, "backends.json"),
      };

      const results = await checkResults(t, repo, check, breaking, {
        home,
        env: isActive ? { ...active, ...spaced } : {},
      });

      assert.deepEqual([results, stateOf(repo)], [[true, false], before]);
    },
  );
}

test("a worker that installs into the active venv leaves the user's own as it was", PYTHON, async (t) => {
  const { repo, venv, active } = pythonProject(t, "outside", "path");
  const before = filesIn(venv);
  const install = `python -c 'import site; open(site.getsitepackages()[0] + "/app.pth", "w")'`;

  await isolatedRun(t, repo, install, { bridge: { env: active } });

  assert.deepEqual(filesIn(venv), before);
});

test("Python still runs the user's own sitecustomize", PYTHON, async (t) => {
  const { repo } = pythonProject(t, "inside", "path");
  const own = makeFolder(t);
  fs.writeFileSync(join(own, "sitecustomize.py"), 'print("customized")');

  const { run } = await isolatedRun(t, repo, "python3 -c pass", { bridge: { env: { PYTHONPATH: own } } });

  assert.deepEqual([run.answer, run.stderrTail], ["customized\n", ""]);
});

test("the instruction files in and above the checkout lie in and above the copy", async (t) => {
  const repo = makeRepo(t);
  const inner = join(repo.path, "team", "project");
  repo.git("init", "-q", inner);
  fs.writeFileSync(repo.beside("CLAUDE.md"), "company\n");
  repo.write("team/CLAUDE.md", "team\n");
  repo.write("team/AGENTS.md", "agents\n");
  repo.write("team/project/.gitignore", "CLAUDE.local.md\n");
  repo.write("team/project/CLAUDE.local.md", "mine\n");

  const { run, discard } = await isolatedRun(t, repo, EDIT, { workspacePath: inner });

  const texts = ["../CLAUDE.md", "../AGENTS.md", "CLAUDE.local.md"].map((name) => readIn(run, name));
  assert.deepEqual([texts, listed(run)], [["company\n\nteam\n", "agents\n", "mine\n"], ["added new.txt"]]);
  assertOk(await discard());
  assert.equal(fs.existsSync(dirname(run.isolatedPath)), false);
});

test("a worker that finds the checkout by itself and writes there is reported", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\ndata/\n", "clean.txt": "a\n", "edited.txt": "a\n" });
  for (const name of ["edited.txt", "notes.txt", "untouched.txt", ".env", "data/deep/dev.db"])
    repo.write(name, "mine\n");
  const stray = nodeCommand(
    repo,
    "stray",
    `process.chdir(${JSON.stringify(repo.path)}); fs.rmSync("notes.txt");
    for (const name of ["clean.txt", "edited.txt", ".env", "data/deep/dev.db"]) fs.appendFileSync(name, "x");`,
  );
  const js = `import { execSync } from "node:child_process"; execSync(${JSON.stringify(stray)});`;

  const { run } = await isolatedRun(t, repo, [{ js }]);

  assert.match(
    run.warnings.join("\n"),
    /checkout itself.*: \.env, clean\.txt, data\/deep\/dev\.db, edited\.txt, notes\.txt\.$/m,
  );
});

test("a run that takes out the user's uncommitted work says so, and so does its apply", async (t) => {
  const repo = makeRepo(t, { "edited.txt": "a\n" });
  repo.write("edited.txt", "mine\n");
  repo.write("notes.txt", "mine\n");

  const { run, apply } = await isolatedRun(t, repo, git("stash -u"));

  for (const { warnings } of [run, assertOk(await apply())])
    assert.match(warnings.join("\n"), /uncommitted.*edited\.txt, notes\.txt/);
});

test(
  "a link that was pointed elsewhere for the copy is committed, removed, moved and made as in place",
  POSIX,
  async (t) => {
    const repo = makeRepo(t, { "deep/a.txt": "a\n" });
    const links = { kept: "../common", gone: "../common", "deep/old": "../../common", whole: join(repo.path, "deep") };
    for (const [name, target] of Object.entries(links)) fs.symlinkSync(target, join(repo.path, name));
    repo.commit("links");
    const script =
      'git status -s; touch b; git add -A; git commit -qm b; git show --format= --name-only; rm gone whole; mv deep/old deep/new; ln -s "$PWD/b" made';

    const { run, apply } = await isolatedRun(t, repo, script);
    assertOk(await apply());

    const targets = ["kept", "deep/new", "made"].map((name) => fs.readlinkSync(join(repo.path, name)));
    assert.deepEqual([run.answer, run.warnings], ["b\n", []]);
    assert.deepEqual(targets, ["../common", "../../common", join(repo.path, "b")]);
    assert.deepEqual(["gone", "whole", "deep/old"].filter(repo.has), []);
  },
);

test("a run warns when the copy's own path has found its way into a file", async (t) => {
  const repo = makeRepo(t);

  const { run } = await isolatedRun(t, repo, [{ write: "settings.ini", content: `top = ${repo.path}\n` }]);

  assert.match(run.warnings.join(), /holds the path of the copy/);
});

test("a project's own HOME variable leads into the copy", POSIX, async (t) => {
  const repo = makeRepo(t);
  const bridge = { env: { APP_HOME: repo.path } };

  const { run } = await isolatedRun(t, repo, 'echo more >> "$APP_HOME/base.txt"', { bridge });

  assert.deepEqual([listed(run), repo.read("base.txt")], [["modified base.txt"], "base\n"]);
});

test("a node_modules that is a link to another folder is not shared with the checkout", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules\n", "app/index.js": "" });
  const shared = repo.beside("node_modules");
  fs.mkdirSync(shared);
  fs.symlinkSync("../repo/app", join(shared, "app"));
  fs.symlinkSync(shared, join(repo.path, "node_modules"));
  const breaking = [{ write: "app/index.js", content: "throw 1" }, { write: "node_modules/new.js" }];

  const results = await checkResults(t, repo, `"${process.execPath}" -e "require('app')"`, breaking);

  assert.deepEqual([results, fs.readdirSync(shared)], [[true, false], ["app"]]);
});

test("a broken package fails a check that names an outside venv and sets PYTHONPATH", PYTHON, async (t) => {
  const { repo, venv } = pythonProject(t, "outside", "path");
  const breaking = [{ write: "src/app/__init__.py", content: "raise Exception\n" }];

  assert.deepEqual(await checkResults(t, repo, `PYTHONPATH=tests ${venv}/bin/app-test`, breaking), [true, false]);
});

test("a project that finds its packages above the checkout finds a copy of them above its copy", async (t) => {
  const repo = makeRepo(t, { "package.json": "{}", "test.js": 'require("left");' });
  fs.mkdirSync(repo.beside("node_modules/left"), { recursive: true });
  fs.writeFileSync(
    repo.beside("node_modules/left/index.js"),
    'require("fs").writeFileSync(__dirname + "/../ran", "");',
  );
  const bridge = withScripts(repo, { check: 'require(process.cwd() + "/test.js");' });

  const { run, discard } = await isolatedRun(t, repo, EDIT, { bridge, check: true });

  assert.deepEqual([run.check.passed, fs.existsSync(repo.beside("node_modules/ran"))], [true, false]);
  assertOk(await discard());
});

test("an installed file that is a hard link to its source is one in the copy, and not to the user's", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n", "lib/index.js": "whole\n" });
  fs.mkdirSync(join(repo.path, "node_modules"));
  fs.linkSync(join(repo.path, "lib/index.js"), join(repo.path, "node_modules/lib.js"));

  const { run, followUp } = await isolatedRun(t, repo, [{ write: "lib/index.js", content: "broken\n" }]);

  assert.deepEqual([readIn(run, "node_modules/lib.js"), repo.read("node_modules/lib.js")], ["broken\n", "whole\n"]);
  fs.rmSync(run.isolatedPath, { recursive: true });
  assertOk(await followUp([]));
  assert.equal(readIn(run, "node_modules/lib.js"), "broken\n");
});

test("Cargo's sources and CMake's cache are newer than what was built from them, so that it is built again", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "target/\nbuild/\n", "src/lib.rs": "" });
  const built = ["target/debug/test", "build/build.ninja"];
  for (const name of ["build/CMakeCache.txt", ...built]) repo.write(name, `${repo.path}\n`);

  const { run } = await isolatedRun(t, repo, EDIT);

  const timeOf = (name) => fs.statSync(join(run.isolatedPath, name)).mtimeMs;
  assert.ok(Math.min(timeOf("src/lib.rs"), timeOf("build/CMakeCache.txt")) > Math.max(...built.map(timeOf)));
  assert.deepEqual(listed(run), ["added new.txt"]);
});
