// A key's earlier values, found by reading it just before each of its changes.

/** @import { KeyValue } from "./types.js" */
import { Code, call, hasCode } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { Live, reload } from "./state.js";
import { button, bytesView, hint, problem, table } from "./widgets.js";

const STEP_VERSIONS = 10;

export class History {
  /** @type {Live<{versions: KeyValue[], end: string}>} */
  #live = new Live();
  #wanted = STEP_VERSIONS;
  /** @type {Map<string, KeyValue>} What came before each revision. The past does not change, so it is read once. */
  #before = new Map();

  /** @param {KeyValue} current */
  refresh(current) {
    return this.#live.load([current.create_revision], async () => {
      const versions = [];
      const before = new Map();
      let [kv, end] = [current, ""];
      while (kv.mod_revision !== kv.create_revision && versions.length < this.#wanted) {
        const earlier = this.#before.get(kv.mod_revision) ?? (await readBefore(kv));
        if (!earlier) {
          end = "Earlier versions have been compacted.";
          break;
        }
        before.set(kv.mod_revision, earlier);
        versions.push((kv = earlier));
      }
      if (kv.mod_revision === kv.create_revision) end = `The key was created at revision ${count(kv.create_revision)}.`;
      this.#before = before;
      return { versions, end };
    });
  }

  render() {
    const more = () => {
      this.#wanted += STEP_VERSIONS;
      reload();
    };
    const row = (/** @type {KeyValue} */ kv) => ({
      key: kv.mod_revision,
      cells: [count(kv.version), count(kv.mod_revision), bytesView(fromBase64(kv.value), { multiline: true })],
    });
    // The past does not grow stale, so its age is not shown.
    const { value, error } = this.#live;
    return h(
      "div",
      { id: "history", class: "stack" },
      h("h3", {}, "History"),
      problem(error),
      value
        ? [
            value.versions.length > 0 && table(["Version", "Revision", "Value"], value.versions.map(row), ""),
            value.end ? hint(value.end) : h("div", {}, button("Show older", more)),
          ]
        : !error && hint("Loading…"),
    );
  }
}

/**
 * @param {KeyValue} kv
 * @returns {Promise<KeyValue | undefined>} Nothing if that revision has been compacted.
 */
async function readBefore({ key, mod_revision }) {
  try {
    return (await call("kv/range", { key, revision: String(BigInt(mod_revision) - 1n) })).kvs?.[0];
  } catch (error) {
    if (hasCode(error, Code.outOfRange)) return undefined;
    throw error;
  }
}
