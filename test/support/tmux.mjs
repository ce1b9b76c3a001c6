// A person's terminal: a command in a tmux server of its own.
import { execFileSync, spawnSync } from "node:child_process";
import { join } from "node:path";
import { eventually } from "./bridge.mjs";
import { defer, makeFolder } from "./repo.mjs";

export const NEEDS_TMUX = { skip: spawnSync("tmux", ["-V"]).status !== 0 && "needs tmux" };

/** Runs `words` in a window of 80 columns, which stays open when they end. */
export function openTerminal(t, words, { cwd, env }) {
  const socket = join(makeFolder(t), "s");
  const tmux = (...args) =>
    execFileSync("tmux", ["-u", "-f", "/dev/null", "-S", socket, ...args], { cwd, env, encoding: "utf8" });
  const staying = ["sh", "-c", 'trap : INT; "$@"; echo "[exit $?]"; read -r line', "sh", ...words];
  tmux("new-session", "-d", "-x", "80", "-y", "50", ...staying);
  defer(t, () => tmux("kill-server"));
  const screen = () => tmux("capture-pane", "-p", "-J").trimEnd();
  return {
    screen,
    press: (...keys) => tmux("send-keys", ...keys),
    /** Waits until the screen matches, and returns it. */
    shows: (pattern) =>
      eventually(() => pattern.test(screen()) && screen()).catch(() => {
        throw new Error(`${pattern} never appeared on:\n${screen()}`);
      }),
  };
}
