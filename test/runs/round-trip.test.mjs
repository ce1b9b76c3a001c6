// Random checkouts, workers, checks and later edits.
// ROUND_TRIP_CASES and ROUND_TRIP_SEED set the count and the first seed.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { eventually, makeHome, startBridge } from "../support/bridge.mjs";
import { assertOk, filesIn, finishedRun, gitStateOf, nodeCommand, POSIX } from "../support/checkout.mjs";
import {
  appendToEach,
  editAsAuthor,
  editAsUser,
  editFiles,
  IGNORE_PRIVATE,
  LOGS,
  NESTED,
  PRIVATE,
} from "../support/edits.mjs";
import { seeded } from "../support/random.mjs";
import { cleanEnvironment, makeRepo } from "../support/repo.mjs";

const CASES = Number(process.env.ROUND_TRIP_CASES ?? 10);
const FIRST_SEED = Number(process.env.ROUND_TRIP_SEED ?? 1);
const EDITS = new URL("../support/edits.mjs", import.meta.url);
const CHECKOUT = new URL("../support/checkout.mjs", import.meta.url);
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

/** What a seed is about. The filter loses some lines of each `.txt` file, as one that strips notebooks does. */
function drawCase(seed) {
  const random = seeded(4 * seed);
  const { pick, chance } = random;
  return {
    seed,
    random,
    autocrlf: pick(["false", "false", "true", "input"]),
    wipe: chance(0.15) && pick(WIPES),
    repairs: pick([0, 0, 0, 2]),
    checkWrites: chance(0.4),
    editDuringCheck: chance(0.25),
    editsIgnored: chance(0.4),
    nesting: pick([undefined, undefined, undefined, "submodule", "repository"]),
    filter: process.platform !== "win32" && chance(0.2),
  };
}

/** A dirty checkout, and a home folder with the same Git settings. */
function drawRepo(t, { seed, autocrlf, nesting, filter }) {
  const [repo, home] = [makeRepo(t, null), makeHome(t)];
  const env = cleanEnvironment(repo.beside(""));
  const settings = `[user]\nname = test\nemail = test@example.invalid\n[core]\nautocrlf = ${autocrlf}\n`;
  const lossy = filter ? '[filter "lossy"]\nclean = sed /4/d\n' : "";
  for (const folder of [repo.beside(""), home.path]) fs.writeFileSync(join(folder, ".gitconfig"), settings + lossy);
  const inner = { path: join(repo.path, NESTED), git: (...args) => repo.git("-C", NESTED, ...args) };
  const author = ({ path, git }, offset) => {
    fs.writeFileSync(join(path, ".gitignore"), IGNORE_PRIVATE);
    if (filter) fs.writeFileSync(join(path, ".gitattributes"), "*.txt filter=lossy\n");
    editAsAuthor(path, 4 * seed + offset, env);
    git("add", "-A");
    git("commit", "-qm", "base");
  };
  author(repo, 1);
  if (nesting) {
    repo.git("init", "-q", "-b", "main", NESTED);
    author(inner, 1e7);
    editAsUser(inner.path, 4 * seed + 2e7, env);
  }
  if (nesting === "submodule") {
    repo.git("submodule", "add", "-q", `./${NESTED}`, NESTED);
    repo.git("submodule", "absorbgitdirs");
    repo.commit();
  }
  for (const path of PRIVATE) repo.write(path, "private\n");
  editAsUser(repo.path, 4 * seed + 2, env);
  return { repo, home, repos: nesting ? [repo, inner] : [repo] };
}

function workerSteps({ seed, wipe, nesting, editsIgnored }) {
  const edits = (turn) => {
    const turnSeed = 4 * seed + 3 + turn * 1e6;
    const inner = nesting ? `editAsWorker("${NESTED}", ${turnSeed + 3e7});` : "";
    const ignored = editsIgnored ? `editPrivateFiles(".", ${turnSeed});` : "";
    const names = "editAsWorker, editPrivateFiles";
    return { js: `import { ${names} } from "${EDITS}"; ${inner} ${ignored} editAsWorker(".", ${turnSeed});` };
  };
  return [...(wipe ? [{ git: wipe }] : []), edits(0), { onRepair: [edits(1), { onRepair: [edits(2)] }] }];
}

/** A check that fails until the last repair, and notes the files as it leaves them. It can wait for a person's edit. */
function checkCommand(repo, { seed, repairs, checkWrites }) {
  const [tally, seen, waiting] = ["tally", "seen", "waiting"].map((name) => JSON.stringify(repo.beside(name)));
  const code = `(async () => {
    const [{ editFiles }, { filesIn }] = [await import("${EDITS}"), await import("${CHECKOUT}")];
    fs.appendFileSync(${tally}, "x");
    const round = fs.statSync(${tally}).size;
    if (${checkWrites}) editFiles(".", ${4 * seed + 4e7} + round);
    if (fs.existsSync(${waiting})) fs.writeFileSync(${waiting}, "yes");
    while (fs.existsSync(${waiting})) await new Promise((resolve) => setTimeout(resolve, 5));
    fs.writeFileSync(${seen}, JSON.stringify(filesIn(".")));
    process.exit(round % ${repairs + 1});
  })();`;
  return nodeCommand(repo, "check", code);
}

