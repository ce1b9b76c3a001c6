// Scratch folders and real Git repositories. `t` is a test context, or anything with `after(cleanUp)`.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";

const cleanUps = new WeakMap();

/** Like `t.after`, but last in, first out: a server stops before its folders go. */
export function defer(t, cleanUp) {
  if (!cleanUps.has(t)) {
    cleanUps.set(t, []);
    t.after(async () => {
      const errors = [];
      for (const step of cleanUps.get(t).reverse()) await (async () => step())().catch((error) => errors.push(error));
      if (errors.length > 0) throw errors[0];
    });
  }
  cleanUps.get(t).push(cleanUp);
}

/** On Windows every home, checkout and TEMP has a name that is not ASCII, as many users' do. */
const FOLDER_PREFIX = process.platform === "win32" ? "bridge-用户é-" : "bridge-test-";

export function makeFolder(t) {
  const path = fs.realpathSync.native(fs.mkdtempSync(join(tmpdir(), FOLDER_PREFIX)));
  defer(t, () => fs.rmSync(path, { recursive: true, force: true, maxRetries: 10 }));
  return path;
}

/** The machine's environment without its Git settings or the bridge's own, with `home` as the home folder. */
export function cleanEnvironment(home) {
  const kept = Object.entries(process.env).filter(([name]) => !/^(GIT_|CLI_AGENT_BRIDGE_|XDG_|NODE_TEST_)/i.test(name));
  const temporary = process.platform === "win32" && { TEMP: home, TMP: home };
  return { ...Object.fromEntries(kept), ...temporary, HOME: home, USERPROFILE: home, GIT_CONFIG_NOSYSTEM: "1" };
}

/** A repository on branch `main` with `files` committed. `files: null` leaves HEAD unborn. */
export function makeRepo(t, files = { "base.txt": "base\n" }, { init = [], config = {} } = {}) {
  const outside = makeFolder(t);
  const path = join(outside, "repo");
  const env = cleanEnvironment(outside);
  const repo = {
    path,
    /** A path beside the repository, for flags and other files that are not part of it. */
    beside: (name) => join(outside, name),
    git: (...args) =>
      execFileSync("git", args, { cwd: path, env, encoding: "utf8", stdio: "pipe", maxBuffer: 2 ** 30 }),
    read: (name) => fs.readFileSync(join(path, name), "utf8"),
    has: (name) => fs.lstatSync(join(path, name), { throwIfNoEntry: false }) !== undefined,
    write(name, content) {
      fs.mkdirSync(dirname(join(path, name)), { recursive: true });
      fs.writeFileSync(join(path, name), content);
    },
    commit(message = "commit") {
      repo.git("add", "-A");
      repo.git("commit", "-q", "--allow-empty", "-m", message);
    },
  };
  fs.mkdirSync(path);
  repo.git("init", "-q", "-b", "main", ...init);
  fs.appendFileSync(
    join(path, ".git", "config"),
    "[user]\nname = test\nemail = test@example.invalid\n[gc]\nauto = 0\n",
  );
  for (const [key, value] of Object.entries(config)) repo.git("config", key, value);
  for (const [name, content] of Object.entries(files ?? {})) repo.write(name, content);
  if (files) repo.commit("base");
  return repo;
}
