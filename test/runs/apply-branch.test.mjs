// `branch` turns a run into commits on a new branch, and leaves the checkout as it is.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import {
  assertOk,
  commitAll,
  finishedRun,
  git,
  headOf,
  isolatedRun,
  lines,
  liveRun,
  POSIX,
  stateOf,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const butRefs = ({ refs: _, ...rest }) => rest;
const subjectsOn = (repo, range) => repo.git("log", "--reverse", "--format=%s", range).trim().split("\n");
const diffOf = (repo, base) => repo.git("diff", "--name-status", base, "topic");

for (const [place, isolate] of Object.entries({ "an in-place": false, "an isolated": true })) {
  test(`${place} run gives a branch with the worker's commits and one more, on its first commit`, async (t) => {
    const repo = makeRepo(t, { "a.txt": lines(), "gone.txt": "x\n" });
    repo.write("a.txt", lines({ 0: "mine" }));
    repo.write("notes.txt", "mine\n");
    const base = headOf(repo);
    const steps = [{ write: "one.txt" }, ...git("add one.txt", "commit -qm one"), { append: "a.txt" }];
    const { run, apply } = await finishedRun(t, repo, [...steps, { remove: "gone.txt" }], { isolate });
    repo.git("commit", "-q", "--allow-empty", "-m", "later");
    const before = stateOf(repo);

    const made = assertOk(await apply({ branch: "topic" }));

    assert.deepEqual(butRefs(stateOf(repo)), butRefs(before));
    assert.deepEqual([headOf(repo, "topic~"), headOf(repo, "topic~2")], [run.commits.created[0].id, base]);
    assert.deepEqual([made.branch, made.commits.at(-1).id], ["topic", headOf(repo, "topic")]);
    assert.equal(diffOf(repo, base), "M\ta.txt\nD\tgone.txt\nA\tone.txt\n");
    assert.equal(repo.git("show", "topic:a.txt"), `${lines()}from the worker\n`);
    repo.git("fsck", "--no-dangling");
  });

  test(`${place} run that needs uncommitted work is a conflict, and makes no branch`, async (t) => {
    for (const steps of [[{ append: "a.txt" }], [{ append: "notes.txt" }], commitAll("everything")]) {
      const repo = makeRepo(t, { "a.txt": "base\n" });
      repo.write("a.txt", "base\nmine\n");
      repo.write("notes.txt", "mine\n");
      const { apply } = await finishedRun(t, repo, [{ write: "new.txt" }, ...steps], { isolate });
      const before = stateOf(repo);

      const { code, error, conflicts } = await apply({ branch: "topic" });

      assert.deepEqual([code, conflicts], ["conflict", steps[0].append ? [steps[0].append] : ["a.txt", "notes.txt"]]);
      assert.match(error, /uncommitted/);
      assert.deepEqual(stateOf(repo), before);
      assertOk(await apply({ branch: "topic", paths: ["new.txt"] }));
      assert.equal(diffOf(repo, "topic~"), "A\tnew.txt\n");
    }
  });
}

test("a worker that committed everything needs no further commit, even after undo and a prune", async (t) => {
  const repo = makeRepo(t);
  const { run, undo, apply } = await finishedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);
  assertOk(await undo());
  repo.git("reflog", "expire", "--expire=now", "--all");
  repo.git("gc", "-q", "--prune=now");

  assertOk(await apply({ branch: "topic" }));

  assert.equal(headOf(repo, "topic"), run.git.head);
});

test("a follow-up's branch holds the commits of the whole chain, after its copy is gone", async (t) => {
  const repo = makeRepo(t);
  const { bridge, followUp } = await isolatedRun(t, repo, [{ write: "one" }, ...commitAll("one"), { write: "two" }]);
  const { runId } = await followUp([...commitAll("two"), { write: "three" }, { remove: "one" }]);
  assertOk(await bridge.call("discard_run", { runId }));

  assertOk(await bridge.call("apply_run", { runId, branch: "topic" }));

  assert.deepEqual(subjectsOn(repo, "main..topic~"), ["one", "two"]);
  assert.equal(diffOf(repo, "main"), "A\tthree\nA\ttwo\n");
});

test("a commit that the worker made and then left is brought over", async (t) => {
  const repo = makeRepo(t);
  const steps = [{ write: "new.txt" }, ...commitAll("left"), ...git("checkout -q HEAD~")];
  const { apply } = await isolatedRun(t, repo, steps);

  assertOk(await apply({ branch: "topic" }));

  assert.deepEqual(subjectsOn(repo, "main..topic"), ["left"]);
});

