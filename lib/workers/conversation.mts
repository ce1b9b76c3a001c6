// What a dialect and the run that it serves know of each other. A dialect only turns messages into these calls, so it
// cannot start or keep a process, and only `ask` lets a command run.

import { Failure } from "../basics/errors.mts";
import { type Data, isData } from "../basics/values.mts";
import type { Backend } from "./configuration.mts";
import type { Report } from "./events.mts";
import type { Turn } from "./invocation.mts";
import type { NamedServer } from "./mcp-servers.mts";
import type { Leave } from "./permissions.mts";

/** The run's side of a conversation. */
export type Talk = {
  backend: Backend;
  turn: Turn;
  task: string;
  /** The MCP servers to give the worker, and the names of all that it may call. */
  servers: NamedServer[];
  serverNames: string[];
  report: Report;
  send(message: Data): void;
  /** Sets the live line, without logging it. */
  show(activity: string): void;
  ask(leave: Leave, withdrawn: AbortSignal): Promise<{ allowed: boolean; reason: string }>;
  /** Takes the steering messages that are waiting, which must then be sent. */
  takeMessages(): string;
  /** The worker has given its last answer, so its input is closed. */
  finish(): void;
  /** Ends the worker's tree, as a failure if there is a cause. */
  halt(cause?: Failure): void;
};

/** The worker's side. */
export type Dialect = {
  hear(message: Data): void;
  /** Steering messages are waiting. It is called until they have been taken. */
  steer(): void;
  /** A request that a worker answers, if only with an error, however busy it is. */
  ping: Data;
  /** It has had all its answers, so its exit is no failure. */
  answered(): boolean;
  /** False once the worker has said that it cannot take up its session again. */
  resumable?: boolean;
};

export const SETUP_MS = 60_000;

/** Waits for the reply to a request that prepares the work. Unlike the work, that has no cause to be slow. */
export function awaitReply<T>({ turn }: Talk, request: string, reply: Promise<T>): Promise<T> {
  const late = new Failure("worker_failed", `${turn.backend} did not answer ${request} within ${SETUP_MS / 1000} s.`);
  return new Promise((resolve, reject) => {
    const timer = setTimeout(reject, SETUP_MS, late).unref();
    reply.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

export const listIn = (value: unknown): Data[] => (Array.isArray(value) ? value.filter(isData) : []);
