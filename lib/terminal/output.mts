// Lays out the tools' results for a person. Nothing that a worker wrote can drive the terminal.

import { commandFor } from "../basics/advice.mts";
import { escapeCharacter, UNSAFE } from "../basics/budget.mts";
import { attempt } from "../basics/errors.mts";
import { NAME, require } from "../basics/runtime.mts";
import { type Data, type Dictionary, plural, unique } from "../basics/values.mts";
import type { Commit } from "../git/commits.mts";
import type { FileChange } from "../git/patch.mts";
import type { Call } from "../runs/lifecycle.mts";
import { type Run, readRecord } from "../runs/record.mts";
import type { Listing } from "../tools/listing.mts";
import { listNextSteps } from "../tools/results.mts";
import { READ_ONLY } from "../workers/configuration.mts";

const NARROWEST_COLUMN = 16;
const COLOURS = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33, cyan: 36 };
type Colour = keyof typeof COLOURS | undefined;
type ShownRun = Run & {
  changes: { state: string } | null;
  durationMs: number;
  activity?: { text: string };
  task?: string;
};
type ShownBackend = {
  name: string;
  available: boolean;
  version: string;
  error: string;
  modes: Dictionary;
  experimental: boolean;
};

const printable = (value: string): string =>
  value
    .replace(/\r(?=\n|$)/g, "")
    .replace(/[^\P{Cc}\n\t]/gu, escapeCharacter)
    .replace(UNSAFE, escapeCharacter);
const cell = (value: unknown): string => printable(String(value ?? "")).replace(/[\n\t]/g, escapeCharacter);
const withoutColours = (text: string): string => require("node:util").stripVTControlCharacters(text);

