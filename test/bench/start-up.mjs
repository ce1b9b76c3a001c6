// From spawning a server to its answer to `tools/list`.
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { ENTRY, makeHome, ROOT, startBridge } from "../support/bridge.mjs";
import { makeFolder } from "../support/repo.mjs";
import { heading, interleave, report } from "./timing.mjs";

/** Only its tool list is asked for, so it starts no coding CLI. */
function installPeer(scope) {
  const folder = makeFolder(scope);
  execFileSync("npm", ["install", "--silent", "--ignore-scripts", "--prefix", folder, "codex-mcp-server"]);
  return join(folder, "node_modules", ".bin", "codex-mcp-server");
}

export async function startUp(scope, { peer, against }) {
  const home = makeHome(scope);
  const entries = {
    bridge: ENTRY,
    echo: join(ROOT, "test", "bench", "echo-server.mjs"),
    ...(against && { against }),
    ...(peer && { peer: installPeer(scope) }),
  };
  const ms = await interleave(200, async (lap) => {
    for (const [name, entry] of Object.entries(entries)) {
      const server = await lap(name, async () => {
        const started = startBridge(scope, { home, entry });
        await started.ready;
        await started.request("tools/list", {});
        return started;
      });
      server.child.kill();
      await server.exited;
    }
  });
  heading("Start-up");
  report("to tools/list", ms.bridge, ms.echo, "bare Node echo server");
  if (against) report("to tools/list", ms.bridge, ms.against, "the other release", 1);
  if (peer) report("to tools/list", ms.bridge, ms.peer, "codex-mcp-server", 0.5);
}
