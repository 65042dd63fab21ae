// Elections and locks. Nothing lists them, so they are found by their keys: `<name>/<lease in hex>`.

/** @import { KeyValue, Range, View } from "./types.js" */
import { call } from "./api.js";
import { fromBase64, prefixRange } from "./bytes.js";
import { h } from "./dom.js";
import { count, hexId } from "./format.js";
import { PrefixFilter } from "./prefix.js";
import { Live, Pages } from "./state.js";
import { address, badge, bytesView, card, code, hint, link, loaded, pager, table } from "./widgets.js";

const SCAN_KEYS = 5_000;
const PAGE_ELECTIONS = 10;
const CONTENDERS_SHOWN_MAX = 20;

/** @typedef {Range & {name: string}} Election */

/** @returns {View} */
export function electionsView() {
  const filter = new PrefixFilter("elections");
  const pages = new Pages();
  /** @type {Live<{elections: Election[], end?: string}>} */
  const page = new Live();
  return {
    refresh(query) {
      const prefix = filter.follow(query);
      const after = pages.after(prefix);
      return page.load([prefix, after], () => readPage(prefix, after));
    },
    render: () => [
      card(
        "elections",
        "Elections and locks",
        [],
        filter.render(),
        loaded(page, ({ elections, end }) => {
          if (elections.length) return elections.map(contenders);
          return hint(
            end ? `There are none among these ${count(SCAN_KEYS)} keys.` : "There are no elections or locks here.",
          );
        }),
        pager(pages, page.value?.end),
      ),
    ],
  };
}

/** @param {Election} election */
function contenders({ name, kvs = [], more, count: total }) {
  const rows = kvs.map((kv, place) => ({
    key: kv.key,
    cells: [
      badge(place ? "waiting" : "leader"),
      bytesView(fromBase64(kv.value)),
      kv.lease ? link(address("leases", { id: hexId(kv.lease) }), code(hexId(kv.lease))) : "none",
      count(kv.create_revision),
    ],
  }));
  return h(
    "div",
    { key: name, class: "stack election" },
    h("h3", {}, bytesView(name)),
    table(["Place", "Value", "Lease", "Since revision"], rows, "The last contender has just left."),
    more && hint(`${count(Number(total) - kvs.length)} more are waiting.`),
  );
}

/**
 * The name of the election that a key contends in, if it does.
 * @param {KeyValue} kv
 */
function electionOf({ key, lease }) {
  const bytes = fromBase64(key);
  const suffix = `/${hexId(lease)}`;
  return lease && bytes.endsWith(suffix) ? bytes.slice(0, -suffix.length) : undefined;
}

/**
 * @param {string} prefix
 * @param {string} after
 */
async function readPage(prefix, after) {
  const { kvs = [], more } = await call("kv/range", {
    ...prefixRange(prefix, after),
    limit: SCAN_KEYS,
    keys_only: true,
  });
  /** @type {Set<string>} */
  const names = new Set();
  let last = more ? kvs.at(-1) : undefined;
  for (const [index, kv] of kvs.entries()) {
    const name = electionOf(kv);
    if (name === undefined || names.has(name)) continue;
    if (names.size === PAGE_ELECTIONS) {
      last = kvs[index - 1];
      break;
    }
    names.add(name);
  }
  const oldestFirst = { sort_target: "CREATE", sort_order: "ASCEND", limit: CONTENDERS_SHOWN_MAX };
  const elections = await Promise.all(
    [...names].map(async (name) => ({
      name,
      ...(await call("kv/range", { ...prefixRange(`${name}/`), ...oldestFirst })),
    })),
  );
  return { elections, end: last && fromBase64(last.key) };
}
