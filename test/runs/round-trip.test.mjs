// Random dirty trees and random worker edits. ROUND_TRIP_CASES and ROUND_TRIP_SEED set the count and the first seed.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { assertOk, filesIn, finishedRun, gitStateOf, withScripts } from "../support/checkout.mjs";
import { editAsAuthor, editAsUser, IGNORE_PRIVATE, LOGS, PRIVATE } from "../support/edits.mjs";
import { seeded } from "../support/random.mjs";
import { cleanEnvironment, makeRepo } from "../support/repo.mjs";

const CASES = Number(process.env.ROUND_TRIP_CASES ?? 10);
const FIRST_SEED = Number(process.env.ROUND_TRIP_SEED ?? 1);
const EDITS = new URL("../support/edits.mjs", import.meta.url);
const WIPES = [
  ["reset", "-q", "--hard"],
  ["clean", "-fdq"],
];

const mapFiles = (files, change) =>
  Object.fromEntries(Object.entries(files).map(([path, file]) => [path, change(file, path)]));
const without = (files, paths) => Object.fromEntries(Object.entries(files).filter(([path]) => !paths.includes(path)));
const differing = (one, other) =>
  Object.keys({ ...one, ...other })
    .filter((path) => JSON.stringify(one[path]) !== JSON.stringify(other[path]))
    .sort();

/** All that Git keeps of a file: whether it is executable, and under autocrlf not its line endings. */
function asGitSees(file, autocrlf) {
  if (file.link) return file;
  const isConverted = autocrlf !== "false" && !file.content.includes("\0");
  const content = isConverted ? file.content.replaceAll("\r\n", "\n") : file.content;
  return { content, mode: file.mode & 0o100 ? 0o755 : 0o644 };
}

function drawRepo(t, seed, autocrlf) {
  const repo = makeRepo(t, null, { config: { "core.autocrlf": autocrlf } });
  const env = cleanEnvironment(repo.beside(""));
  repo.write(".gitignore", IGNORE_PRIVATE);
  editAsAuthor(repo.path, 4 * seed + 1, env);
  repo.commit();
  for (const path of PRIVATE) repo.write(path, "private\n");
  editAsUser(repo.path, 4 * seed + 2, env);
  return repo;
}

/** A check that makes a run last three turns. */
function passesEveryThirdTime(repo) {
  const tally = JSON.stringify(repo.beside("tally"));
  return `fs.appendFileSync(${tally}, "x"); process.exit(fs.statSync(${tally}).size % 3);`;
}

function observe(repo) {
  const status = repo.git("--no-optional-locks", "status", "--porcelain", "-z", "-uall", "--no-renames");
  const dirty = status.split("\0").map((line) => line.slice(3));
  return { files: filesIn(repo.path), git: gitStateOf(repo), dirty };
}

/** Has Git apply the patch to an index that holds `before`, and compares that with `after` by object id. */
function assertPatchLeads(t, patch, before, after) {
  const scratch = makeRepo(t, null);
  for (const [path, file] of Object.entries(before)) {
    const full = join(scratch.path, path);
    fs.mkdirSync(dirname(full), { recursive: true });
    if (file.link) fs.symlinkSync(file.link, full);
    else fs.writeFileSync(full, file.content, { encoding: "latin1", mode: file.mode });
  }
  scratch.git("add", "-Af");
  fs.writeFileSync(scratch.beside("patch"), patch);
  if (patch) scratch.git("apply", "--cached", scratch.beside("patch"));
  const entries = Object.entries(after).map(([path, { link, content = link, mode }]) => {
    const id = createHash("sha1").update(`blob ${content.length}\0${content}`, "latin1").digest("hex");
    return `${link ? "120000" : `100${mode.toString(8)}`} ${id} 0\t${path}`;
  });
  assert.deepEqual(scratch.git("ls-files", "-sz").split("\0").filter(Boolean).sort(), entries.sort(), "the patch");
}

async function roundTrip(t, seed) {
  const random = seeded(4 * seed);
  const autocrlf = random.pick(["false", "false", "true", "input"]);
  const repo = drawRepo(t, seed, autocrlf);
  const edits = (turn) => ({
    js: `import { editAsWorker } from "${EDITS}"; editAsWorker(".", ${4 * seed + 3 + turn * 1e6});`,
  });
  const steps = random.chance(0.15) ? [{ git: random.pick(WIPES) }, edits(0)] : [edits(0)];
  steps.push({ onRepair: [edits(1), { onRepair: [edits(2)] }] });
  const turns = { check: random.chance(0.4), bridge: withScripts(repo, { check: passesEveryThirdTime(repo) }) };
  if (turns.check) turns.repairs = 2;
  const before = observe(repo);

  const isolated = await finishedRun(t, repo, steps, { ...turns, isolate: true });
  const { bridge, run, apply, undo } = await finishedRun(t, repo, steps, {
    ...turns,
    bridge: { home: isolated.bridge.home },
  });
  const after = observe(repo);

  // A file that the worker both made and ignored is outside the contract.
  const unseen = after.files[".gitignore"].content.includes("*.log") ? LOGS.filter((path) => !before.files[path]) : [];
  const view = (files, exact = []) =>
    mapFiles(without(files, unseen), (file, path) => (exact.includes(path) ? file : asGitSees(file, autocrlf)));
  function assertBackAt(state, step) {
    const exact = [...state.dirty, ...PRIVATE];
    assert.deepEqual(view(filesIn(repo.path), exact), view(state.files, exact), `the files after ${step}`);
    assert.deepEqual(gitStateOf(repo), state.git, `HEAD and the index after ${step}`);
  }

  const reported = run.changes.files.flatMap(({ path, from }) => (from ? [from, path] : [path]));
  const changed = differing(view(before.files), view(after.files));
  const touched = [...differing(before.files, after.files), ...unseen];
  assert.deepEqual(
    changed.filter((path) => !reported.includes(path)),
    [],
    "changed but not reported",
  );
  assert.deepEqual(
    reported.filter((path) => !touched.includes(path)),
    [],
    "reported but not changed",
  );
  // The patch shows a file that was dirty byte for byte, and any other as Git would commit it.
  const isRaw = (path) => before.files[path] && before.dirty.includes(path);
  const patched = (files) => mapFiles(files, (file, path) => asGitSees(file, isRaw(path) ? "false" : autocrlf));
  const omitted = unseen.filter((path) => !reported.includes(path));
  const patch = await bridge.read(run.runId, "patch");
  // Which files were dirty between turns is not known here, and matters only where Git converts line endings.
  const isFormKnown = !turns.check || autocrlf === "false";
  if (isFormKnown) assertPatchLeads(t, patch, patched(before.files), patched(without(after.files, omitted)));

  assertOk(await undo());
  assertBackAt(before, "undo");
  assertOk(await apply());
  assertBackAt(after, "apply");

  assertOk(await undo());
  for (const path of unseen) fs.rmSync(join(repo.path, path), { force: true });
  assertOk(await isolated.apply());
  assert.deepEqual(view(filesIn(repo.path)), view(after.files), "the files after applying the isolated run");
  assertOk(await isolated.undo());
  assertBackAt(before, "undoing the isolated run");
}

for (let seed = FIRST_SEED; seed < FIRST_SEED + CASES; seed++) {
  test(`the patch, undo, apply and isolation agree with the files (seed ${seed})`, (t) => roundTrip(t, seed));
}

test("the patch applies when a link is renamed and a folder takes its place", (t) => roundTrip(t, 820));
test("a change of line endings alone applies to a file whose endings are mixed", (t) => roundTrip(t, 60));
