// The parts that views share.

/** @import { Attributes, Child } from "./dom.js" */
/** @import { Live, Pages } from "./state.js" */
import { ApiError, Code, hasCode } from "./api.js";
import { toHex, toText } from "./bytes.js";
import { h } from "./dom.js";
import { duration, size } from "./format.js";
import { reload } from "./state.js";

/** A table with more columns than this becomes a list where it has little room. */
const NARROW_COLUMNS_MAX = 3;

const TONES = Object.entries({
  good: ["leader", "running", "ready", "healthy"],
  warn: ["pending", "starting", "updating", "reverted", "draining", "leaderless", "repairing", "pausing", "stopping"],
  bad: ["unreachable", "unhealthy", "invalid", "crashed", "lost"],
});

/**
 * @param {string} section
 * @param {Record<string, string>} [query]
 */
export function address(section, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${section}${search && "?"}${search}`;
}

/**
 * @param {string} href
 * @param {...Child} content
 */
export function link(href, ...content) {
  return h("a", { href }, content);
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {Attributes} [attributes]
 */
export function button(label, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, label);
}

/**
 * @param {string} id
 * @param {Child} title
 * @param {Child[]} tools
 * @param {...(Child | Child[])} content
 */
export function card(id, title, tools, ...content) {
  const head = h("div", { class: "head" }, h("h2", { tabindex: -1 }, title), h("div", { class: "tools" }, tools));
  return h("section", { key: id, id, class: "card" }, head, ...content);
}

/**
 * @param {string[]} headings
 * @param {{key: string | number, cells: (Child | Child[])[], isChosen?: boolean}[]} rows
 * @param {string} whenEmpty
 */
export function table(headings, rows, whenEmpty) {
  if (!rows.length) return hint(whenEmpty);
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  const body = rows.map(({ key, cells, isChosen }) =>
    h(
      "tr",
      { key, "aria-current": isChosen && "true" },
      cells.map((cell, column) => h("td", { "data-heading": headings[column] }, cell)),
    ),
  );
  const isWide = headings.length > NARROW_COLUMNS_MAX;
  return h(
    "div",
    { class: "scroll" },
    h("table", { class: isWide && "wide" }, h("thead", {}, head), h("tbody", {}, body)),
  );
}

/** @param {Record<string, Child>} entries */
export function facts(entries) {
  const pairs = Object.entries(entries).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", { class: "facts" }, pairs);
}

/** @param {...(Child | Child[])} content */
export function hint(...content) {
  return h("p", { class: "hint" }, ...content);
}

/** Stands where a value would, if it were known. */
export function unknown() {
  return h("span", { class: "unknown" }, "unknown");
}

/** @param {Child} content */
export function code(content) {
  return h("code", {}, content);
}

/**
 * The server's advice, which puts commands in backticks.
 * @param {string | undefined} text
 */
export function advice(text = "") {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? code(part) : part));
}

/** @param {string} state */
export function badge(state, tone = TONES.find(([, states]) => states.includes(state))?.[0] ?? "") {
  return h("span", { class: `badge ${tone}` }, state);
}

/**
 * A key or a value, as text if it is printable, and otherwise as hex.
 * @param {string} bytes
 * @param {{multiline?: boolean, charactersMax?: number}} [options]
 */
export function bytesView(bytes, { multiline = false, charactersMax = multiline ? 65_536 : 256 } = {}) {
  const text = toText(bytes, multiline);
  const whole = text ?? toHex(bytes.slice(0, charactersMax), " ");
  return h(
    multiline ? "pre" : "code",
    { class: "bytes", tabindex: multiline && 0 },
    text === null && h("span", { class: "tag" }, "hex "),
    whole.slice(0, charactersMax),
    !bytes && h("span", { class: "tag" }, "empty"),
    whole.length > charactersMax && h("span", { class: "tag" }, ` … ${size(bytes.length)} in all`),
  );
}

/** @param {Error} error */
export function reason(error) {
  if (hasCode(error, Code.denied)) return "Permission denied: this user's roles do not allow it.";
  return error instanceof ApiError ? `Error: ${error.message}` : error.message;
}

/** @param {Error | undefined} error */
export function problem(error) {
  return error && h("p", { class: "notice bad", role: "alert" }, reason(error));
}

/**
 * An answer, below the error of the last attempt to renew it, and below its age if it is old.
 * @template T
 * @param {Live<T>} live
 * @param {(value: T) => Child | Child[]} render
 */
export function loaded({ value, error, isStale, ageMs = 0 }, render) {
  const content = value === undefined ? !error && hint("Loading…") : render(value);
  const age = isStale && h("p", { class: "notice warn" }, `This is how it was ${duration(ageMs / 1000)} ago.`);
  return h("div", { class: `stack${isStale ? " stale" : ""}` }, problem(error), age, content);
}

/**
 * @param {Pages} pages
 * @param {string | false | undefined} end The last item shown, if more follow it.
 */
export function pager({ ends }, end) {
  if (!end && !ends.length) return null;
  // These are never `disabled`, which would take the keyboard's place away on the last page.
  const turn = (/** @type {string} */ label, /** @type {unknown} */ isPossible, /** @type {() => void} */ move) =>
    button(label, () => isPossible && (move(), reload()), { "aria-disabled": !isPossible && "true" });
  return h(
    "div",
    { class: "pager" },
    turn("Previous", ends.length, () => ends.pop()),
    h("span", {}, `Page ${ends.length + 1}`),
    turn("Next", end, () => end && end !== ends.at(-1) && ends.push(end)),
  );
}
