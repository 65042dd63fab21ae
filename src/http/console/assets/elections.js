// Elections and locks. Nothing lists them, so they are found by their keys: `<name>/<lease in hex>`.

/** @import { Span } from "./grants.js" */
/** @import { KeyValue, Range, View } from "./types.js" */
import { Code, call, hasCode } from "./api.js";
import { fromBase64, prefixRange } from "./bytes.js";
import { h } from "./dom.js";
import { count, hexId } from "./format.js";
import { readableKeys } from "./grants.js";
import { leaseLink } from "./leases.js";
import { PrefixFilter } from "./prefix.js";
import { Live, Pages } from "./state.js";
import { badge, bytesView, card, hint, loaded, pager, table } from "./widgets.js";

const SCAN_KEYS = 5_000;
const PAGE_ELECTIONS = 10;
const CONTENDERS_SHOWN_MAX = 20;

/** @typedef {Range & {name: string, isDenied?: boolean}} Election */

/** @returns {View} */
export function electionsView() {
  const filter = new PrefixFilter("elections");
  const pages = new Pages();
  /** @type {Live<{elections: Election[], end?: string, grants?: Span[]}>} */
  const page = new Live();
  return {
    source: page,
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
        filter.render(page.value?.grants),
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
function contenders({ name, kvs = [], more, count: total, isDenied }) {
  const rows = kvs.map((kv, place) => ({
    key: kv.key,
    cells: [
      badge(place ? "waiting" : "leader"),
      bytesView(fromBase64(kv.value)),
      kv.lease ? leaseLink(kv.lease) : "none",
      count(kv.create_revision),
    ],
  }));
  return h(
    "div",
    { key: name, class: "stack election" },
    h("h3", {}, bytesView(name)),
    isDenied
      ? hint("Its leader is unknown, since you may not read all its keys.")
      : table(["Place", "Value", "Lease", "Since revision"], rows, "The last contender has just left."),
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
  const { kvs = [], more, grants } = await readableKeys(prefix, after, SCAN_KEYS);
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
  const elections = await Promise.all([...names].map(readElection));
  return { elections, grants, end: last && fromBase64(last.key) };
}

/**
 * @param {string} name
 * @returns {Promise<Election>}
 */
async function readElection(name) {
  const oldestFirst = { sort_target: "CREATE", sort_order: "ASCEND", limit: CONTENDERS_SHOWN_MAX };
  try {
    return { name, ...(await call("kv/range", { ...prefixRange(`${name}/`), ...oldestFirst })) };
  } catch (error) {
    if (hasCode(error, Code.denied)) return { name, isDenied: true };
    throw error;
  }
}
