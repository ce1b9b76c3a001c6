// A scripted worker: no model is involved. Its task, on stdin, is a JSON array of steps (see STEPS).
// It prints the events that the `scripted` backend in bridge.mjs maps. With `--resume ID` it continues that session.
// A task that is not a JSON array, such as a repair request, plays the steps that `{ onRepair }` left for the session.
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const resume = process.argv.indexOf("--resume");
const session = resume < 0 ? randomUUID() : process.argv[resume + 1];
const repairs = join(homedir(), `repairs-${session}.json`);
const print = (stream, text) => new Promise((resolve) => stream.write(text, resolve));
const emit = (event) => print(process.stdout, `${JSON.stringify(event)}\n`);

function inFolder(path) {
  fs.mkdirSync(dirname(path), { recursive: true });
  return path;
}

const STEPS = {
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
  answer: ({ answer, times = 1 }) => emit({ type: "answer", text: answer.repeat(times) }),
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
  onRepair: ({ onRepair }) => fs.writeFileSync(repairs, JSON.stringify(onRepair)),
  exit: ({ exit }) => process.exit(exit),
};

const chunks = [];
for await (const chunk of process.stdin) chunks.push(chunk);
const task = Buffer.concat(chunks).toString();
await emit({ type: "session", id: session });
const script = task.startsWith("[") ? task : fs.existsSync(repairs) ? fs.readFileSync(repairs, "utf8") : "[]";
for (const step of JSON.parse(script)) await STEPS[Object.keys(step)[0]](step);
