// The user's changes, and the notices that say how each stands. They belong to the page, so that leaving a view neither
// drops a change nor hides its failure.

/** @import { Child } from "./dom.js" */
import { isUnanswered } from "./api.js";
import { h } from "./dom.js";
import { asError, redraw, reload } from "./state.js";
import { button, reason } from "./widgets.js";

/**
 * @typedef {object} Action
 * @property {string} subject What it changes. Actions on one subject are sent in order, one at a time.
 * @property {Child[]} title As in "Stopping web".
 * @property {() => Promise<Child[]>} send Gives the words for its success.
 * @property {() => boolean} [isRefusalOutdated]
 *
 * @typedef {"queued" | "sent" | "done" | "withdrawn" | "refused" | "unanswered"} State
 * @typedef {{id: number, subject?: string, action?: Action, state: State, words: Child[], expiresAt: number,
 *   shownAt: number}} Notice
 */

const SUCCESS_MS = 8_000;
/** A refusal still has to be read if it comes just as the user moves on, or as its cause ends. */
const REFUSAL_MS_MIN = 4_000;
/** @type {Record<State, string>} */
const TONES = { queued: "", sent: "", done: "good", withdrawn: "warn", refused: "bad", unanswered: "bad" };

/** @type {Notice[]} */
let notices = [];
let lastId = 0;

/** @param {Notice} notice */
function isPending({ state }) {
  return state === "queued" || state === "sent";
}

/** @param {(notice: Notice) => boolean} isUnwanted */
function drop(isUnwanted) {
  notices = notices.filter((notice) => !isUnwanted(notice));
}

/**
 * @param {State} state
 * @param {Child[]} words
 */
function standing(state, words) {
  const shownAt = performance.now();
  const isBrief = state === "done" || state === "withdrawn";
  return { state, words, shownAt, expiresAt: isBrief ? shownAt + SUCCESS_MS : Infinity };
}

/** @param {Action} action */
export function act(action) {
  const { subject, title } = action;
  dropNotices(subject);
  const words = [...title, " is next, after the action before it."];
  notices.push({ id: ++lastId, subject, action, ...standing("queued", words) });
  void sendNext(subject);
  redraw();
}

/** @param {string} subject */
async function sendNext(subject) {
  const notice = notices.find((each) => each.subject === subject && isPending(each));
  if (!notice?.action || notice.state === "sent") return;
  const { title, send } = notice.action;
  Object.assign(notice, standing("sent", [...title, "…"]));
  const outcome = await send().then(
    (words) => standing("done", words),
    (thrown) => {
      const why = reason(asError(thrown));
      return isUnanswered(thrown)
        ? standing("unanswered", [...title, `: the change may or may not have been made. ${why}`])
        : standing("refused", [...title, ` failed. ${why}`]);
    },
  );
  dropNotices(subject, "done");
  Object.assign(notice, outcome);
  void sendNext(subject);
  reload();
}

/** @param {string} [subject] Any, if it is left out. */
export function isUnderWay(subject) {
  return notices.some((notice) => isPending(notice) && (subject === undefined || notice.subject === subject));
}

/**
 * Tells of something other than the answer to an action.
 * @param {"done" | "withdrawn"} state
 * @param {Child[]} words
 * @param {string} [subject]
 */
export function announce(state, words, subject) {
  notices.push({ id: ++lastId, subject, ...standing(state, words) });
  redraw();
}

/**
 * Drops what was said of the actions that have ended.
 * @param {string} subject
 * @param {State} [state] Only of those that ended so.
 */
export function dropNotices(subject, state) {
  drop((notice) => notice.subject === subject && (state ? notice.state === state : !isPending(notice)));
}

/** For when the user moves on. An action that got no answer still needs them, so its notice stays. */
export function expireNotices() {
  drop(({ state }) => state === "done" || state === "withdrawn");
  notices.forEach(expireIfRefused);
}

/** @param {Notice} notice */
function expireIfRefused(notice) {
  if (notice.state === "refused") notice.expiresAt = notice.shownAt + REFUSAL_MS_MIN;
}

/** For when the user changes: nothing may be sent in the next one's name, or shown to them. */
export function abandonActions() {
  notices = [];
}

export function renderNotices() {
  const now = performance.now();
  for (const notice of notices) if (notice.action?.isRefusalOutdated?.()) expireIfRefused(notice);
  drop(({ expiresAt }) => now > expiresAt);
  return notices.map((notice) => {
    const { id, state, words } = notice;
    const remove = () => {
      drop((other) => other === notice);
      redraw();
    };
    return h(
      "div",
      { key: id, class: `notice ${TONES[state]}` },
      h("p", { role: TONES[state] === "bad" ? "alert" : "status" }, words),
      state !== "sent" && button(state === "queued" ? "Do not send" : "Dismiss", remove),
    );
  });
}
