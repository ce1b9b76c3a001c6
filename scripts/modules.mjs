// Reads the source as a list of modules in which each follows those it imports, and finds what breaks the layout.
import { readdirSync, readFileSync } from "node:fs";
import { posix } from "node:path";

/** Each may import only from itself and from those before it. */
export const LAYERS = [
  "lib/basics",
  "workspace-lock.mts",
  "lib/process-tree",
  "lib/git",
  "lib/workers",
  "lib/runs",
  "lib/tools",
  "lib/terminal",
  "server.mts",
];
/** Who stores a run's record: its own server, and whoever concludes it. Others go through lib/runs/record.mts. */
const RECORD_WRITERS = ["lib/runs/job.mts", "lib/runs/lifecycle.mts", "lib/runs/recovery.mts"];
const LONGEST_MODULE = 450;

export const IMPORT = /^import (?:type )?\{([^}]*)\} from "([^"]+)";\n/gm;
const DECLARATION = /^(export )?(?:async )?(?:function\*?|const|let|class|type) (\w+|\{[^}]*\})/gm;
const TEMPLATE = /= (?:String\.raw)?`\n[^`]*`/g;

const namesIn = (list) => list.match(/\w+(?=\s*(,|\}|=|$))/g)?.filter((name) => !/^\d/.test(name)) ?? [];
export const layerOf = (path) => LAYERS.findIndex((layer) => path.startsWith(layer));

function readModule(root, path) {
  const text = readFileSync(`${root}/${path}`, "utf8");
  const imports = [...text.matchAll(IMPORT)].map(([line, list, from]) => ({
    from: from.startsWith(".") ? posix.join(posix.dirname(path), from) : from,
    names: namesIn(list),
    typesOnly: line.startsWith("import type"),
  }));
  const declared = [...text.replace(TEMPLATE, "").matchAll(DECLARATION)].flatMap(([, exported, list]) =>
    namesIn(list).map((name) => ({ name, exported })),
  );
  return { path, text, imports, declared };
}

function findFaults({ path, text, imports, declared }, modules) {
  const faults = [];
  for (const { from, names, typesOnly } of imports) {
    const isOurs = modules.some((other) => other.path === from);
    const isAllowed = from.startsWith("node:") && typesOnly;
    if (!isOurs && !isAllowed) faults.push(`imports ${from}; Node's modules come from lib/basics/runtime.mts`);
    if (layerOf(from) > layerOf(path)) faults.push(`imports ${from}, which is in a later layer`);
    if (names.includes("saveRecord") && !RECORD_WRITERS.includes(path)) faults.push("may not import saveRecord");
  }
  const used = modules.flatMap((other) => other.imports.flatMap(({ from, names }) => (from === path ? names : [])));
  for (const { name, exported } of declared) {
    const first = modules.find((other) => other.declared.some((each) => each.name === name));
    if (exported && !used.includes(name)) faults.push(`exports ${name}, which no module imports`);
    if (first.path !== path) faults.push(`declares ${name}, as ${first.path} does`);
  }
  if (!/^(\/\/ |#!)/.test(text)) faults.push("does not open with its guarantee");
  if (/[^\n -~]/.test(text)) faults.push("is not ASCII, which would hide look-alikes and slow every start");
  if (text.split("\n").length > LONGEST_MODULE) faults.push(`has over ${LONGEST_MODULE} lines`);
  return faults.map((fault) => `${path} ${fault}.`);
}

export function readModules(root) {
  const list = (folder) => readdirSync(`${root}/${folder}`).map((name) => `${folder}/${name}`);
  const paths = LAYERS.flatMap((layer) => (layer.endsWith(".mts") ? layer : list(layer).sort()));
  const all = paths.map((path) => readModule(root, path));
  const faults = all.flatMap((module) => findFaults(module, all));
  const modules = [];
  const place = (module, importers) => {
    if (!module || modules.includes(module)) return;
    const chain = [...importers, module.path];
    if (importers.includes(module.path)) return void faults.push(`Imports go in a circle: ${chain.join(" > ")}.`);
    for (const { from } of module.imports) place(all[paths.indexOf(from)], chain);
    modules.push(module);
  };
  for (const module of all) place(module, []);
  return { modules, faults };
}
