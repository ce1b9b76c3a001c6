// Any wait can be given a deadline or be aborted, and the first cause wins.

import type { Failure } from "./errors.mts";
import { require } from "./runtime.mts";

export const NEVER = new AbortController().signal;
export const sleep = (ms: number): Promise<void> => new Promise((resolve) => setTimeout(resolve, ms));

export function newController(): AbortController {
  const controller = new AbortController();
  require("node:events").setMaxListeners(0, controller.signal); // Side-by-side steps share one signal.
  return controller;
}

/** Stops waiting for `work` when the signal aborts. The work itself goes on. */
export function abortable<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  if (signal === NEVER) return work;
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal.reason);
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

type Abortable<T> = (signal: AbortSignal) => Promise<T>;

/** Gives `work` a signal that follows `parent`, and also aborts with `late` after `ms`. */
export async function withDeadline<T>(parent: AbortSignal, ms: number, late: Failure, work: Abortable<T>): Promise<T> {
  parent.throwIfAborted();
  const clock = newController();
  const follow = (): void => clock.abort(parent.reason);
  const timer = setTimeout(() => clock.abort(late), ms);
  if (parent !== NEVER) parent.addEventListener("abort", follow);
  try {
    return await work(clock.signal);
  } finally {
    clearTimeout(timer);
    parent.removeEventListener("abort", follow);
  }
}

/** For clean-up: `work` outlives `stop`, but by no more than `ms`. */
export async function withGrace<T>(stop: AbortSignal, ms: number, late: Failure, work: Abortable<T>): Promise<T> {
  const clock = newController();
  const running = work(clock.signal);
  await abortable(running, stop).catch(() => atMost(ms, running));
  clock.abort(late);
  return running;
}

/** Waits for `event`, but no longer than `ms`. */
export function atMost(ms: number, event: Promise<unknown>): Promise<unknown> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(resolve, ms);
    event.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** Like `Promise.all`, but a failure is thrown only once all have settled. */
export async function together<T extends unknown[]>(...work: { [K in keyof T]: T[K] | Promise<T[K]> }): Promise<T> {
  await Promise.allSettled(work);
  return Promise.all(work) as Promise<T>;
}

/** Synchronous file calls are several times faster than asynchronous ones. This keeps a long series from blocking. */
export async function forEachGently<T>(items: Iterable<T>, visit: (item: T) => void): Promise<void> {
  let since = Date.now();
  for (const item of items) {
    visit(item);
    if (Date.now() - since < 20) continue;
    await new Promise(setImmediate);
    since = Date.now();
  }
}
