// npm run test:projects. With only `check` set, each real project passes isolated, fails once the worker breaks it,
// and is left byte for byte as it was. Needs npm's registry, and Debian with python3-venv, -wheel and -pytest.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { filesIn, stateOf } from "../support/checkout.mjs";
import { debianSource, npmPackage, npmWorkspace, pnpmWorkspace, pythonPackage, withSubmodule } from "./sources.mjs";

const breakMinimist = (folder) => `sed -i 's/function isNumber(x) {/& return false;/' ${folder}/index.js`;

async function assertIsolated(t, repo, { check, breaking, env, outside = [] }) {
  const bridge = startBridge(t, { config: { workspaces: { [repo.path]: { check } } }, env });
  const everything = () => [stateOf(repo), ...[join(repo.path, ".git"), ...outside].map((folder) => filesIn(folder))];
  const delegate = (task) => bridge.delegate(repo, task, { isolate: true, check: true, waitMs: 300_000 });
  const before = everything();

  const [good, broken] = await Promise.all([delegate("echo notes > NOTES.txt"), delegate(breaking)]);

  assert.deepEqual([good.status, good.check?.passed, good.warnings], ["succeeded", true, []], JSON.stringify(good));
  assert.deepEqual([broken.code, broken.changes.fileCount], ["check_failed", 1], JSON.stringify(broken));
  assert.match(broken.check.outputTail, /not ok|FAILED/);
  assert.equal((await bridge.call("discard_run", { runId: good.runId })).ok, true);
  assert.deepEqual(everything(), before);
}

test("an npm package whose tests need node_modules and .env", (t) =>
  assertIsolated(t, npmPackage(t), { check: "npm test", breaking: breakMinimist(".") }));

test("an npm workspace in which one package imports another", (t) =>
  assertIsolated(t, npmWorkspace(t), { check: "npm test -w subarg", breaking: breakMinimist("packages/minimist") }));

test("a pnpm workspace in which one package imports another", (t) => {
  const { repo, pnpm } = pnpmWorkspace(t);
  const check = `"${pnpm}" --filter subarg test`;
  return assertIsolated(t, repo, { check, breaking: breakMinimist("packages/minimist") });
});

test("a repository that imports its submodule", (t) =>
  assertIsolated(t, withSubmodule(t), { check: "npm test", breaking: breakMinimist("vendor/minimist") }));

test("a Python package that is installed editable", async (t) => {
  const tarball = debianSource(t, "markupsafe");
  const breaking = "echo 'escape = str' >> src/markupsafe/__init__.py";
  const places = { inside: (repo) => join(repo.path, ".venv"), outside: (repo) => repo.beside("venv") };

  for (const [where, place] of Object.entries(places)) {
    const { repo, venv } = pythonPackage(t, tarball, place);
    const env = { VIRTUAL_ENV: venv, PATH: `${venv}/bin:${process.env.PATH}` };
    await t.test(`in an active venv ${where} the checkout`, (t) =>
      assertIsolated(t, repo, { check: "PYTHONPATH=. python -m pytest -q", breaking, env, outside: [venv] }),
    );
    await t.test(`in a venv ${where} the checkout that only the check names`, (t) =>
      assertIsolated(t, repo, { check: `"${venv}/bin/python" -m pytest -q`, breaking }),
    );
  }
});
