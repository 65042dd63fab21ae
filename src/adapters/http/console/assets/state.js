// What views remember between drawings: answers, pages and the outcome of actions.

import { Code, hasCode } from "./api.js";

/** Tells the page of changes, without its parts having to know it. */
export const changes = new EventTarget();

export function redraw() {
  changes.dispatchEvent(new Event("draw"));
}

export function reload() {
  changes.dispatchEvent(new Event("reload"));
}

/** @param {unknown} thrown */
function asError(thrown) {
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
    if (!outcome.error || isVoid) this.value = outcome.value;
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

/** Runs the user's changes one at a time, and keeps what came of the last. */
export class Actions {
  isBusy = false;
  /** @type {string | Error} */
  outcome = "";

  /** @param {() => Promise<string>} action Gives the words for its success. */
  async run(action) {
    if (this.isBusy) return;
    this.isBusy = true;
    this.outcome = "";
    redraw();
    this.outcome = await action().catch((thrown) =>
      hasCode(thrown, Code.unavailable)
        ? new Error(`The change may or may not have been made: ${asError(thrown).message}`)
        : asError(thrown),
    );
    this.isBusy = false;
    reload();
  }
}
