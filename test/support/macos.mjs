// Makes a server on Linux meet the rules of macOS. On a real Mac or BSD nothing is imitated.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { ROOT } from "./bridge.mjs";
import { pathWith, writeScript } from "./checks.mjs";
import { makeFolder } from "./repo.mjs";

const TOOLS = join(ROOT, "test", "support", "macos-tools.mjs");
let adopter;

/** Orphans go to process 1, unless the tests run below a subreaper. */
function findAdopter() {
  const orphan = Number(execFileSync("/bin/sh", ["-c", "sleep 9 >/dev/null 2>&1 & echo $!"]));
  const [, parent] = /^PPid:\s+(\d+)/m.exec(fs.readFileSync(`/proc/${orphan}/status`, "utf8"));
  process.kill(orphan);
  return parent;
}

/** A Mac has no /proc. */
const preload = (hostName) => `
  import fs from "node:fs";
  import { syncBuiltinESMExports } from "node:module";
  import os from "node:os";
  Object.defineProperty(process, "platform", { value: "darwin" });
  os.hostname = () => ${JSON.stringify(hostName)};
  const { openSync } = fs;
  fs.openSync = (path, ...rest) => openSync(/^.proc./.test(path) ? "/no/proc" : path, ...rest);
  syncBuiltinESMExports();`;

/** The options of Apple's cp(1). It knows no long ones, clones with -c, and with -R follows no link. */
const CP = `flags=-P
  while getopts acfHiLnPpRvXx flag; do
    case $flag in c | X) ;; \\?) exit 64 ;; *) flags="$flags -$flag" ;; esac
  done
  shift $((OPTIND - 1))
  exec /bin/cp $flags -- "$@"`;

/** The environment for such a server. `ps`, `lsof` and `cp` are shell lines that run before those tools do. */
export function onMacOS(t, { hostName = "mac.local", ...before } = {}) {
  if (process.platform !== "linux") return {};
  adopter ??= findAdopter();
  const folder = makeFolder(t);
  for (const tool of ["ps", "lsof"]) {
    const imitation = `NODE_OPTIONS= exec '${process.execPath}' '${TOOLS}' ${tool} ${adopter} "$@"`;
    writeScript(join(folder, tool), `${before[tool] ?? ""}\n${imitation}`);
  }
  writeScript(join(folder, "cp"), `${before.cp ?? ""}\n${CP}`);
  // Through NODE_OPTIONS, so that the watchdog gets it too.
  fs.writeFileSync(join(folder, "darwin.mjs"), preload(hostName));
  return { ...pathWith(folder), NODE_OPTIONS: `--import=${JSON.stringify(join(folder, "darwin.mjs"))}` };
}
