// The end of what a service's instances print, followed while it is open.

/** @import { Service } from "./types.js" */
import { followLogs } from "./api.js";
import { h } from "./dom.js";
import { redraw } from "./state.js";
import { card, hint, problem } from "./widgets.js";

const TAIL_CHARACTERS = 32_768;

export class Logs {
  isOpen = false;
  #name = "";
  /** @type {Map<string, {text: string, problem?: string}>} */
  #tails = new Map();
  /** @type {Error | undefined} */
  #error;
  /** @type {{placements: string, stop: AbortController} | undefined} */
  #stream;
  #frame = 0;

  /** @param {string} name */
  choose(name) {
    if (name !== this.#name && this.isOpen) this.toggle();
    this.#name = name;
  }

  toggle() {
    this.pause();
    this.isOpen = !this.isOpen;
    this.#tails = new Map();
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
    if (!this.isOpen || service?.name !== this.#name || document.hidden) return;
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
    const sorted = [...this.#tails].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    const tails = sorted.map(([title, tail]) =>
      h(
        "div",
        { key: title, class: "stack" },
        h("h3", {}, title),
        tail.problem && problem(new Error(tail.problem)),
        tail.text && h("div", { class: "log", tabindex: 0 }, h("pre", {}, tail.text.replaceAll("\r\n", "\n"))),
      ),
    );
    return card("logs", "Logs", [], problem(this.#error), tails.length ? tails : hint("Nothing has been printed yet."));
  }
}