/** Breaks lines between words, but not inside quotes, so that a command or a setting can be copied whole. */
export function wrap(text: string, width: number): string[] {
  return text.split("\n").flatMap((line) => {
    const [first = "", ...words] = line.match(/ *(?:"[^"]*"|[^ ])+/g) ?? [];
    const lines = [first];
    for (const word of words) {
      if (lines[lines.length - 1].length + word.length <= width) lines[lines.length - 1] += word;
      else lines.push(word.trimStart());
    }
    return lines;
  });
}

export const showProse = (text: string, stream: NodeJS.WriteStream = process.stdout): string =>
  stream.columns ? wrap(printable(text), stream.columns).join("\n") : printable(text);

type Troubles = { warnings?: string[]; denials?: string[]; error?: string } & Data;

function showTroubles({ warnings = [], denials = [], error }: Troubles, prefix = ""): string[] {
  const others = denials.flatMap((denial) => (error?.includes(denial) ? [] : `Denied: ${denial}`));
  const lines = [...others, ...warnings].map((warning) => paint("yellow", showProse(prefix + warning)));
  return error ? [...lines, paint("red", showProse(prefix + error))] : lines;
}

export function paint(colour: Colour, value: string, stream: NodeJS.WriteStream = process.stdout): string {
  const wanted = colour && value && stream.isTTY && !process.env.NO_COLOR && process.env.TERM !== "dumb";
  return wanted ? `\x1b[${COLOURS[colour]}m${value}\x1b[0m` : value;
}

function colourOf(word: string): Colour {
  if (/^(succeeded|passed|yes|added)$/.test(word)) return "green";
  if (/^(failed|timed_out|no|deleted)$/.test(word)) return "red";
  return /^(queued|running|cancelled|interrupted|no_changes)$/.test(word) ? "yellow" : undefined;
}

function showDuration(ms: number): string {
  const seconds = String(Math.floor(ms / 1000) % 60).padStart(2, "0");
  return ms < 60_000 ? `${(ms / 1000).toFixed(1)}s` : `${Math.floor(ms / 60_000)}m${seconds}s`;
}

/** Aligned columns under a heading, less the empty ones. To fit a terminal, `spare` ones go and the last is cut. */
function showTable(body: Data[], spare: string[] = []): string[] {
  if (body.length === 0) return [];
  const names = Object.keys(body[0]).filter((name) => body.some((row) => cell(row[name]) !== ""));
  const rows = [names.map((name) => name.toUpperCase()), ...body.map((row) => names.map((name) => cell(row[name])))];
  const widths = names.map((_name, column) => Math.max(...rows.map((row) => row[column].length)) + 2);
  const taken = widths.slice(0, -1).reduce((sum, width) => sum + width, 0);
  const room = (process.stdout.columns || Infinity) - taken;
  if (room < Math.min(widths[names.length - 1] - 2, NARROWEST_COLUMN) && spare.length > 0) {
    const narrower = body.map((row) => ({ ...row, [spare[0]]: "" }));
    return showTable(narrower, spare.slice(1));
  }
  const shorten = (value: string): string =>
    value.length <= Math.max(room, 8) ? value : room < 8 ? "" : `${value.slice(0, room - 3)}...`;
  return rows.map((row, at) => {
    const cells = row.map((value, column) => {
      const shown = column === names.length - 1 ? shorten(value) : value;
      return paint(at === 0 ? "bold" : colourOf(value), shown) + " ".repeat(widths[column] - value.length);
    });
    return cells.join("").trimEnd();
  });
}

function showRows(runs: ShownRun[]): string[] {
  const rows = runs.map(({ runId, backend, status, changes, check, durationMs, usage, activity, task, code }) => ({
    run: runId,
    backend,
    status,
    files: changes?.fileCount || "",
    lines: changes?.fileCount ? `+${changes.added} -${changes.deleted}` : "",
    check: check && (check.passed ? "passed" : "failed"),
    state: changes?.fileCount ? changes.state : "",
    time: showDuration(durationMs),
    cost: showCost(usage?.costUsd),
    note: [activity?.text, task].filter(Boolean).join(" | ") || (code === status ? "" : code),
  }));
  return runs.length > 0 ? showTable(rows, ["time", "files", "lines", "cost", "check"]) : ["No runs."];
}

const showCost = (dollars?: number): string => (dollars === undefined ? "" : `$${dollars.toFixed(4)}`);

export function showListing(result: Data): string[] {
  const { runs, runCount, liveCount, undecidedCount, costUsd } = result as Listing;
  const totals = [
    plural(runCount, "run"),
    liveCount && `${liveCount} live`,
    undecidedCount && `${undecidedCount} undecided`,
  ];
  const cost = costUsd > 0 && `${showCost(costUsd)} in all`;
  const more = runCount > runs.length ? ` --all lists the other ${runCount - runs.length}.` : "";
  const summary = `${[...totals, cost].filter(Boolean).join(", ")}.${more}`;
  return [...showRows(runs as ShownRun[]), ...(runCount > 0 ? ["", summary] : [])];
}

const showCommits = (commits: Commit[]): string[] =>
  showTable(commits.map(({ id, subject }) => ({ commit: id.slice(0, 10), subject })));

function showFiles(files: FileChange[]): string[] {
  const rows = files.map(({ status, added, deleted, path, from, by }) => ({
    change: status,
    by,
    lines: added === null ? "" : `+${added} -${deleted}`,
    file: from ? `${from} -> ${path}` : path,
  }));
  return showTable(rows);
}

function showNextCommands({ runId }: ShownRun): string[] {
  const steps = attempt(() => listNextSteps(readRecord(runId))) ?? [];
  return steps.flatMap(({ tool, words }) => (words ? paint("dim", `${commandFor(tool)} ${words}`) : []));
}

const showCut = ({ runId, truncated }: ShownRun, field: string, part: string): string[] =>
  truncated.includes(field) ? [paint("dim", `(cut; see ${commandFor("read_run")} ${runId} --part ${part})`)] : [];
const showAnswer = (run: ShownRun): string[] =>
  run.answer.trim() ? [showProse(run.answer.trim()), ...showCut(run, "answer", "answer")] : [];
const joinBlocks = (blocks: string[][]): string[] =>
  blocks.flatMap((block) => (block.length > 0 ? ["", ...block] : [])).slice(1);

function showRun(run: ShownRun): string[] {
  const { changes, check, commits } = run;
  const blocks = [
    showRows([run]),
    showAnswer(run),
    [...showFiles(changes?.files ?? []), ...showCut(run, "changes.files", "files")],
    showCommits(commits?.created ?? []),
    check && !check.passed
      ? [printable(withoutColours(check.outputTail).trim()), ...showCut(run, "check.outputTail", "check")]
      : [],
    showTroubles(run),
    showNextCommands(run),
  ];
  return joinBlocks(blocks);
}

export function showRuns(result: Data): string[] {
  const runs = (result.runs ?? [result]) as ShownRun[];
  if (runs.length < 2) return runs.length > 0 ? showRun(runs[0]) : ["No run is live."];
  const troubles = runs.flatMap((run) => showTroubles(run, `${run.backend}: `));
  const reviews = runs.filter(({ mode, answer }) => mode === READ_ONLY && answer.trim());
  const answers = reviews.map((run) => [paint("bold", `---- ${run.backend} ----`), ...showAnswer(run)]);
  const commands = reviews.length < runs.length ? [paint("dim", `${NAME} watch|diff|apply|discard RUN`)] : [];
  return joinBlocks([showRows(runs), troubles, ...answers, commands]);
}

export const showSteered = (result: Data): string[] => [
  "The worker will be given the message.",
  ...showNextCommands(result as ShownRun),
];

type ShownDecision = {
  runId: string;
  state: string;
  files: string[];
  fileCount: number;
  branch?: string;
  commits?: Commit[];
};

export function showDecision(result: Data): string[] {
  const { runId, state, files, fileCount, branch, commits = [] } = result as ShownDecision;
  const outcome = branch
    ? `is on the new branch ${cell(branch)}`
    : `is ${state === "partial" ? "partly applied" : state}`;
  const heading = `Run ${runId} ${outcome}${fileCount > 0 ? `: ${plural(fileCount, "file")} changed` : ""}.`;
  const rest = fileCount > files.length ? [`and ${fileCount - files.length} more`] : [];
  return [
    heading,
    ...[...files, ...rest].map((file) => `  ${cell(file)}`),
    ...showCommits(commits),
    ...showTroubles(result),
  ];
}

export function showBackends(result: Data): string[] {
  const backends = result.backends as ShownBackend[];
  const rows = backends.map(({ name, available, version, error, modes, experimental }) => ({
    backend: name,
    ready: available ? "yes" : "no",
    modes: Object.keys(modes).join(", ") + (experimental ? " (experimental)" : ""),
    version: version ?? error.split(". ")[0],
  }));
  if (backends.length !== 1) return showTable(rows);
  const [{ error, modes }] = backends;
  const details = [error, ...Object.entries(modes).map((mode) => mode.join(": "))];
  return [...showTable(rows), ...details.filter(Boolean).map((line) => showProse(line))];
}

export function showUnlocked({ cleared }: Data): string[] {
  const lines = (cleared as string[]).map((holder) => `Cleared the lock of ${cell(holder)}.`);
  return [...lines, "The checkout is not locked."];
}

export function showPart({ text: content, part }: Data): string[] {
  const colours: Record<string, Colour> = { "+": "green", "-": "red", "@": "cyan" };
  const colour = (line: string): Colour => (/^(diff|---|\+\+\+) /.test(line) ? "bold" : colours[line[0]]);
  const lines = content ? printable(String(content)).replace(/\n$/, "").split("\n") : [];
  return part === "patch" ? lines.map((line) => paint(colour(line), line)) : lines;
}

/** Prints each new line of activity to stderr, after the time since the command began. */
export function showProgress(isHeld: () => boolean): Call["progress"] {
  const began = Date.now();
  let shown: string[] = [];
  return (latest) => {
    if (isHeld()) return;
    const time = paint("dim", showDuration(Date.now() - began).padStart(6), process.stderr);
    const lines = unique(latest.split("\n"));
    for (const line of lines) if (!shown.includes(line)) process.stderr.write(`${time}  ${cell(line)}\n`);
    shown = lines;
  };
}
