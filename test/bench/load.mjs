// Memory under a flood of output, the time to cancel, and the cost of stored runs. Reads /proc, so Linux only.
import { AGENT, isAlive, pidIn, startBridge } from "../support/bridge.mjs";
import { makeRepo } from "../support/repo.mjs";
import { expect, heading, interleave, peakOf, report, time } from "./timing.mjs";

const LINE = "a line of ordinary output, as a build or a test run prints it, with no secret in it";
const UPDATE = { sessionUpdate: "agent_message_chunk", content: { type: "text", text: LINE } };
const CHUNK = { jsonrpc: "2.0", method: "session/update", params: { update: UPDATE } };
const FLOODS = {
  "plain lines": ["sh", `yes '${LINE}'`],
  "one line": ["events", "(printf '{'; tr '\\0' x < /dev/zero)"],
  "long events": ["events", `yes '{"type":"activity","text":"${LINE.repeat(10)}"}'`],
  "short events": ["events", `yes '{"type":"activity","text":"Read src/index.ts"}'`],
  "a stack trace": ["events", "yes '    at main (file:///src/index.js:1:2)'"],
  "ACP messages": ["agent", `yes '${JSON.stringify(CHUNK)}'`],
};
const EVENTS = {
  command: "sh",
  buildArgs: ["-c", "<task>"],
  events: [{ when: { type: "activity" }, activity: "{text}" }],
};

async function flood(scope, repo, [backend, source], bytes) {
  const bridge = startBridge(scope, { config: { backends: { events: EVENTS, agent: AGENT } } });
  const command = `${source} | head -c ${bytes}`;
  const task = backend === "agent" ? [{ sh: `${command} | sed '$d'` }] : command;
  const ms = await time(async () =>
    expect(await bridge.delegate(repo, task, { backend, waitMs: 600_000 }), "no_changes"),
  );
  const peak = peakOf(bridge);
  await bridge.stop();
  return { ms, peak };
}

async function cancel(scope, repo) {
  const bridge = startBridge(scope);
  const other = startBridge(scope, { home: bridge.home });
  const ms = await interleave(20, async (lap, round) => {
    for (const [name, canceller] of Object.entries({ same: bridge, other })) {
      const file = repo.beside(`${name}-${round}`);
      const { runId } = await bridge.delegate(repo, `sleep 60 & echo $! > ${file}; wait`, { waitMs: 0 });
      const pid = await pidIn(file);
      expect(await lap(name, () => canceller.call("cancel_run", { runId })), "cancelled");
      if (isAlive(pid)) throw new Error("a process survived");
    }
  });
  report("cancel_run, own run", ms.same, undefined, "to an empty tree and the evidence", 100);
  report("cancel_run, another server's run", ms.other, undefined, "to an empty tree and the evidence", 100);
}

async function storedRuns(scope, repo) {
  const bridges = { 0: startBridge(scope), 100: startBridge(scope), 1000: startBridge(scope) };
  for (const [count, bridge] of Object.entries(bridges)) {
    for (let made = 0; made < count; made++) expect(await bridge.delegate(repo, "true"));
  }
  // Fresh servers, so that none is warmer than another.
  const readers = Object.entries(bridges).map(([count, { home }]) => [count, startBridge(scope, { home })]);
  const ms = await interleave(40, async (lap) => {
    for (const [count, bridge] of readers)
      expect(await lap(count, () => bridge.call("workspace_status", { workspacePath: repo.path })));
  });
  report("workspace_status, 1,000 stored runs", ms[1000], ms[0], "with none", 2);
  report("workspace_status, 1,000 stored runs", ms[1000], ms[100], "with 100", 10);
}

export async function load(scope) {
  const repo = makeRepo(scope);
  heading("Load");
  for (const [name, source] of Object.entries(FLOODS)) {
    const [small, large] = [await flood(scope, repo, source, 1e8), await flood(scope, repo, source, 1e9)];
    report(`1 GB printed as ${name}, memory`, large.peak, undefined, "peak resident size", 100, "MiB");
    report(`1 GB printed as ${name}, time`, large.ms, small.ms, "100 MB", 10);
  }
  await cancel(scope, repo);
  await storedRuns(scope, repo);
}
