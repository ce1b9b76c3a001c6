// Interleaved timing, and the table that reports it.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";

export async function time(action) {
  const began = performance.now();
  await action();
  return performance.now() - began;
}

export const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

/** Plays `round` once to warm up and then `rounds` times. It times its steps with `lap(name, action)`; the medians come back. */
export async function interleave(rounds, round) {
  const samples = {};
  await round((_name, action) => action(), 0);
  for (let number = 1; number <= rounds; number++) {
    const lap = async (name, action) => {
      let result;
      const ms = await time(async () => {
        result = await action();
      });
      samples[name] = [...(samples[name] ?? []), ms];
      return result;
    };
    await round(lap, number);
  }
  return Object.fromEntries(Object.entries(samples).map(([name, values]) => [name, median(values)]));
}

/** Runs a program from Node to its end, reading its output, as any bridge has to. */
export async function run(file, args, options) {
  const child = spawn(file, args, { stdio: ["ignore", "pipe", "inherit"], ...options });
  child.stdout.resume();
  const [status] = await once(child, "close");
  if (status !== 0) throw new Error(`${file} ${args.join(" ")} exited with ${status}`);
}

export function heading(title) {
  console.log(
    `\n${title.padEnd(42)}${"bridge".padStart(10)}${"floor".padStart(10)}${"ratio".padStart(8)}  floor, and goal`,
  );
}

export function report(name, value, floor, about, goal, unit = "ms") {
  const figure = (number) => (number === undefined ? "" : `${number.toFixed(1)} ${unit}`).padStart(10);
  const ratio = floor === undefined ? undefined : value / floor;
  const verdict = goal && `; goal ${goal}${ratio ? "x" : ` ${unit}`} ${(ratio ?? value) <= goal ? "met" : "MISSED"}`;
  const shown = (ratio ? `${ratio.toFixed(2)}x` : "").padStart(8);
  console.log(`  ${name.padEnd(40)}${figure(value)}${figure(floor)}${shown}  ${about}${verdict ?? ""}`);
}

/** A benchmark that timed a failure would mislead. */
export function expect(result, status) {
  if (!result.ok || (status && result.status !== status)) throw new Error(JSON.stringify(result).slice(0, 600));
  return result;
}

/** A server's peak resident size in MiB. Linux only. */
export const peakOf = ({ child }) => /VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${child.pid}/status`, "utf8"))[1] / 1024;
