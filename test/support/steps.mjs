// The steps that both scripted workers can play. A step is an object, and its first key names what it does.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { dirname } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const print = (stream, text) => new Promise((resolve) => stream.write(text, resolve));
export const emit = (event) => print(process.stdout, `${JSON.stringify(event)}\n`);

function inFolder(path) {
  fs.mkdirSync(dirname(path), { recursive: true });
  return path;
}

export const STEPS = {
  write: ({ write, content = "from the worker\n", encoding }) => fs.writeFileSync(inFolder(write), content, encoding),
  append: ({ append, content = "from the worker\n" }) => fs.appendFileSync(inFolder(append), content),
  remove: ({ remove }) => fs.rmSync(remove, { recursive: true, force: true }),
  rename: ({ rename, to }) => fs.renameSync(rename, inFolder(to)),
  link: ({ link, to }) => fs.symlinkSync(to, inFolder(link)),
  chmod: ({ chmod, mode }) => fs.chmodSync(chmod, mode),
  git: ({ git }) => execFileSync("git", git, { stdio: ["ignore", "ignore", "inherit"] }),
  sh: ({ sh }) => execFileSync("/bin/sh", ["-c", sh], { stdio: ["ignore", "inherit", "inherit"] }),
  js: ({ js }) => import(`data:text/javascript,${encodeURIComponent(js)}`),
  emit: (step) => emit(step.emit),
  stdout: ({ stdout }) => print(process.stdout, stdout),
  stderr: ({ stderr }) => print(process.stderr, stderr),
  sleep: (step) => sleep(step.sleep),
  until: async ({ until }) => {
    while (!fs.existsSync(until)) await sleep(10);
  },
  // Announces this process in the named file, then waits to be ended.
  hang: async ({ hang }) => {
    fs.writeFileSync(`${hang}.new`, String(process.pid));
    fs.renameSync(`${hang}.new`, hang);
    await sleep(120_000);
  },
  exit: ({ exit }) => process.exit(exit),
};
