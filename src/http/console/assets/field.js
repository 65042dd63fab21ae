// A field for bytes, which are typed as text or as hex.

import { fromHex, fromText, toHex, toText } from "./bytes.js";
import { focus, h } from "./dom.js";
import { redraw } from "./state.js";
import { spellOut } from "./unicode.js";
import { button, hint, problem } from "./widgets.js";

let generations = 0;

export class BytesField {
  #text = "";
  #isHex = false;
  /** Changing it makes a new element, which is the only way to replace what was typed. */
  #generation = 0;
  /** @type {Error | undefined} */
  #error;

  /**
   * @param {string} id
   * @param {string} label
   * @param {string} bytes
   */
  constructor(id, label, bytes, multiline = false) {
    this.id = id;
    this.label = label;
    this.multiline = multiline;
    /** What it holds while nothing is unsaved. */
    this.original = bytes;
    this.#show(bytes, false);
  }

  get isChanged() {
    return !this.holds(this.original);
  }

  /** @param {string} bytes */
  holds(bytes) {
    return this.#parsed() === bytes;
  }

  #parsed() {
    return this.#isHex ? fromHex(this.#text) : fromText(this.#text);
  }

  /** @param {Event} event */
  #onInput(event) {
    this.#text = /** @type {HTMLInputElement} */ (event.currentTarget).value;
    if (!this.#error) return;
    this.#error = undefined;
    redraw();
  }

  /** @returns {string | null} Null if it is bad hex, which the field then says. */
  read() {
    const bytes = this.#parsed();
    this.#error = bytes === null ? new Error("Hex takes pairs of the digits 0 to 9 and a to f.") : undefined;
    redraw();
    return bytes;
  }

  /**
   * @param {string} bytes
   * @param {boolean} wantsHex
   */
  #show(bytes, wantsHex) {
    const text = wantsHex ? null : toText(bytes, this.multiline);
    this.#isHex = text === null;
    this.#text = text ?? toHex(bytes, " ");
    this.#generation = ++generations;
  }

  #toggle() {
    const bytes = this.read();
    if (bytes === null) return;
    const wasHex = this.#isHex;
    this.#show(bytes, !wasHex);
    if (wasHex && this.#isHex) this.#error = new Error("These bytes are not printable text.");
    redraw();
    focus(`#${this.id}`);
  }

  render() {
    const input = h(this.multiline ? "textarea" : "input", {
      key: this.#generation,
      id: this.id,
      value: this.#text,
      spellcheck: "false",
      autocomplete: "off",
      autocapitalize: "off",
      oninput: (event) => this.#onInput(event),
    });
    const toggle = button("Hex", () => this.#toggle(), {
      id: `${this.id}-hex`,
      "aria-pressed": String(this.#isHex),
      "aria-label": `${this.label} as hex`,
    });
    const unseen =
      spellOut(this.#text) !== this.#text && hint("It has characters that cannot be seen. Hex shows them.");
    const label = h("label", { for: this.id }, this.label);
    return h("div", { class: "field" }, label, input, toggle, problem(this.#error), unseen);
  }
}
