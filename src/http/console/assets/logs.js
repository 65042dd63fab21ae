// The end of what a service's instances print, followed while it is open.

/** @import { Service } from "./types.js" */
import { followLogs } from "./api.js";
import { h } from "./dom.js";
import { redraw } from "./state.js";
import { badge, card, hint, problem } from "./widgets.js";

const TAIL_CHARACTERS = 32_768;

/** @typedef {{text: string, problem?: string}} Tail */

export class Logs {
  isOpen = false;
  #name;
  /** @type {Map<string, Tail>} */
  #tails = new Map();
  /** @type {[string, Tail][]} What is on the page. It stays as it is while the user reads or selects it. */
  #shown = [];
  /** @type {Error | undefined} */
  #error;
  /** @type {{placements: string, stop: AbortController} | undefined} */
  #stream;
  #frame = 0;

  /** @param {string} name */
  constructor(name) {
    this.#name = name;
  }

  close() {
    if (this.isOpen) this.toggle();
  }

  toggle() {
    this.pause();
    this.isOpen = !this.isOpen;
    this.#tails = new Map();
    this.#shown = [];
    this.#error = undefined;
  }

  pause() {
    this.#stream?.stop.abort();
    this.#stream = undefined;
  }

  /**
   * A stream covers the instances that there were when it began, so it begins again when they change.
   * @param {Service | undefined} service
   */
  follow(service) {
    if (!this.isOpen || !service || document.hidden) return;
    const placements = JSON.stringify(service.instances?.map(({ id, host }) => [id, host]) ?? []);
    if (this.#stream?.placements === placements) return;
    this.pause();
    this.#stream = { placements, stop: new AbortController() };
    void this.#read(this.#stream.stop.signal);
  }

  /** @param {AbortSignal} signal */
  async #read(signal) {
    const tails = new Map();
    try {
      for await (const piece of followLogs(this.#name, signal)) {
        if (signal.aborted) return;
        const title = `Instance ${piece.instance ?? 0}${piece.host ? ` on ${piece.host}` : ""}`;
        const text = ((tails.get(title)?.text ?? "") + (piece.text ?? "")).slice(-TAIL_CHARACTERS);
        this.#tails = tails.set(title, { text, problem: piece.problem });
        this.#error = undefined;
        cancelAnimationFrame(this.#frame);
        this.#frame = requestAnimationFrame(redraw);
      }
    } catch (error) {
      if (!signal.aborted) this.#error = /** @type {Error} */ (error);
    }
    if (!signal.aborted) this.pause();
    redraw();
  }

  render() {
    if (!this.isOpen) return null;
    const isHeld = isBeingRead();
    if (!isHeld) this.#shown = [...this.#tails].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    const tails = this.#shown.map(([title, tail]) =>
      h(
        "div",
        { key: title, class: "stack" },
        h("h3", {}, title),
        tail.problem && problem(new Error(tail.problem)),
        tail.text && h("div", { class: "log", tabindex: 0 }, h("pre", {}, tail.text.replaceAll("\r\n", "\n"))),
      ),
    );
    const held = isHeld && badge("Paused while you select or scroll back");
    return card(
      "logs",
      "Logs",
      [held],
      problem(this.#error),
      tails.length ? tails : hint("No output has arrived yet."),
    );
  }
}

/** Whether a log is pressed, scrolled back, or has a part of the selection. */
function isBeingRead() {
  const selection = getSelection();
  const range = selection?.rangeCount && !selection.isCollapsed ? selection.getRangeAt(0) : undefined;
  // In a reversed column, the end is at zero.
  return [...document.querySelectorAll("#logs .log")].some(
    (log) => log.matches(":active") || log.scrollTop < -1 || range?.intersectsNode(log),
  );
}
