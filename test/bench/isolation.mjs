// An isolated edit beside a real node_modules, against `git worktree add` and `cp -a`. Needs npm's registry.
import * as fs from "node:fs";
import { join } from "node:path";
import { makeHome, startBridge, terminal } from "../support/bridge.mjs";
import { cleanEnvironment } from "../support/repo.mjs";
import { makeCheckout } from "./checkouts.mjs";
import { expect, heading, interleave, report, run } from "./timing.mjs";

const PACKAGES = `date-fns@2.30.0 eslint@8.57.1 express@4.21.2 jest@29.7.0 lodash@4.17.21 rxjs@7.8.1
  typescript@5.6.3 webpack@5.97.1 es-abstract@1.23.5`.split(/\s+/);
const EDIT = "echo more >> a.txt; echo more >> b.txt";
const GOAL = 1.1;

async function makeProject(scope) {
  const repo = await makeCheckout(scope, { files: 1000 });
  repo.write(".gitignore", "node_modules/\n");
  repo.write("package.json", "{}");
  await run("npm", ["install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent", ...PACKAGES], {
    cwd: repo.path,
  });
  repo.commit("dependencies");
  return repo;
}

export async function isolation(scope) {
  const [repo, home] = [await makeProject(scope), makeHome(scope)];
  const bridge = startBridge(scope, { home });
  const options = { cwd: repo.path, env: cleanEnvironment(home.path) };
  let made = 0;
  // Git cannot add worktrees side by side, so only the copies overlap.
  const byHand = async (count) => {
    const places = Array.from({ length: count }, () => repo.beside(`by-hand/${made++}`));
    const copying = [];
    for (const place of places) {
      await run("git", ["worktree", "add", "-q", "--detach", place], options);
      copying.push(run("cp", ["-a", "node_modules", place], options));
    }
    await Promise.all(copying);
    return [];
  };
  const byTool = (count) =>
    Promise.all(Array.from({ length: count }, () => bridge.delegate(repo, EDIT, { isolate: true, waitMs: 600_000 })));
  const byTerminal = async () => {
    const { stdout } = await terminal(scope, ["run", "sh", EDIT, "--isolate", "--json"], { home, cwd: repo.path });
    return [JSON.parse(stdout)];
  };
  // Nothing is removed until the end: for a while after that, ext4 is several times slower to make a file.
  const measure = (rounds, steps) =>
    interleave(rounds, async (lap) => {
      for (const [name, step] of Object.entries(steps)) {
        await run("sync", []);
        for (const result of await lap(name, step)) expect(result, "succeeded");
      }
    });

  const files = fs.readdirSync(join(repo.path, "node_modules"), { recursive: true, withFileTypes: true });
  heading(`node_modules of ${files.filter((entry) => entry.isFile()).length} files`);
  const one = await measure(5, { floor: () => byHand(1), tool: () => byTool(1), terminal: byTerminal });
  report("delegate_task, isolated edit", one.tool, one.floor, "git worktree add; cp -a", GOAL);
  report("terminal run, isolated edit", one.terminal, one.floor, "git worktree add; cp -a", GOAL);
  const eight = await measure(3, { floor: () => byHand(8), tool: () => byTool(8) });
  report("eight isolated edits at once", eight.tool, eight.floor, "eight of those at once", GOAL);
}
