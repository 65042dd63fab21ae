// One key: its value, and edits that hold only if nobody else has changed it.

/** @import { KeyValue } from "./types.js" */
import { call } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { focus, h } from "./dom.js";
import { BytesField } from "./field.js";
import { count, hexId, size } from "./format.js";
import { History } from "./history.js";
import { confirmed } from "./question.js";
import { Actions, Live, redraw } from "./state.js";
import { address, button, bytesView, card, code, facts, hint, link, loaded, outcomeOf } from "./widgets.js";

/** @typedef {{base: KeyValue | null, value: BytesField, name?: BytesField}} Draft */

export class KeyPanel {
  /** @type {Live<KeyValue | null>} */
  #current = new Live();
  /** @type {Draft | undefined} */
  #draft;
  #history = new History();
  #actions = new Actions();

  /**
   * @param {string} key Empty for a new one.
   * @param {string} prefix What a new key's name begins as.
   * @param {(key: string) => void} goTo
   */
  constructor(key, prefix, goTo) {
    this.key = key;
    this.goTo = goTo;
    if (!key) this.#draft = { ...draftOf(null), name: new BytesField("new-key", "Key", prefix) };
  }

  async refresh() {
    const { key } = this;
    if (!key) return;
    await this.#current.load([], async () => (await call("kv/range", { key: btoa(key) })).kvs?.[0] ?? null);
    if (this.#current.value) await this.#history.refresh(this.#current.value);
  }

  /** @param {Draft | undefined} draft */
  #edit(draft) {
    this.#draft = draft;
    this.#actions.outcome = "";
    redraw();
    focus(draft ? "#value" : "#key h2");
  }

  /** @param {Draft} draft */
  #save({ base, value, name }) {
    const [key, bytes] = [name ? name.read() : this.key, value.read()];
    if (key === null || bytes === null) return;
    void this.#actions.run(async () => {
      if (!key) throw new Error("A key cannot be empty.");
      const put = { key: btoa(key), value: btoa(bytes), lease: base?.lease };
      const revision = await guarded(key, base, { request_put: put });
      this.#draft = undefined;
      this.key = key;
      if (name) this.goTo(key);
      focus("#key h2");
      return `Saved at revision ${count(revision)}.`;
    });
  }

  /** @param {KeyValue} seen */
  async #delete(seen) {
    if (!(await confirmed("Delete", bytesView(this.key), "Its value and its history will no longer be shown."))) return;
    await this.#actions.run(async () => {
      const revision = await guarded(this.key, seen, { request_delete_range: { key: seen.key } });
      return `Deleted at revision ${count(revision)}.`;
    });
  }

  /** @param {Draft} draft */
  #editor(draft) {
    const current = this.#current.value;
    const isOvertaken = current !== undefined && current?.mod_revision !== draft.base?.mod_revision;
    const overtaken = h(
      "div",
      { id: "overtaken", class: "notice warn stack" },
      h(
        "p",
        {},
        current ? "Someone has changed this key since you began. It now holds:" : "Someone has deleted this key.",
      ),
      current && bytesView(fromBase64(current.value), { multiline: true }),
      button("Let my edit replace that", () => this.#edit({ ...draft, base: current ?? null })),
    );
    return h(
      "form",
      { class: "stack", onsubmit: () => this.#save(draft) },
      draft.name?.render(),
      draft.value.render(),
      isOvertaken && !this.#actions.isBusy && overtaken,
      h(
        "div",
        { class: "tools" },
        h("button", { class: "primary" }, draft.base ? "Save" : "Create"),
        button("Cancel", () => (this.key ? this.#edit(undefined) : this.goTo(""))),
      ),
    );
  }

  /** @param {KeyValue | null} kv */
  #details(kv) {
    if (!kv)
      return [
        hint("This key does not exist."),
        h(
          "div",
          {},
          button("Create it", () => this.#edit(draftOf(null))),
        ),
      ];
    const value = fromBase64(kv.value);
    const lease = hexId(kv.lease);
    return [
      facts({
        Version: count(kv.version),
        Revision: count(kv.mod_revision),
        Created: count(kv.create_revision),
        Size: size(value.length),
        Lease: kv.lease ? link(address("leases", { id: lease }), code(lease)) : "none",
      }),
      h("div", { id: "current" }, bytesView(value, { multiline: true })),
      h(
        "div",
        { class: "tools" },
        button("Edit", () => this.#edit(draftOf(kv))),
        button("Delete", () => this.#delete(kv), { class: "danger" }),
      ),
      this.#history.render(),
    ];
  }

  render() {
    return card(
      "key",
      this.key ? bytesView(this.key, { charactersMax: 4096 }) : "New key",
      [button("Close", () => this.goTo(""))],
      outcomeOf(this.#actions),
      this.#draft ? this.#editor(this.#draft) : loaded(this.#current, (kv) => this.#details(kv)),
    );
  }
}

/**
 * @param {KeyValue | null} base
 * @returns {Draft}
 */
function draftOf(base) {
  return { base, value: new BytesField("value", "Value", fromBase64(base?.value), true) };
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
  if (succeeded) return header.revision;
  const reason = seen ? `the key has changed since revision ${count(seen.mod_revision)}` : "the key already exists";
  throw new Error(`Nothing was written: ${reason}.`);
}
