// Every error that reaches a caller has a stable code.

import { fs, NAME } from "./runtime.mts";
import type { Data } from "./values.mts";

export class Failure extends Error {
  code: string;
  details: Data;
  constructor(code: string, message: string, details: Data = {}) {
    super(message);
    this.code = code;
    this.details = details;
  }
}

export function refuse(code: string, message: string, details?: Data): never {
  throw new Failure(code, message, details);
}

export function invalid(message: string): never {
  refuse("invalid_argument", message);
}

export const codeOf = (error: unknown): string | undefined => (error as NodeJS.ErrnoException | undefined)?.code;
export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

export function asFailure(error: unknown): Failure {
  if (error instanceof Failure) return error;
  if (!/ENOSPC|EDQUOT/.test(codeOf(error) ?? "")) return new Failure("system_error", messageOf(error));
  return new Failure("disk_full", `${messageOf(error)}. Free some space and try again.`);
}

/** Kinds only: a message could hold a task, a path or a secret. */
export function diagnose(where: string, error: unknown): void {
  attempt(() => fs.writeSync(2, `${NAME}: ${where} failed (${codeOf(error) ?? (error as Error)?.name})\n`));
}

/** For steps whose failure changes nothing that the caller relies on. */
export function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}

export const succeeds = (action: () => unknown): boolean => attempt(() => [action()]) !== undefined;
