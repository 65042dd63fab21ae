// The login form. It lies over the view, so that an expired token costs no edit.

import { call } from "./api.js";
import { h, patch, submitted } from "./dom.js";
import { session, setLogin } from "./session.js";
import { Live, redraw, reload } from "./state.js";
import { hint, problem } from "./widgets.js";

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("login"));
// Not every browser knows `closedby`.
dialog.addEventListener("close", redraw);

/** @type {Live<void>} */
const attempt = new Live();

/** @param {Event} event */
function submit(event) {
  if (attempt.isLoading) return;
  const name = submitted(event, "user");
  const password = submitted(event, "password");
  void attempt.load([], async () => {
    setLogin(name, (await call("auth/authenticate", { name, password })).token);
    reload();
  });
  attempt.error = undefined;
  redraw();
}

/** @param {boolean} hasUnsavedText */
export function drawLogin(hasUnsavedText) {
  if (!session.isWanted) {
    if (dialog.open) dialog.close();
    patch(dialog, []);
    return;
  }
  const { user } = session;
  const password = { name: "password", type: "password", autocomplete: "current-password", autofocus: Boolean(user) };
  patch(dialog, [
    h(
      "form",
      { class: "stack", onsubmit: submit },
      h("h2", { id: "login-title" }, "Log in to Quorate"),
      hint(user ? "Your login has expired." : "This cluster asks for a login."),
      hasUnsavedText && h("p", { class: "notice warn" }, `Your unsaved text is kept only if you log in as ${user}.`),
      h("label", {}, "User", h("input", { name: "user", value: user, autocomplete: "username", required: true })),
      h("label", {}, "Password", h("input", password)),
      problem(attempt.error),
      h("button", { class: "primary" }, attempt.isLoading ? "Logging in…" : "Log in"),
    ),
  ]);
  if (!dialog.open) dialog.showModal();
}
