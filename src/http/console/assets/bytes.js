// Keys and values. They are held as strings of one byte to a character, which compare and join as the bytes do.

import { isPrintable } from "./unicode.js";

/** @param {string | undefined} base64 */
export function fromBase64(base64) {
  return atob(base64 ?? "");
}

/** @param {string} bytes */
export function toHex(bytes, separator = "") {
  return Array.from(bytes, (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0")).join(separator);
}

/**
 * @param {string} hex
 * @returns {string | null} Null unless it is pairs of digits, with any spaces.
 */
export function fromHex(hex) {
  const digits = hex.replace(/\s/g, "");
  if (digits.length % 2 || /[^0-9a-f]/i.test(digits)) return null;
  return digits.replace(/../g, (pair) => String.fromCharCode(parseInt(pair, 16)));
}

/** @param {string} text */
export function fromText(text) {
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");
}

/**
 * @param {string} bytes
 * @param {boolean} multiline Whether line feeds and tabs are printable.
 * @returns {string | null} Null unless it is printable UTF-8.
 */
export function toText(bytes, multiline) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true, fatal: true });
  try {
    const text = decoder.decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
    return isPrintable(text, multiline) ? text : null;
  } catch {
    return null;
  }
}

/**
 * The first key after all that have the prefix. A zero byte stands for the end of the key space.
 * @param {string} prefix
 */
export function prefixEnd(prefix) {
  const stem = prefix.replace(/\xff+$/, "");
  return stem ? stem.slice(0, -1) + String.fromCharCode(stem.charCodeAt(stem.length - 1) + 1) : "\0";
}

/**
 * The bounds of a request for the keys that have the prefix.
 * @param {string} prefix
 * @param {string} [after] The last key of the page before.
 */
export function prefixRange(prefix, after = "") {
  return { key: btoa(after ? `${after}\0` : prefix || "\0"), range_end: btoa(prefixEnd(prefix)) };
}
