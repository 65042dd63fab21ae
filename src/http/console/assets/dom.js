// Describes elements, and changes the page in place to match, so that a refresh keeps focus, selection and typing.

import { spellOut } from "./unicode.js";

/**
 * @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes
 * @typedef {{tag: string, attributes: Attributes, children: Child[]}} CallKind
 * @typedef {CallKind | string | number | false | null | undefined} Child
 */

const SVG_TAGS = new Set(["svg", "path"]);

/** @type {WeakMap<Node, CallKind>} */
const shapes = new WeakMap();

/**
 * Three attributes are special: `key` is an identity among siblings, `value` is what a field begins with, and `on…`
 * is a listener.
 * @param {string} tag
 * @param {Attributes} [attributes]
 * @param {...(Child | Child[])} children
 * @returns {CallKind}
 */
export function h(tag, attributes = {}, ...children) {
  return { tag, attributes, children: children.flat() };
}

/**
 * @param {Element} parent
 * @param {Child[]} children An absent one still takes a place, so that those after it keep theirs.
 */
export function patch(parent, children) {
  const old = [...parent.childNodes];
  const keyOf = (/** @type {Node | undefined} */ node) => node && shapes.get(node)?.attributes.key;
  const keyed = new Map(old.map((node) => [keyOf(node), node]));
  const nodes = children.map((child, index) => {
    if (!child || typeof child !== "object") return text(old[index], child || child === 0 ? String(child) : "");
    const { key } = child.attributes;
    const node = key === undefined ? old[index] : keyed.get(key);
    return element(node instanceof Element && node.localName === child.tag && keyOf(node) === key ? node : null, child);
  });
  const kept = new Set(/** @type {Node[]} */ (nodes));
  for (const node of old) if (!kept.has(node)) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

/**
 * @param {Node | undefined} node
 * @param {string} content
 */
function text(node, content) {
  const shown = spellOut(content);
  if (!(node instanceof Text)) return new Text(shown);
  if (node.data === shown) return node;
  // To set all of the text would undo a selection in the part that stays.
  let same = 0;
  while (same < shown.length && node.data[same] === shown[same]) same++;
  node.replaceData(same, node.length - same, shown.slice(same));
  return node;
}

/**
 * @param {Element | null} old
 * @param {CallKind} shape
 */
function element(old, shape) {
  const { tag, attributes } = shape;
  const namespace = SVG_TAGS.has(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const node = old ?? document.createElementNS(namespace, tag);
  const before = shapes.get(node)?.attributes ?? {};
  shapes.set(node, shape);
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (name === "key" || name === "value" || value === before[name]) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), dispatch);
    else if (value === undefined || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : String(value));
  }
  patch(node, shape.children);
  if (!old && (node instanceof HTMLInputElement || node instanceof HTMLTextAreaElement)) {
    node.value = String(attributes.value ?? "");
  }
  return node;
}

/** @param {Event} event */
function dispatch(event) {
  // The policy forbids forms to navigate.
  if (event.type === "submit") event.preventDefault();
  const listener = shapes.get(/** @type {Node} */ (event.currentTarget))?.attributes[`on${event.type}`];
  if (typeof listener === "function") listener(event);
}

/**
 * What a field of the submitted form holds.
 * @param {Event} event
 * @param {string} name
 */
export function submitted(event, name) {
  return String(new FormData(/** @type {HTMLFormElement} */ (event.currentTarget)).get(name) ?? "");
}

/**
 * Moves the focus to what the user has just opened.
 * @param {string} selector
 */
export function focus(selector) {
  /** @type {HTMLElement | null} */ (document.querySelector(selector))?.focus();
}
