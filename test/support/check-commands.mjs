// Workspaces that have a check configured.
import { startBridge } from "./bridge.mjs";
import { nodeCommand } from "./checkout.mjs";
import { makeRepo } from "./repo.mjs";

export const NEEDS_FIX = `
  if (fs.existsSync("fixed.txt")) console.log("all is well");
  else { console.error("fixed.txt is missing"); process.exit(3); }`;

export const LITTERS = 'fs.appendFileSync("coverage.txt", "x"); fs.appendFileSync("stamp.txt", "x");';

/** A repository whose check runs `code`, and a server that knows it. `code` may be a function of the repository. */
export function withCheck(t, code, backends) {
  const repo = makeRepo(t, { "sub/a.txt": "a\n", "stamp.txt": "", ".gitignore": "*.log\n" });
  const command = nodeCommand(repo, "check", typeof code === "function" ? code(repo) : code);
  const bridge = startBridge(t, { config: { backends, workspaces: { [repo.path]: { check: command } } } });
  const delegate = (steps, args) => bridge.delegate(repo, steps, { check: true, waitMs: 120_000, ...args });
  return { repo, bridge, command, delegate };
}
