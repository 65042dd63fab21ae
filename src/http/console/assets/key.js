// One key: its value, and its editor.

/** @import { Write } from "./draft.js" */
/** @import { KeyValue } from "./types.js" */
import { act, announce, dropNotices, isUnderWay } from "./actions.js";
import { call, isUnanswered } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { focus, h } from "./dom.js";
import { Draft, isResultOf, put, remove } from "./draft.js";
import { count, leaseId, size } from "./format.js";
import { History } from "./history.js";
import { hasEnded, leaseLink } from "./leases.js";
import { place, replaceAddress } from "./navigation.js";
import { confirmed, mayDiscard } from "./question.js";
import { Live, redraw } from "./state.js";
import { button, bytesView, card, facts, hint, loaded, problem } from "./widgets.js";

let lastId = 0;

export class KeyPanel {
  /** @type {Live<KeyValue | null>} */
  #current = new Live();
  /** @type {Draft | undefined} */
  #draft;
  #history = new History();
  #subject = `key panel ${++lastId}`;
  /** @type {string | undefined} The lease of the draft, once it is known to have ended. */
  #endedLease;
  /** @type {{revision: string | undefined} | undefined} Of the key after the last write from here, if it was left. */
  #written;
  #origin = place;

  /**
   * @param {string} key Empty for a new one.
   * @param {string} prefix What a new key's name begins as.
   * @param {(key: string) => string} addressOf
   */
  constructor(key, prefix, addressOf) {
    this.key = key;
    this.addressOf = addressOf;
    if (!key) this.#draft = new Draft(null, prefix);
  }

