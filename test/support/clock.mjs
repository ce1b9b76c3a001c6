// Preloaded into a server by makeClock: its clock runs ahead by the last number in a file, and timers follow it.
import { readFileSync } from "node:fs";

const file = new URL(import.meta.url).searchParams.get("file");
const offset = () => Number(readFileSync(file, "utf8").split("\n").at(-2));
const real = { Date, setTimeout, setInterval, clearTimeout, elapsed: performance.now.bind(performance) };

globalThis.Date = class extends real.Date {
  constructor(...args) {
    super(...(args.length > 0 ? args : [Date.now()]));
  }
  static now = () => real.Date.now() + offset();
};
performance.now = () => real.elapsed() + offset();

/** A real interval that watches the shifted clock, so that clearing and `unref` work as usual. */
function schedule(repeats, callback, ms = 0, ...args) {
  let due = performance.now() + ms;
  const check = () => {
    if (performance.now() < due) return;
    due += ms;
    if (!repeats) real.clearTimeout(timer);
    callback(...args);
  };
  const timer = real.setInterval(check, Math.min(ms, 10));
  return timer;
}
globalThis.setTimeout = (...args) => schedule(false, ...args);
globalThis.setInterval = (...args) => schedule(true, ...args);
