// A copy is no sandbox. Whatever changes in the checkout itself during an isolated run is named, in case the worker
// found its way there.

import { attempt } from "../basics/errors.mts";
import { exists, removeAll, writeWhole } from "../basics/files.mts";
import { having, mapOf, readStored, TEXT, type TypeOf } from "../basics/shapes.mts";
import { forEachGently } from "../basics/waits.mts";
import { type Git, repin } from "../git/calls.mts";
import { LONGEST_LISTING, lstat, type Path, signatureOf } from "../git/checkout-files.mts";
import { chooseIgnored } from "../git/ignored.mts";
import { fromTop, ignoredIn, type Surveyed, surveyAll } from "../git/repositories.mts";
import { type RunRecord, runPath, warnOfPaths } from "./record.mts";

/** The signature of each uncommitted or ignored file, as far as the budget for saved ignored files reaches. */
const WATCHED = having({ head: TEXT, files: mapOf(TEXT) });

const watchPath = ({ run }: RunRecord): string => runPath(run.runId, "checkout.json");

async function readWatched(all: Surveyed[]): Promise<TypeOf<typeof WATCHED>> {
  const [{ repo, found }] = all;
  const { chosen, passedOver } = await chooseIgnored(repo.root, ignoredIn(all));
  const unseen = fromTop(all, (each) => [...each.found.listed.keys(), ...new Map(each.tracked.unseen).keys()]);
  const files: [Path, string][] = [];
  await forEachGently([...unseen, ...chosen, ...passedOver], (path) => {
    const stats = attempt(() => lstat(repo.root, path));
    if (!stats?.isDirectory()) files.push([path, signatureOf(stats)]);
  });
  return { head: found.head, files: Object.fromEntries(files) };
}

export async function watchCheckout(record: RunRecord, all: Surveyed[]): Promise<void> {
  writeWhole(watchPath(record), JSON.stringify(await readWatched(all)));
}

export async function reportCheckoutWrites(record: RunRecord, checkout: Git): Promise<void> {
  if (record.late || !exists(watchPath(record))) return;
  const then = readStored(watchPath(record), WATCHED, LONGEST_LISTING);
  removeAll(watchPath(record));
  const now = await readWatched(await surveyAll(await repin(checkout)));
  const isWritten = (path: Path): boolean =>
    then.files[path] !== signatureOf(attempt(() => lstat(checkout.root, path)));
  const written = Object.keys({ ...then.files, ...now.files }).filter(isWritten);
  const names = [...(then.head === now.head ? [] : ["HEAD"]), ...written.sort()];
  const what = "Changed in the checkout itself during the run, by you or by the worker, and so not in the patch";
  warnOfPaths(record, { [what]: names });
}
