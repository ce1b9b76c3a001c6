// Installs the real CLIs and MCP clients, then runs this folder's tests where only loopback exists. Linux only.
// Arguments go to `node --test`: npm run test:interop -- --test-name-pattern=codex workers.test.mjs
import { spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

const HERE = fileURLToPath(new URL(".", import.meta.url));
const PACKAGES = [HERE, join(HERE, "dsh"), join(HERE, "acp"), join(HERE, "project")];
// These put a native binary in place, and may run it, so they run offline too.
const INSTALL_SCRIPTS = ["@anthropic-ai/claude-code/install.cjs", "opencode-ai/postinstall.mjs"];

function run(command, args, options) {
  const { status, error } = spawnSync(command, args, { cwd: HERE, stdio: "inherit", ...options });
  if (status !== 0) throw new Error(`${command} failed: ${error?.message ?? `exit status ${status}`}`);
}

/** Runs Node in a new network namespace, with an environment built from nothing. */
function runOffline(scratch, args) {
  const bins = PACKAGES.map((folder) => join(folder, "node_modules", ".bin"));
  const PATH = [...bins, dirname(process.execPath), "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"];
  const { BRIDGE_ENTRY } = process.env;
  const env = { PATH: PATH.join(delimiter), HOME: scratch, TMPDIR: scratch, LANG: "C.UTF-8", BRIDGE_ENTRY };
  // The user keeps their own id, after which Codex names a folder in /tmp, and has capabilities only to raise loopback.
  const script = 'ip link set lo up && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"';
  const inside = ["sh", "-c", script, "sh", process.execPath, ...args];
  run("unshare", ["--map-current-user", "--keep-caps", "--net", ...inside], { env });
}

function install(scratch, folder) {
  const stamp = join(folder, "node_modules", ".installed");
  const lock = fs.readFileSync(join(folder, "package-lock.json"), "utf8");
  if (fs.existsSync(stamp) && fs.readFileSync(stamp, "utf8") === lock) return;
  run("npm", ["ci", "--ignore-scripts", "--no-audit", "--no-fund"], { cwd: folder });
  if (folder === HERE) for (const script of INSTALL_SCRIPTS) runOffline(scratch, [join("node_modules", script)]);
  fs.writeFileSync(stamp, lock);
}

if (process.platform !== "linux") {
  console.error("The interop suite needs Linux, with util-linux and iproute2.");
  process.exit(1);
}
// Not /tmp: Codex's sandbox can always write there.
const scratch = fs.mkdtempSync("/var/tmp/bridge-interop-");
try {
  for (const folder of PACKAGES) install(scratch, folder);
  const chosen = process.argv.slice(2);
  const files = chosen.some((arg) => arg.endsWith(".mjs")) ? [] : ["*.test.mjs"];
  const options = ["--test-reporter=spec", "--test-timeout=1800000", "--test-concurrency=2"];
  runOffline(scratch, ["--test", ...options, ...chosen, ...files]);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  fs.rmSync(scratch, { recursive: true, force: true, maxRetries: 10 });
}
