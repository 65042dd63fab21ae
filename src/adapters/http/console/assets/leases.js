// The leases, with their time and their keys.

/** @import { Lease, View } from "./types.js" */
import { call } from "./api.js";
import { fromBase64, toHex } from "./bytes.js";
import { h } from "./dom.js";
import { count, duration, hexId } from "./format.js";
import { confirmed } from "./question.js";
import { Actions, Live, Pages } from "./state.js";
import {
  address,
  button,
  bytesView,
  card,
  code,
  facts,
  hint,
  link,
  loaded,
  outcomeOf,
  pager,
  table,
} from "./widgets.js";

const PAGE_LEASES = 20;
const KEYS_SHOWN_MAX = 200;

/** @returns {View} */
export function leasesView() {
  const pages = new Pages();
  /** @type {Live<{leases: Lease[], total: number, end?: string}>} */
  const page = new Live();
  /** @type {Live<Lease>} */
  const chosen = new Live();
  const actions = new Actions();

  /** @param {Lease} lease */
  async function revoke({ ID, keys = [] }) {
    const consequence = `Its keys are deleted with it, and it has ${count(keys.length)} now.`;
    if (!(await confirmed("Revoke", code(hexId(ID)), consequence))) return;
    await actions.run(() => call("lease/revoke", { ID }).then(() => `Revoked ${hexId(ID)}.`));
  }

  /** @param {Lease} lease */
  function details(lease) {
    if (hasEnded(lease)) return hint("This lease has ended.");
    const keys = lease.keys ?? [];
    const rows = keys
      .map(fromBase64)
      .sort()
      .slice(0, KEYS_SHOWN_MAX)
      .map((key) => ({
        key,
        cells: [link(address("keys", { prefix: toHex(key), key: toHex(key) }), bytesView(key))],
      }));
    return [
      facts({ Left: duration(lease.TTL), TTL: duration(lease.grantedTTL), Keys: count(keys.length) }),
      table(["Key"], rows, "It has no keys."),
      keys.length > rows.length && hint(`${count(keys.length - rows.length)} more are not shown.`),
      h(
        "div",
        {},
        button("Revoke", () => revoke(lease), { class: "danger" }),
      ),
    ];
  }

  return {
    refresh(query) {
      const [after, ID] = [pages.after(""), idIn(query)];
      return Promise.all([
        page.load([after], () => readPage(after)),
        ID && chosen.load([ID], () => call("lease/timetolive", { ID, keys: true })),
      ]);
    },
    render(query) {
      const id = idIn(query);
      const row = (/** @type {Lease} */ { ID, TTL, grantedTTL }) => ({
        key: ID,
        isChosen: ID === id,
        cells: [link(address("leases", { id: hexId(ID) }), code(hexId(ID))), duration(TTL), duration(grantedTTL)],
      });
      const list = card(
        "leases",
        "Leases",
        [page.value && hint(`${count(page.value.total)} in all`)],
        outcomeOf(actions),
        loaded(page, ({ leases }) => table(["Lease", "Left", "TTL"], leases.map(row), "There are no leases here.")),
        pager(pages, page.value?.end),
      );
      const close = button("Close", () => (location.hash = address("leases")));
      return [
        h("div", { class: "split" }, list, id && card("lease", code(hexId(id)), [close], loaded(chosen, details))),
      ];
    },
  };
}

/** @param {URLSearchParams} query */
function idIn(query) {
  const [, sign, digits] = /^(-?)([0-9a-f]{1,16})$/.exec(query.get("id") ?? "") ?? [];
  return digits && `${sign}${BigInt(`0x${digits}`)}`;
}

/** @param {Lease} lease */
function hasEnded({ TTL, grantedTTL }) {
  return TTL === "-1" && !grantedTTL;
}

/** @param {string} after */
async function readPage(after) {
  const { leases: all = [] } = await call("lease/leases");
  const ids = all.map(({ ID }) => BigInt(ID)).filter((id) => !after || id > BigInt(after));
  const shown = ids
    .sort((a, b) => (a < b ? -1 : 1))
    .slice(0, PAGE_LEASES)
    .map(String);
  const leases = await Promise.all(shown.map((ID) => call("lease/timetolive", { ID })));
  const end = ids.length > shown.length ? shown.at(-1) : undefined;
  return { leases: leases.filter((lease) => !hasEnded(lease)), total: all.length, end };
}
