// Asks before a change that cannot be undone.

/** @import { Child } from "./dom.js" */
import { announce } from "./actions.js";
import { h, patch } from "./dom.js";
import { button } from "./widgets.js";

/**
 * @typedef {"yes" | "no" | "moot"} Answer
 * @typedef {() => string | false | undefined} Consequence It is read at each drawing. Without one, the question is moot.
 */

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("question"));
// The event comes late, when the next question may be open already.
dialog.addEventListener("close", () => dialog.open || close("no"));

/** @type {{verb: string, subject: Child, consequence: Consequence, resolve: (answer: Answer) => void} | undefined} */
let open;

/** @param {Answer} answer */
function close(answer) {
  open?.resolve(answer);
  open = undefined;
  dialog.close();
  patch(dialog, []);
}

export function withdrawQuestion() {
  if (open) close("no");
}

export function drawQuestion() {
  if (!open) return;
  const { verb, subject } = open;
  const consequence = open.consequence();
  if (!consequence) return close("moot");
  patch(dialog, [
    h("h2", { id: "question-title" }, `${verb} `, subject, "?"),
    h("p", {}, consequence),
    h(
      "div",
      { class: "tools" },
      button("Cancel", () => close("no"), { autofocus: true }),
      button(verb, () => close("yes"), { class: "danger" }),
    ),
  ]);
}

/**
 * @param {string} verb
 * @param {Child} subject
 * @param {Consequence} consequence
 * @returns {Promise<Answer>}
 */
function ask(verb, subject, consequence) {
  withdrawQuestion();
  return new Promise((resolve) => {
    open = { verb, subject, consequence, resolve };
    drawQuestion();
    if (open) dialog.showModal();
  });
}

/**
 * @param {string} verb
 * @param {Child} subject
 * @param {Consequence} consequence
 */
export async function confirmed(verb, subject, consequence) {
  const answer = await ask(verb, subject, consequence);
  if (answer === "moot") announce("withdrawn", [`${verb} `, subject, ": not sent, since it has changed meanwhile."]);
  return answer === "yes";
}

/** @param {Consequence} loss What would be lost. If nothing would, the user is not asked. */
export async function mayDiscard(loss) {
  return !loss() || (await ask("Discard", "your changes", loss)) !== "no";
}