async function editDuringCheck(repo, seed) {
  repo.write("../waiting", "");
  await eventually(() => repo.read("../waiting"));
  editFiles(repo.path, 4 * seed + 5e7);
  fs.rmSync(repo.beside("waiting"));
}

function observe(repos) {
  const dirty = repos.flatMap((repo, depth) => {
    const status = repo.git("--no-optional-locks", "status", "--porcelain", "-z", "-uall", "--no-renames");
    return status.split("\0").map((line) => `${NESTED}/`.repeat(depth) + line.slice(3));
  });
  return { files: filesIn(repos[0].path), git: repos.map(gitStateOf), dirty };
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

/** A file that the worker both made and ignored is outside the contract. */
function unseenIn(before, after) {
  const hides = (folder) => after[`${folder}.gitignore`]?.content.includes("*.log");
  const logs = ["", `${NESTED}/`].filter(hides).flatMap((folder) => LOGS.map((name) => folder + name));
  return logs.filter((path) => !before[path]);
}

const reportedBy = (run) => run.changes.files.flatMap(({ path, from }) => (from ? [from, path] : [path]));

/** Git keeps less of a clean file than its bytes, unless a filter would lose some of them. */
function viewer({ autocrlf, filter }, unseen) {
  const isExact = (path, exact) => exact.includes(path) || PRIVATE.includes(path) || (filter && path.endsWith(".txt"));
  return (files, exact = []) =>
    mapFiles(without(files, unseen), (file, path) => (isExact(path, exact) ? file : asGitSees(file, autocrlf)));
}

async function assertReported(t, drawn, bridge, run, before, after) {
  const { autocrlf, filter, nesting } = drawn;
  const unseen = unseenIn(before.files, after.files);
  const [then, now] = [before, after].map(({ files }) => without(files, PRIVATE));
  const [reported, touched] = [reportedBy(run), [...differing(then, now), ...unseen]];
  const changed = differing(...[then, now].map((files) => viewer({ autocrlf }, unseen)(files)));
  const lacking = (list, others) => list.filter((path) => !others.includes(path));
  assert.deepEqual(lacking(changed, reported), [], "changed but not reported");
  assert.deepEqual(lacking(reported, [...touched, NESTED]), [], "reported but not changed");
  const overwritten = differing(before.files, after.files).filter((path) => PRIVATE.includes(path));
  assert.deepEqual(run.changes.ignored ?? [], overwritten, "the ignored files");
  // The patch shows a file that was dirty, or lies in a nested repository, byte for byte, and any other as Git would
  // commit it. What the filter makes of a file is not modelled.
  if (filter || (nesting && autocrlf !== "false")) return;
  const isRaw = (path) => then[path] && before.dirty.includes(path);
  const patched = (files) => mapFiles(files, (file, path) => asGitSees(file, isRaw(path) ? "false" : autocrlf));
  const patch = await bridge.read(run.runId, "patch");
  assertPatchLeads(t, patch, patched(then), patched(without(now, lacking(unseen, reported))));
}

/** Whatever a person has edited, `there` is refused whole, or else `back` gives exactly what it found, and so on. */
async function assertReversible(repos, there, back) {
  const found = observe(repos);
  const result = await there();
  if (!result.ok) return assert.deepEqual([result.code, observe(repos)], ["conflict", found], result.error);
  const left = observe(repos);
  assert.deepEqual([assertOk(await there()).files, observe(repos)], [[], left], "a repeat");
  if (result.fileCount === 0) return;
  assertOk(await back());
  assert.deepEqual(observe(repos).files, found.files, "the way back");
  assertOk(await there());
  assert.deepEqual(observe(repos).files, left.files, "the way there again");
}

async function roundTrip(t, seed) {
  const drawn = drawCase(seed);
  const { repo, home, repos } = drawRepo(t, drawn);
  const { random, repairs } = drawn;
  const check = repairs > 0 || drawn.checkWrites || drawn.editDuringCheck;
  home.configure({ workspaces: { [repo.path]: { check: checkCommand(repo, drawn) } } });
  const bridge = startBridge(t, { home });
  const start = async (args) => {
    const options = { allowDirty: true, waitMs: 120_000, check, ...(repairs && { repairs }), ...args };
    const run = assertOk(await bridge.delegate(repo, workerSteps(drawn), options));
    const onRun = (tool) => (extra) => bridge.call(tool, { runId: run.runId, ...extra });
    const some = () => ({ paths: [random.pick(reportedBy(run)), ...reportedBy(run).filter(() => random.chance(0.3))] });
    /** Only a swap of a file and a folder can refuse a part, when the other half is not asked for. */
    const inParts = async (call) => {
      const part = run.changes.fileCount > 0 && random.chance(0.5) && (await call(some()));
      assert.ok(!part || part.ok || part.code === "conflict", part.error);
      assertOk(await call());
    };
    return { run, inParts, apply: onRun("apply_run"), undo: onRun("undo_run") };
  };
  const before = observe(repos);

  const isolated = await start({ isolate: true });
  const { isolatedPath } = isolated.run;
  const inCopy = () => (fs.existsSync(isolatedPath) ? filesIn(isolatedPath) : before.files);
  // In the copy, a link that leaves the checkout names its target in full.
  const asInCheckout = (file) => (file.link === dirname(repo.path) ? { link: ".." } : file);
  const checked = mapFiles(check ? JSON.parse(repo.read("../seen")) : inCopy(), asInCheckout);
  assert.deepEqual(observe(repos), before, "the checkout after an isolated run");
  const [inPlace] = await Promise.all([start(), drawn.editDuringCheck && editDuringCheck(repo, seed)]);
  const after = observe(repos);
  await assertReported(t, drawn, bridge, inPlace.run, before, after);

  const unseen = unseenIn(before.files, after.files);
  const view = viewer(drawn, unseen);
  function assertBackAt(state, step) {
    const { files, git } = observe(repos);
    assert.deepEqual(view(files, state.dirty), view(state.files, state.dirty), `the files after ${step}`);
    assert.deepEqual(git, state.git, `HEAD and the index after ${step}`);
  }
  await inPlace.inParts(inPlace.undo);
  assertBackAt(before, "undo");
  await inPlace.inParts(inPlace.apply);
  // Under autocrlf Git calls a file dirty for its size alone, until its index entry is written anew.
  assert.deepEqual({ ...observe(repos), dirty: after.dirty }, after, "after apply");
  assertOk(await inPlace.undo());
  for (const path of unseen) fs.rmSync(join(repo.path, path), { force: true });

  await isolated.inParts(isolated.apply);
  const viewOfCopy = viewer(drawn, [...PRIVATE, ...unseenIn(before.files, checked)]);
  assert.deepEqual(viewOfCopy(filesIn(repo.path)), viewOfCopy(checked), "the files that the check saw");
  await isolated.inParts(isolated.undo);
  assertBackAt(before, "undoing the isolated run");

  if (random.chance(0.5)) {
    appendToEach(repo.path, without(filesIn(repo.path), [".gitmodules", ".gitattributes"]), "mine\n");
    await assertReversible(repos, () => isolated.apply({ markers: true }), isolated.undo);
  } else {
    assertOk(await inPlace.apply());
    editFiles(repo.path, 4 * seed + 6e7);
    await assertReversible(repos, inPlace.undo, inPlace.apply);
  }
}

for (let seed = FIRST_SEED; seed < FIRST_SEED + CASES; seed++) {
  test(`the patch, undo, apply and isolation agree with the files (seed ${seed})`, (t) => roundTrip(t, seed));
}

test("the patch applies when a link is renamed and a folder takes its place", POSIX, async (t) => {
  const repo = makeRepo(t);
  fs.symlinkSync("base.txt", join(repo.path, "a"));
  repo.commit();
  const before = filesIn(repo.path);

  const { run } = await finishedRun(t, repo, "mv a moved; mkdir a; echo > a/b");

  assertPatchLeads(t, run.changes.patch, before, filesIn(repo.path));
});

test("a change of line endings alone applies to a file whose endings are mixed", async (t) => {
  const repo = makeRepo(t, { "a.txt": "one\ntwo\n" });
  const { apply } = await finishedRun(t, repo, [{ write: "a.txt", content: "one\r\ntwo\r\n" }], { isolate: true });
  repo.write("a.txt", "one\r\ntwo\n");

  assertOk(await apply());

  assert.equal(repo.read("a.txt"), "one\r\ntwo\r\n");
});

test("a copy's edit and removal of clean files apply, though Git did not keep their mixed endings", async (t) => {
  const repo = makeRepo(t);
  repo.git("config", "core.autocrlf", "input");
  for (const name of ["edited.txt", "removed.txt"]) repo.write(name, "one\r\ntwo\n");
  repo.commit();
  const steps = [{ append: "edited.txt", content: "three\n" }, { remove: "removed.txt" }];
  const { apply, undo } = await finishedRun(t, repo, steps, { isolate: true });
  const before = filesIn(repo.path);

  assertOk(await apply());
  assert.deepEqual([repo.read("edited.txt"), repo.has("removed.txt")], ["one\r\ntwo\nthree\n", false]);
  assertOk(await undo());
  assert.deepEqual(filesIn(repo.path), before);
});

test("apply after undo does not bring back an executable bit that the user had taken off", POSIX, async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, "chmod 700 base.txt; echo > new.txt");
  fs.chmodSync(join(repo.path, "base.txt"), 0o600);
  const found = filesIn(repo.path);

  assertOk(await undo());
  assertOk(await apply());

  assert.deepEqual(filesIn(repo.path), found);
});
