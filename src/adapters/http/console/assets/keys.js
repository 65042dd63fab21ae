// The keys, a page at a time, beside the one that is open.

/** @import { Range, View } from "./types.js" */
import { call } from "./api.js";
import { fromBase64, prefixRange, toHex } from "./bytes.js";
import { focus, h } from "./dom.js";
import { count } from "./format.js";
import { KeyPanel } from "./key.js";
import { PrefixFilter, bytesIn } from "./prefix.js";
import { Live, Pages } from "./state.js";
import { address, button, bytesView, card, hint, link, loaded, pager, table } from "./widgets.js";

const PAGE_KEYS = 25;

/** @returns {View} */
export function keysView() {
  const filter = new PrefixFilter("keys");
  const pages = new Pages();
  /** @type {Live<Range>} */
  const page = new Live();
  /** @type {KeyPanel | undefined} */
  let panel;

  const addressOf = (/** @type {string} */ key) => address("keys", { prefix: toHex(filter.prefix), key: toHex(key) });
  const goTo = (/** @type {string} */ key) => void (location.hash = addressOf(key));

  /** @param {URLSearchParams} query */
  function follow(query) {
    const key = bytesIn(query, "key");
    if (!key && !query.has("new")) panel = undefined;
    else if (panel?.key !== key) {
      panel = new KeyPanel(key, filter.prefix, goTo);
      queueMicrotask(() => focus(key ? "#key h2" : "#new-key"));
    }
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
      more && hint(`${count(Number(remaining) - kvs.length)} more follow.`),
    ];
  }

  return {
    refresh(query) {
      const prefix = filter.follow(query);
      const after = pages.after(prefix);
      follow(query);
      const request = { ...prefixRange(prefix, after), limit: PAGE_KEYS, keys_only: true };
      return Promise.all([page.load([prefix, after], () => call("kv/range", request)), panel?.refresh()]);
    },
    render() {
      const create = () => (location.hash = address("keys", { prefix: toHex(filter.prefix), new: "key" }));
      const end = page.value?.more && fromBase64(page.value.kvs?.at(-1)?.key);
      const keys = card(
        "keys",
        "Keys",
        [button("New key", create)],
        filter.render(),
        loaded(page, list),
        pager(pages, end),
      );
      return [h("div", { class: "split" }, keys, panel?.render())];
    },
  };
}
