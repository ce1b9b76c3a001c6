// Which of a run's files a caller means by `paths`. A name that matches none of them is refused.

import { nameArgument, nameTool } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { invalid } from "../basics/errors.mts";
import { WINDOWS } from "../basics/runtime.mts";
import { aFew } from "../basics/values.mts";
import { ancestorsOf, type Path, showPath } from "../git/checkout-files.mts";
import { listRenames } from "./evidence.mts";
import type { RunRecord } from "./record.mts";

/** The names that stand for a file: its own as results show it, and those of its folders. */
const namesFor = (path: Path): string[] => [".", ...[...ancestorsOf(path), path].map(showPath)];

/** A folder stands for the ignored files in it only if the run changed nothing else there. */
export function selectPaths({ run }: RunRecord, ordinary: Path[], ignored: Path[], given: string[]): Set<Path> {
  if (given.length === 0 || given.includes(""))
    invalid(`${nameArgument("paths")} must name files or folders, or be left out.`);
  const slashed = WINDOWS ? given.map((name) => name.replaceAll("\\", "/")) : given;
  const names = new Set(slashed.map((name) => name.replace(/^(\.\/)+(?=.)|(?<=.)\/+$/g, "")));
  const matched = new Set(ordinary.flatMap((path) => namesFor(path).filter((name) => names.has(name))));
  const rest = new Set([...names].filter((name) => !matched.has(name) && name !== "."));
  const named = ignored.filter((path) => names.has(showPath(path)) || namesFor(path).some((name) => rest.has(name)));
  for (const name of named.flatMap(namesFor)) rest.delete(name);
  if (rest.size > 0) {
    const hint = `Give paths from the checkout's top, as ${nameTool("read_run")} lists them in the part "files".`;
    invalid(`The run changed nothing at ${aFew([...rest].map((name) => oneLine(name)))}. ${hint}`);
  }
  const isAsked = (path: Path): boolean => namesFor(path).some((name) => names.has(name));
  const renamed = otherNames(run.runId, new Set(ordinary.filter(isAsked).map(showPath)));
  return new Set([...ordinary.filter((path) => isAsked(path) || renamed.has(showPath(path))), ...named]);
}

/** Half a rename would lose the file or double it. */
const otherNames = (runId: string, asked: Set<string>): Set<string> =>
  new Set(listRenames(runId).flatMap((pair) => (pair.some((name) => asked.has(name)) ? pair : [])));
