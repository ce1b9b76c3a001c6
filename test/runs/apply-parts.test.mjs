// Some of a run's files, by `paths`, and clashing runs merged with `markers`.
import assert from "node:assert/strict";
import { test } from "node:test";
import { terminal } from "../support/bridge.mjs";
import { assertOk, commitAll, finishedRun, headOf, isolatedRun, lines, stateOf } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const FIVE = ["a.txt", "src/b.txt", "src/deep/c.txt", "src2/d.txt", "é [1].txt"].map((write) => ({ write }));
const outcomeOf = (result) => [assertOk(result).state, result.files];

test("two of five files are kept, then the rest, and undo takes back any of them", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, apply, undo } = await isolatedRun(t, repo, FIVE);

  assert.deepEqual(outcomeOf(await apply({ paths: ["a.txt", "é [1].txt"] })), ["partial", ["a.txt", "é [1].txt"]]);
  assert.equal((await bridge.wait(run.runId)).changes.state, "partial");
  assert.deepEqual(outcomeOf(await apply({ paths: ["src/"] })), ["partial", ["src/b.txt", "src/deep/c.txt"]]);
  assert.deepEqual(outcomeOf(await apply({ paths: ["./src2"] })), ["applied", ["src2/d.txt"]]);
  assert.deepEqual(outcomeOf(await undo({ paths: ["src/deep"] })), ["partial", ["src/deep/c.txt"]]);
  assert.equal(assertOk(await undo()).state, "undone");
  assert.equal(repo.git("status", "--short"), "");
});

test("either name of a renamed file stands for both", async (t) => {
  const repo = makeRepo(t, { "old.txt": lines() });
  const { apply, undo } = await isolatedRun(t, repo, [{ rename: "old.txt", to: "new.txt" }, { write: "other.txt" }]);

  assert.deepEqual(assertOk(await apply({ paths: ["new.txt"] })).files, ["new.txt", "old.txt"]);
  assert.deepEqual(assertOk(await undo({ paths: ["old.txt"] })).files, ["new.txt", "old.txt"]);
});

test("a clash in a file that is not asked for does not matter", async (t) => {
  const repo = makeRepo(t);
  const { apply } = await isolatedRun(t, repo, FIVE);
  repo.write("a.txt", "mine\n");

  assert.deepEqual(outcomeOf(await apply({ paths: ["src2"] })), ["partial", ["src2/d.txt"]]);
});

