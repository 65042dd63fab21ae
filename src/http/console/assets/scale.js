// The form that sets the number of a service's instances.

import { h, submitted } from "./dom.js";
import { redraw } from "./state.js";
import { problem } from "./widgets.js";

/** Only digits: "+1" looks like a step but would be read as 1, and a field of numbers also takes "1e3". */
const COUNT = /^\d{1,9}$/;

export class ScaleForm {
  /** @type {Error | undefined} */
  #error;

  /** @param {(count: number) => Promise<boolean>} scale Tells whether the user went through with it. */
  constructor(scale) {
    this.scale = scale;
  }

  /** @param {Event} event */
  async #submit(event) {
    const form = /** @type {HTMLFormElement} */ (event.currentTarget);
    const typed = submitted(event, "instances").trim();
    const isCount = COUNT.test(typed);
    this.#setError(isCount ? undefined : new Error("Give the number of instances to have in all, in digits only."));
    if (isCount && (await this.scale(Number(typed)))) form.reset();
  }

  /** @param {Error | undefined} error */
  #setError(error) {
    this.#error = error;
    redraw();
  }

  /** @param {number | undefined} wanted */
  render(wanted) {
    const input = h("input", {
      id: "instances",
      name: "instances",
      inputmode: "numeric",
      autocomplete: "off",
      placeholder: wanted,
      "aria-invalid": this.#error && "true",
      oninput: () => this.#error && this.#setError(undefined),
    });
    return [
      h(
        "form",
        { class: "tools push", onsubmit: (event) => this.#submit(event) },
        h("label", { for: "instances" }, "Instances"),
        input,
        h("button", {}, "Scale"),
      ),
      problem(this.#error),
    ];
  }
}
