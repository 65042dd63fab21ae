// An edit of a key that is not saved yet, and the writes that hold only if nobody else has changed the key.

/** @import { KeyValue } from "./types.js" */
import { call } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { BytesField } from "./field.js";
import { count } from "./format.js";

/** @typedef {{key: string, bytes: string, base: KeyValue | null, lease: string | undefined}} Write */

export class Draft {
  /** @type {Write | undefined} The last save that got no answer. */
  unanswered;

  /**
   * @param {KeyValue | null} base What the edit replaces.
   * @param {string} [prefix] What the name begins as, if the user is to give one.
   */
  constructor(base, prefix) {
    this.base = base;
    /** It outlasts the key, so that one that is created again does not become permanent. */
    this.lease = base?.lease;
    this.value = new BytesField("value", "Value", fromBase64(base?.value), true);
    this.name = prefix === undefined ? undefined : new BytesField("new-key", "Key", prefix);
  }

  get isChanged() {
    return this.value.isChanged || Boolean(this.name?.isChanged);
  }

  /** @param {KeyValue | null} base */
  rebase(base) {
    this.base = base;
    if (base) this.lease = base.lease;
  }
}

/**
 * @param {Write} write
 * @returns {Promise<KeyValue>} The key as it then is.
 */
export async function put({ key, bytes, base, lease }) {
  const kv = { key: btoa(key), value: btoa(bytes) };
  // To name a lease takes the right to write all its keys. To keep it does not.
  const revision = await guarded(key, base, { request_put: { ...kv, ...(base ? { ignore_lease: true } : { lease }) } });
  const create_revision = base?.create_revision ?? revision;
  return { ...kv, lease, create_revision, mod_revision: revision, version: nextVersion(base) };
}

/**
 * @param {KeyValue} seen
 * @returns {Promise<string>} The revision.
 */
export function remove(seen) {
  return guarded(fromBase64(seen.key), seen, { request_delete_range: { key: seen.key } });
}

/**
 * Whether the key is as the write would have left it.
 * @param {Write} write
 * @param {KeyValue} kv
 */
export function isResultOf({ bytes, base }, kv) {
  const isSameKey = !base || base.create_revision === kv.create_revision;
  return isSameKey && kv.version === nextVersion(base) && fromBase64(kv.value) === bytes;
}

/** @param {KeyValue | null} base */
function nextVersion(base) {
  return String(BigInt(base?.version ?? 0) + 1n);
}

/**
 * Takes one step if the key is still as the user saw it, and gives the new revision.
 * @param {string} key
 * @param {KeyValue | null} seen
 * @param {object} step
 */
async function guarded(key, seen, step) {
  const compare = [{ key: btoa(key), target: "MOD", result: "EQUAL", mod_revision: seen?.mod_revision ?? "0" }];
  const { succeeded, header } = await call("kv/txn", { compare, success: [step] });
  if (succeeded) return header.revision ?? "0";
  const reason = seen ? `the key has changed since revision ${count(seen.mod_revision)}` : "the key already exists";
  throw new Error(`Nothing was written: ${reason}.`);
}
