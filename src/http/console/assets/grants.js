// What the user's roles may read. The server refuses a range that goes beyond that, so reads are cut to fit.

/** @import { Permission, Range } from "./types.js" */
import { Code, call, hasCode } from "./api.js";
import { fromBase64, prefixEnd, prefixRange } from "./bytes.js";
import { session } from "./session.js";

/**
 * @typedef {{start: string, end: string}} Span The end is not a part of it.
 * @typedef {Range & {grants?: Span[]}} Readable It has the grants if they leave out a part of what was asked for.
 */

/** It is no byte, so it sorts after every key. */
export const NO_END = "\u0100";
const KEEP_MS = 10_000;

/** @type {{token: string, time: number, grants: Span[] | undefined} | undefined} */
let known;

/** @param {string} end As a request has it. */
function endOf(end) {
  return end === "\0" ? NO_END : end;
}

/** @param {Permission} permission */
function spanOf({ key, range_end }) {
  const start = fromBase64(key);
  return { start, end: range_end ? endOf(fromBase64(range_end)) : `${start}\0` };
}

/** @returns {Promise<Span[] | undefined>} In order. Nothing if the user may read all. */
async function readGrants() {
  const { roles = [] } = await call("auth/user/get", { name: session.user });
  if (roles.includes("root")) return undefined;
  const answers = await Promise.all(roles.map((role) => call("auth/role/get", { role })));
  const spans = answers.flatMap(({ perm = [] }) => perm.filter(({ permType }) => permType !== "WRITE").map(spanOf));
  const distinct = new Map(spans.map((span) => [JSON.stringify(span), span]));
  return [...distinct.values()].sort((a, b) => (a.start < b.start ? -1 : 1));
}

async function currentGrants() {
  const { token } = session;
  if (!token) return undefined;
  if (known?.token === token && performance.now() - known.time < KEEP_MS) return known.grants;
  known = { token, grants: await readGrants(), time: performance.now() };
  return known.grants;
}

/**
 * The parts of a span that the grants cover, in order and apart.
 * @param {Span} wanted
 * @param {Span[]} grants
 */
function covered(wanted, grants) {
  /** @type {Span[]} */
  const parts = [];
  for (const grant of grants) {
    const start = grant.start > wanted.start ? grant.start : wanted.start;
    const end = grant.end < wanted.end ? grant.end : wanted.end;
    if (start >= end) continue;
    const last = parts.at(-1);
    if (!last || start > last.end) parts.push({ start, end });
    else if (end > last.end) last.end = end;
  }
  return parts;
}

/**
 * A page of the keys with the prefix that the user may read, without values. It lacks a count if that is not known.
 * @param {string} prefix
 * @param {string} after The last key of the page before.
 * @param {number} limit
 * @returns {Promise<Readable>}
 */
export async function readableKeys(prefix, after, limit) {
  const grants = await currentGrants();
  const whole = { start: prefix || "\0", end: endOf(prefixEnd(prefix)) };
  const [first] = covered(whole, grants ?? []);
  try {
    if (grants && first && (first.start !== whole.start || first.end !== whole.end)) {
      const parts = covered({ ...whole, start: after ? `${after}\0` : whole.start }, grants);
      return { ...(await readParts(parts, limit)), grants };
    }
    // If they may read none of it, the server says so.
    return await call("kv/range", { ...prefixRange(prefix, after), limit, keys_only: true });
  } catch (error) {
    if (hasCode(error, Code.denied)) known = undefined;
    throw error;
  }
}

/**
 * @param {Span[]} parts
 * @param {number} limit
 * @returns {Promise<Range>}
 */
async function readParts(parts, limit) {
  const kvs = [];
  for (const { start, end } of parts) {
    const bounds = { key: btoa(start), range_end: btoa(end === NO_END ? "\0" : end) };
    // One more than fits tells whether there is another page.
    /** @type {Range} */
    const part = await call("kv/range", { ...bounds, limit: limit + 1 - kvs.length, keys_only: true });
    kvs.push(...(part.kvs ?? []));
    if (kvs.length > limit) return { kvs: kvs.slice(0, limit), more: true };
  }
  return { kvs };
}
