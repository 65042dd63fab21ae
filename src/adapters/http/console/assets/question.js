// Asks before a change that cannot be undone.

/** @import { Child } from "./dom.js" */
import { h, patch } from "./dom.js";
import { button } from "./widgets.js";

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("question"));

/**
 * @param {string} verb
 * @param {Child} subject
 * @param {string} consequence
 * @returns {Promise<boolean>}
 */
export function confirmed(verb, subject, consequence) {
  patch(dialog, [
    h("h2", { id: "question-title" }, `${verb} `, subject, "?"),
    h("p", {}, consequence),
    h(
      "div",
      { class: "tools" },
      button("Cancel", () => dialog.close(), { autofocus: true }),
      button(verb, () => dialog.close("yes"), { class: "danger" }),
    ),
  ]);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      patch(dialog, []);
      resolve(dialog.returnValue === "yes");
    };
  });
}