  /** What closing the panel would lose. */
  loss() {
    if (!this.#draft?.isChanged) return undefined;
    return isUnderWay(this.#subject) || this.#draft.unanswered
      ? "Your save has had no answer. It may still take effect; if it does not, your text is lost."
      : "What you typed has not been saved.";
  }

  async refresh() {
    await Promise.all([this.#checkUnanswered(), this.key && this.#current.load([], () => this.#read())]);
    const current = this.#current.value;
    if (this.#written && this.#written.revision !== current?.mod_revision) {
      this.#written = undefined;
      dropNotices(this.#subject, "done");
      redraw();
    }
    if (current) await this.#history.refresh(current);
  }

  async #read() {
    const kv = await readKey(this.key);
    const ID = this.#draft?.lease;
    if (!kv && ID && ID !== this.#endedLease && hasEnded(await call("lease/timetolive", { ID }))) this.#endedLease = ID;
    return kv;
  }

  /** Finds out whether a save that got no answer took effect, which would otherwise look like someone else's. */
  async #checkUnanswered() {
    const draft = this.#draft;
    const write = draft?.unanswered;
    if (!draft || !write) return;
    // If this fails, the notice of the lost answer is still true, and the next refresh tries again.
    const kv = await readKey(write.key).catch(() => null);
    const isWanted = this.#draft === draft && draft.unanswered === write && !isUnderWay(this.#subject);
    if (!kv || !isWanted || !isResultOf(write, kv)) return;
    dropNotices(this.#subject);
    announce("done", this.#saved(draft, write, kv), this.#subject);
  }

  /** @param {Draft | undefined} draft */
  #edit(draft) {
    this.#draft = draft;
    dropNotices(this.#subject);
    redraw();
    focus(draft ? "#value" : "#key h2");
  }

  async #cancel() {
    if (!this.key) location.hash = this.addressOf("");
    else if (await mayDiscard(() => this.loss())) this.#edit(undefined);
  }

  /** @param {Draft} draft */
  #save(draft) {
    if (isUnderWay(this.#subject)) return;
    const [key, bytes] = [draft.name ? draft.name.read() : this.key, draft.value.read()];
    if (key === null || bytes === null) return;
    const write = { key, bytes, base: draft.base, lease: draft.lease };
    this.#origin = place;
    const send = async () => {
      if (!key) throw new Error("A key cannot be empty.");
      try {
        return this.#saved(draft, write, await put(write));
      } catch (error) {
        if (isUnanswered(error)) draft.unanswered = write;
        throw error;
      }
    };
    act({ subject: this.#subject, title: ["Saving ", bytesView(key)], send });
  }

  /**
   * Closes the editor, unless the user has typed on. It gives the words for the notice.
   * @param {Draft} draft
   * @param {Write} write
   * @param {KeyValue} kv
   */
  #saved(draft, { key, bytes }, kv) {
    const words = ["Saved ", bytesView(key), ` at revision ${count(kv.mod_revision)}.`];
    const wordsIfTyped = [...words, " What you typed since is not saved."];
    draft.unanswered = undefined;
    if (draft.name && !draft.name.holds(key)) return wordsIfTyped;
    const hasFocus = this.#origin === place && document.activeElement?.closest("#key form");
    if (draft.name) replaceAddress(this.#origin, this.addressOf(key));
    this.key = key;
    this.#wrote(kv);
    draft.name = undefined;
    draft.rebase(kv);
    draft.value.original = bytes;
    if (draft.isChanged) return wordsIfTyped;
    this.#draft = undefined;
    if (hasFocus) focus("#key h2");
    return words;
  }

  /** @param {KeyValue | null} kv */
  #wrote(kv) {
    this.#current.set([], kv);
    this.#written = { revision: kv?.mod_revision };
  }

  /** @param {KeyValue} seen */
  async #delete(seen) {
    const name = bytesView(this.key);
    const consequence = () =>
      this.#current.value?.mod_revision === seen.mod_revision && "Its value and its history will no longer be shown.";
    if (!(await confirmed("Delete", name, consequence))) return;
    const send = async () => {
      const revision = await remove(seen);
      this.#wrote(null);
      return ["Deleted ", name, ` at revision ${count(revision)}.`];
    };
    act({ subject: this.#subject, title: ["Deleting ", name], send });
  }

  /**
   * What has become of the key since the edit began, with the way to go on.
   * @param {Draft} draft
   */
  #conflict(draft) {
    const current = this.#current.value;
    if (current === undefined || isUnderWay(this.#subject)) return null;
    const goOn = () => {
      draft.rebase(current);
      this.#edit(draft);
    };
    const attributes = { id: "overtaken", class: "notice warn stack" };
    if (!current && draft.lease && draft.lease === this.#endedLease) {
      const dropLease = () => {
        draft.lease = undefined;
        goOn();
      };
      const words = `The lease ${leaseId(draft.lease)} has ended, and the key is gone. Without a lease it would never expire.`;
      return h("div", attributes, h("p", {}, words), button("Make it a permanent key", dropLease));
    }
    if (current?.mod_revision === draft.base?.mod_revision) return null;
    const leaseChange = current?.lease ? "It has another lease now. " : "It has no lease now, so it will not expire. ";
    const changed = `Someone has changed this key since you began. ${current?.lease === draft.lease ? "" : leaseChange}`;
    return h(
      "div",
      attributes,
      h("p", {}, current ? `${changed}It holds:` : "Someone has deleted this key."),
      current && bytesView(fromBase64(current.value), { multiline: true }),
      button("Let my edit replace that", goOn),
    );
  }

  /** @param {Draft} draft */
  #editor(draft) {
    const isSaving = isUnderWay(this.#subject);
    const lease = draft.lease
      ? hint("It keeps the lease ", leaseLink(draft.lease), ".")
      : hint("It has no lease, and will not expire.");
    const whileSaving = { "aria-disabled": isSaving && "true" };
    return h(
      "form",
      { class: "stack", onsubmit: () => this.#save(draft) },
      draft.name?.render(),
      draft.value.render(),
      this.#conflict(draft) ?? lease,
      h(
        "div",
        { class: "tools" },
        h("button", { class: "primary", ...whileSaving }, isSaving ? "Saving…" : draft.base ? "Save" : "Create"),
        button("Cancel", () => isSaving || this.#cancel(), whileSaving),
        isSaving && hint("A save that has been sent cannot be cancelled."),
      ),
      problem(this.#current.error),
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
          button("Create it", () => this.#edit(new Draft(null))),
        ),
      ];
    const value = fromBase64(kv.value);
    const isDeleting = isUnderWay(this.#subject);
    const whileDeleting = { "aria-disabled": isDeleting && "true" };
    return [
      facts({
        Version: count(kv.version),
        Revision: count(kv.mod_revision),
        Created: count(kv.create_revision),
        Size: size(value.length),
        Lease: kv.lease ? leaseLink(kv.lease) : "none",
      }),
      h("div", { id: "current" }, bytesView(value, { multiline: true })),
      h(
        "div",
        { class: "tools" },
        button("Edit", () => isDeleting || this.#edit(new Draft(kv)), whileDeleting),
        button("Delete", () => isDeleting || this.#delete(kv), { class: "danger", ...whileDeleting }),
      ),
      this.#history.render(),
    ];
  }

  render() {
    return card(
      "key",
      this.key ? bytesView(this.key, { charactersMax: 4096 }) : "New key",
      [button("Close", () => (location.hash = this.addressOf("")))],
      this.#draft ? this.#editor(this.#draft) : loaded(this.#current, (kv) => this.#details(kv)),
    );
  }
}

/** @param {string} key */
async function readKey(key) {
  return (await call("kv/range", { key: btoa(key) })).kvs?.[0] ?? null;
}