test("undoing some files leaves the commits, and undoing the rest takes them back", async (t) => {
  const repo = makeRepo(t);
  const before = stateOf(repo);
  const { run, undo } = await finishedRun(t, repo, [...FIVE, ...commitAll("work")]);

  assert.match(assertOk(await undo({ paths: ["src"] })).warnings.join(), /Only files changed/);
  assert.equal(headOf(repo), run.git.head);
  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

test("a path that the run did not change is named, and nothing is changed", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await isolatedRun(t, repo, FIVE);
  const before = stateOf(repo);

  for (const wrong of ["base.txt", "sr", "../a.txt", "*.txt", "/a.txt"]) {
    for (const call of [apply, undo]) {
      const { code, error } = await call({ paths: ["a.txt", wrong] });
      assert.deepEqual([code, error.includes(wrong)], ["invalid_argument", true], error);
    }
  }
  for (const paths of [[], [""]]) assert.equal((await apply({ paths })).code, "invalid_argument");
  assert.deepEqual(stateOf(repo), before);
});

test("four runs that each add a changelog line all apply with markers, and undo takes those out", async (t) => {
  const repo = makeRepo(t, { CHANGES: "# Changes\n" });
  const runs = [];
  for (const name of ["a", "b", "c", "d"]) {
    const bridge = runs[0] && { home: runs[0].bridge.home };
    runs.push(await isolatedRun(t, repo, [{ append: "CHANGES", content: `- ${name}\n` }, { write: name }], { bridge }));
  }
  const states = [];

  for (const [at, { apply }] of runs.entries()) {
    states.push(stateOf(repo));
    if (at > 0) assert.match((await apply()).error, /markers/);
    for (const _ of ["first", "repeat"]) {
      const { state, conflicts } = assertOk(await apply({ markers: true }));
      assert.deepEqual([state, conflicts], ["applied", at > 0 ? ["CHANGES"] : []]);
    }
  }

  assert.deepEqual(repo.read("CHANGES").match(/^- .*/gm), ["- a", "- b", "- c", "- d"]);
  assert.equal(repo.read("CHANGES").match(/^<{7} /gm).length, 3);
  for (const { undo } of runs.toReversed()) {
    assertOk(await undo());
    assert.deepEqual(stateOf(repo), states.pop());
  }
});

/** An isolated run whose edit to line 10 of a.txt clashes with the user's. */
async function clashingRun(t, steps = []) {
  const repo = makeRepo(t, { "a.txt": lines(), "image.bin": "\0one" });
  const made = await isolatedRun(t, repo, [{ write: "a.txt", content: lines({ 10: "worker" }) }, ...steps]);
  repo.write("a.txt", lines({ 10: "mine" }));
  return { repo, ...made };
}

for (const style of ["merge", "diff3"]) {
  test(`the ${style} markers of several runs are undone in any order, with the rest of each run`, async (t) => {
    const repo = makeRepo(t, { CHANGES: lines() }, { config: { "merge.conflictStyle": style } });
    const runs = [];
    for (const [at, name] of ["a", "b", "c"].entries()) {
      const content = lines({ 0: at === 1 ? name : `${name}\nshared\nof ${name}`, [7 + 5 * at]: name });
      runs.push(
        await isolatedRun(t, repo, [{ write: "CHANGES", content }], { bridge: { home: runs[0]?.bridge.home } }),
      );
    }
    repo.write("CHANGES", lines({ 0: "mine" }));

    for (const order of ["012", "021", "102", "120"]) {
      for (const { apply } of [...runs, ...runs]) {
        assert.deepEqual(assertOk(await apply({ markers: true })).conflicts, ["CHANGES"]);
      }
      for (const at of order) {
        assertOk(await runs[at].undo());
        assert.ok(!repo.read("CHANGES").includes(runs[at].run.runId));
      }
      assert.equal(repo.read("CHANGES"), lines({ 0: "mine" }));
    }
  });
}

test("undo takes markers out around a later edit, and apply puts back what it found", async (t) => {
  const { repo, apply, undo } = await clashingRun(t);
  assertOk(await apply({ markers: true }));
  repo.write("a.txt", repo.read("a.txt").replace("line 0", "later"));
  const found = stateOf(repo);

  assertOk(await undo());
  assert.equal(repo.read("a.txt"), lines({ 0: "later", 10: "mine" }));

  assert.deepEqual(assertOk(await apply({ markers: true })).conflicts, ["a.txt"]);
  assert.deepEqual(stateOf(repo), found);
});

test("a repeat neither doubles markers nor puts them back over their resolution", async (t) => {
  const { repo, apply } = await clashingRun(t);
  assertOk(await apply({ markers: true }));

  for (const text of [repo.read("a.txt").replace("line 0", "later"), lines({ 10: "mine and the worker's" })]) {
    repo.write("a.txt", text);
    await apply({ markers: true });
    assert.equal(repo.read("a.txt"), text);
  }
});

test("two new files of one name get markers", async (t) => {
  const { repo, run, apply } = await clashingRun(t, [{ write: "new.txt" }]);
  repo.write("new.txt", "mine\n");

  assert.deepEqual(assertOk(await apply({ markers: true })).conflicts, ["a.txt", "new.txt"]);

  assert.equal(
    repo.read("new.txt"),
    `<<<<<<< checkout before run ${run.runId}\nmine\n=======\nfrom the worker\n>>>>>>> run ${run.runId}\n`,
  );
});

for (const [kind, step, name] of [
  ["a binary file", { append: "image.bin" }, "image.bin"],
  ["a file that the run deleted", { remove: "a.txt" }, "a.txt"],
]) {
  test(`markers cannot show a clash in ${kind}, so nothing is changed`, async (t) => {
    const { repo, apply } = await clashingRun(t, [step]);
    repo.write("image.bin", "\0mine");
    const before = stateOf(repo);

    const { code, conflicts } = await apply({ markers: true });

    assert.deepEqual([code, conflicts, stateOf(repo)], ["conflict", [name], before]);
  });
}

test("the terminal takes paths, markers and a branch", async (t) => {
  const { repo, bridge, run } = await clashingRun(t, FIVE.slice(1));
  const command = (verb, ...args) => terminal(t, [verb, run.runId, ...args], { home: bridge.home, cwd: repo.path });

  assert.match((await command("apply", "--branch", "topic")).stdout, /topic/);
  const applied = await command("apply", "--paths", "a.txt", "--paths", "src2", "--markers");
  assert.match(applied.stdout + applied.stderr, /markers.*a\.txt/);
  assert.equal((await command("undo", "--paths", "a.txt")).status, 0);

  assert.deepEqual([repo.read("a.txt"), repo.has("src2"), repo.has("src")], [lines({ 10: "mine" }), true, false]);
});
