// The keys, a page at a time, beside the one that is open.

/** @import { Readable } from "./grants.js" */
/** @import { Range, View } from "./types.js" */
import { fromBase64, toHex } from "./bytes.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { readableKeys } from "./grants.js";
import { KeyPanel } from "./key.js";
import { PrefixFilter, bytesIn } from "./prefix.js";
import { Live, Pages } from "./state.js";
import { address, button, bytesView, card, hint, link, loaded, pager, table } from "./widgets.js";

const PAGE_KEYS = 25;

/** @returns {View} */
export function keysView() {
  const filter = new PrefixFilter("keys");
  const pages = new Pages();
  /** @type {Live<Readable>} */
  const page = new Live();
  /** @type {KeyPanel | undefined} */
  let panel;
  /** @type {URLSearchParams | undefined} */
  let followed;

  const addressOf = (/** @type {string} */ key) => address("keys", { prefix: toHex(filter.prefix), key: toHex(key) });

  /** @param {URLSearchParams} query */
  function follow(query) {
    // A new key has its name before the address has.
    if (query === followed) return;
    followed = query;
    const key = keyIn(query);
    if (key !== panel?.key) panel = key === undefined ? undefined : new KeyPanel(key, filter.prefix, addressOf);
  }

  /** @param {Range} range */
  function list({ kvs = [], more, count: remaining }) {
    const rows = kvs.map((kv) => {
      const key = fromBase64(kv.key);
      const cells = [link(addressOf(key), bytesView(key)), count(kv.version), count(kv.mod_revision)];
      return { key: kv.key, isChosen: key === panel?.key, cells };
    });
    return [
      table(["Key", "Version", "Revision"], rows, "There are no keys here."),
      more && hint(remaining ? `${count(Number(remaining) - kvs.length)} more follow.` : "More follow."),
    ];
  }

  return {
    source: page,
    opened: (query) => keyIn(query) !== undefined && (keyIn(query) ? "#key h2" : "#new-key"),
    loss: (query) => (query && keyIn(query) === panel?.key ? undefined : panel?.loss()),
    refresh(query) {
      const prefix = filter.follow(query);
      const after = pages.after(prefix);
      follow(query);
      return Promise.all([page.load([prefix, after], () => readableKeys(prefix, after, PAGE_KEYS)), panel?.refresh()]);
    },
    render() {
      const create = () => (location.hash = address("keys", { prefix: toHex(filter.prefix), new: "key" }));
      const end = page.value?.more && fromBase64(page.value.kvs?.at(-1)?.key);
      const keys = card(
        "keys",
        "Keys",
        [button("New key", create)],
        filter.render(page.value?.grants),
        loaded(page, list),
        pager(pages, end),
      );
      return [h("div", { class: "split" }, keys, panel?.render())];
    },
  };
}

/**
 * @param {URLSearchParams} query
 * @returns {string | undefined} The key that is open, which is empty for a new one.
 */
function keyIn(query) {
  return bytesIn(query, "key") || (query.has("new") ? "" : undefined);
}