test("a branch holds files as Git would commit them: line endings, modes and links", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "*.txt text eol=crlf\n", tool: "x\n", spot: "x\n" });
  const steps = [
    { write: "new.txt", content: "a\r\n" },
    { chmod: "tool", mode: 0o755 },
    { remove: "spot" },
    { link: "spot/link", to: "nowhere" },
  ];
  const { apply } = await finishedRun(t, repo, steps);

  assertOk(await apply({ branch: "topic" }));

  repo.commit();
  assert.equal(headOf(repo, "topic^{tree}"), headOf(repo, "HEAD^{tree}"));
});

test("a branch starts a history where there was none", async (t) => {
  const repo = makeRepo(t, null);
  const { apply } = await isolatedRun(t, repo, [{ write: "new.txt" }]);

  assertOk(await apply({ branch: "topic" }));

  assert.deepEqual([subjectsOn(repo, "topic").length, repo.git("ls-tree", "--name-only", "topic")], [1, "new.txt\n"]);
});

test("a branch is made while another run holds the checkout", async (t) => {
  const repo = makeRepo(t);
  const { bridge, apply } = await isolatedRun(t, repo, [{ write: "new.txt" }]);
  await liveRun(bridge, repo, []);

  assertOk(await apply({ branch: "topic" }));

  assert.equal(repo.has("new.txt"), false);
});

test("an existing branch, a wrong name or markers are refused, and nothing is changed", async (t) => {
  const repo = makeRepo(t);
  repo.git("branch", "taken/inner");
  const { apply } = await isolatedRun(t, repo, [{ write: "new.txt" }]);
  const before = stateOf(repo);

  for (const branch of ["main", "taken", "main/x", "a..b", "-x", "HEAD", "@{-1}", "a b"]) {
    const { code, error } = await apply({ branch });
    assert.deepEqual([code, error.includes(branch)], ["invalid_argument", true], error);
  }
  assert.equal((await apply({ branch: "topic", markers: true })).code, "invalid_argument");
  assert.deepEqual(stateOf(repo), before);
});

test("a file under a repository's own filter is never committed unfiltered", async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "*.key filter=crypt\n" }, { config: { "filter.crypt.clean": "rev" } });
  const { apply } = await finishedRun(t, repo, [{ write: "new.key" }]);

  const { code, error } = await apply({ branch: "topic" });

  assert.deepEqual([code, repo.git("branch", "--list", "topic")], ["unsupported", ""]);
  assert.match(error, /new\.key/);
});

test("files in a nested repository are refused by name, since no commit outside it can hold them", async (t) => {
  const [repo, inner] = [makeRepo(t), makeRepo(t)];
  fs.renameSync(inner.path, join(repo.path, "inner"));
  repo.commit();
  const { apply } = await finishedRun(t, repo, [{ append: "inner/base.txt" }, { write: "new.txt" }]);

  assert.match((await apply({ branch: "topic" })).error, /inner\/base\.txt/);
  assertOk(await apply({ branch: "topic", paths: ["new.txt"] }));
});

test("a branch never holds an ignored file of the user's, even in a commit that a later one reverts", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\n" });
  repo.write(".env", "KEY=mine\n");
  const steps = git("add -f .env", "commit -qm in", "rm -q --cached .env", "commit -qm out");
  const { apply } = await isolatedRun(t, repo, [...steps, { write: "new.txt" }]);

  const { code, conflicts } = await apply({ branch: "topic" });

  assert.deepEqual([code, conflicts], ["conflict", [".env"]]);
  assert.deepEqual(assertOk(await apply({ branch: "topic", paths: ["new.txt"] })).files, ["new.txt"]);
});

test("the commit that a branch records for a submodule is brought into that submodule", POSIX, async (t) => {
  const repo = makeRepo(t);
  repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", makeRepo(t).path, "lib");
  repo.commit();
  const commit = "-c user.name=test -c user.email=test@example.invalid commit -qam";
  const { apply } = await isolatedRun(t, repo, `echo > lib/base.txt; git -C lib ${commit} inner; git ${commit} outer`);

  assert.match(assertOk(await apply({ branch: "topic" })).warnings.join(), /submodules.* inner/);

  assert.equal(repo.git("-C", "lib", "log", "-1", "--format=%s", headOf(repo, "topic:lib")), "inner\n");
});
