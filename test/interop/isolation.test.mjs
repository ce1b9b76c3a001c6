// Real CLIs in a copy: what their models are shown, and where the path that a task names leads them.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { assertStatus, prepare } from "./worker-setting.mjs";

const MARKS = {
  "../CLAUDE.md": "mark-above",
  "CLAUDE.local.md": "mark-local",
  "../AGENTS.md": "mark-agents",
  "../GEMINI.md": "mark-gemini",
  "../QWEN.md": "mark-qwen",
};

for (const cli of ["claude", "codex", "kimi", "gemini", "opencode", "qwen", "copilot"]) {
  test(`${cli} is shown the same instruction files in a copy as in place, and the copy's path`, async (t) => {
    const { repo, model, sent, delegate } = await prepare(t, cli, { turns: [] });
    repo.write(".git/info/exclude", "CLAUDE.local.md\n");
    for (const [name, mark] of Object.entries(MARKS)) fs.writeFileSync(join(repo.path, name), `${mark}\n`);
    const seen = () => Object.values(MARKS).filter((mark) => sent().includes(mark));
    assertStatus(await delegate({}), "no_changes");
    const inPlace = seen();
    model.requests.length = 0;

    const run = await delegate({ isolate: true, task: `Read ${repo.path}/lib/x.js` });

    assertStatus(run, "no_changes");
    assert.deepEqual(seen(), inPlace);
    assert.deepEqual([sent().includes(`${run.isolatedPath}/lib/x.js`), sent().includes(repo.path)], [true, false]);
    if (cli === "claude") assert.deepEqual(inPlace.slice(0, 2), ["mark-above", "mark-local"]);
  });
}
