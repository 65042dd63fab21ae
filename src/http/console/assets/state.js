// What views remember between drawings: answers and pages.

import { Code, hasCode } from "./api.js";

/** One refresh and a slow answer fit in this. A member that lacks a quorum takes two seconds over the overview. */
const FRESH_MS = 5_000;

/** Tells the page of changes, without its parts having to know it. */
export const changes = new EventTarget();

export function redraw() {
  changes.dispatchEvent(new Event("draw"));
}

export function reload() {
  changes.dispatchEvent(new Event("reload"));
}

/** @param {unknown} thrown */
export function asError(thrown) {
  return thrown instanceof Error ? thrown : new Error(String(thrown));
}

/**
 * The latest answer to a question that is asked again and again.
 * @template T
 */
export class Live {
  /** @type {T | undefined} */
  value;
  /** @type {Error | undefined} */
  error;
  #subject = "";
  #asked = 0;
  #answered = 0;
  /** When the value came, by both clocks: one can be set back, and the other can stop while the computer sleeps. */
  #time = { wall: 0, steady: 0 };

  /** How old the value is, if there is one. */
  get ageMs() {
    if (this.value === undefined) return undefined;
    return Math.max(Date.now() - this.#time.wall, performance.now() - this.#time.steady);
  }

  /** Whether there is a value that can no longer be taken for the present. */
  get isStale() {
    const { ageMs } = this;
    return ageMs !== undefined && (ageMs > FRESH_MS || this.error !== undefined);
  }

  get isLoading() {
    return this.#answered < this.#asked;
  }

  /**
   * Takes what a write has left. Answers that are on their way may be from before it, and are dropped.
   * @param {unknown[]} subject
   * @param {T} value
   */
  set(subject, value) {
    this.#subject = JSON.stringify(subject);
    this.#answered = this.#asked;
    this.error = undefined;
    this.#keep(value);
  }

  /** @param {T | undefined} value */
  #keep(value) {
    this.value = value;
    this.#time = { wall: Date.now(), steady: performance.now() };
  }

  /**
   * @param {unknown[]} subject What is asked about. An answer about anything else is dropped at once.
   * @param {() => Promise<T>} ask
   */
  async load(subject, ask) {
    const turn = ++this.#asked;
    if (JSON.stringify(subject) !== this.#subject) {
      this.#subject = JSON.stringify(subject);
      this.#answered = turn - 1;
      this.value = this.error = undefined;
    }
    const outcome = await ask().then(
      (value) => ({ value, error: undefined }),
      (thrown) => ({ value: undefined, error: asError(thrown) }),
    );
    if (turn <= this.#answered) return;
    this.#answered = turn;
    this.error = outcome.error;
    // Through an outage, the last answer is better than none.
    const isVoid = hasCode(outcome.error, Code.denied) || hasCode(outcome.error, Code.notFound);
    if (!outcome.error || isVoid) this.#keep(outcome.value);
    redraw();
  }
}

/** A place in a list that can only be read forwards. */
export class Pages {
  /** @type {string[]} The last item of each page before this one. */
  ends = [];
  #subject = "";

  /**
   * Where the page begins. Another subject has another list, which begins at its start.
   * @param {string} subject
   */
  after(subject) {
    if (subject !== this.#subject) this.ends = [];
    this.#subject = subject;
    return this.ends.at(-1) ?? "";
  }
}
