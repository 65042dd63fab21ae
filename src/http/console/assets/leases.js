// The leases, with their time and their keys.

/** @import { Lease, View } from "./types.js" */
import { act } from "./actions.js";
import { Code, call, hasCode } from "./api.js";
import { fromBase64, toHex } from "./bytes.js";
import { h } from "./dom.js";
import { count, duration, leaseId } from "./format.js";
import { confirmed } from "./question.js";
import { Live, Pages } from "./state.js";
import { address, button, bytesView, card, code, facts, hint, link, loaded, pager, table, unknown } from "./widgets.js";

const PAGE_LEASES = 20;
const KEYS_SHOWN_MAX = 200;

/** @returns {View} */
export function leasesView() {
  const pages = new Pages();
  /** @type {Live<{leases: Lease[], total: number, end?: string}>} */
  const page = new Live();
  /** @type {Live<Lease & {areKeysDenied?: boolean}>} */
  const chosen = new Live();

  /** @param {string} ID */
  async function revoke(ID) {
    const id = leaseId(ID);
    const consequence = () => {
      const lease = chosen.value;
      if (!lease || hasEnded(lease)) return undefined;
      return `Its keys are deleted with it${lease.areKeysDenied ? "" : `, and it has ${count(lease.keys?.length)} now`}.`;
    };
    if (!(await confirmed("Revoke", code(id), consequence))) return;
    const send = () => call("lease/revoke", { ID }).then(() => [`Revoked ${id}.`]);
    act({ subject: `lease ${id}`, title: [`Revoking ${id}`], send });
  }

  /** @param {Lease & {areKeysDenied?: boolean}} lease */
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
      facts({
        Left: duration(lease.TTL),
        TTL: duration(lease.grantedTTL),
        Keys: lease.areKeysDenied ? unknown() : count(keys.length),
      }),
      table(["Key"], rows, lease.areKeysDenied ? "You may not read all its keys." : "It has no keys."),
      keys.length > rows.length && hint(`${count(keys.length - rows.length)} more are not shown.`),
      h(
        "div",
        {},
        button("Revoke", () => revoke(lease.ID), { class: "danger" }),
      ),
    ];
  }

  return {
    source: page,
    opened: (query) => idIn(query) && "#lease h2",
    refresh(query) {
      const [after, ID] = [pages.after(""), idIn(query)];
      return Promise.all([page.load([after], () => readPage(after)), ID && chosen.load([ID], () => readLease(ID))]);
    },
    render(query) {
      const id = idIn(query);
      const row = (/** @type {Lease} */ { ID, TTL, grantedTTL }) => ({
        key: ID,
        isChosen: ID === id,
        cells: [leaseLink(ID), duration(TTL), duration(grantedTTL)],
      });
      const list = card(
        "leases",
        "Leases",
        [page.value && hint(`${count(page.value.total)} in all`)],
        loaded(page, ({ leases }) => table(["Lease", "Left", "TTL"], leases.map(row), "There are no leases here.")),
        pager(pages, page.value?.end),
      );
      const close = button("Close", () => (location.hash = address("leases")));
      return [
        h("div", { class: "split" }, list, id && card("lease", code(leaseId(id)), [close], loaded(chosen, details))),
      ];
    },
  };
}

/** @param {string} ID */
export function leaseLink(ID) {
  return link(address("leases", { id: leaseId(ID) }), code(leaseId(ID)));
}

/** @param {URLSearchParams} query */
function idIn(query) {
  const [, sign, digits] = /^(-?)([0-9a-f]{1,16})$/i.exec(query.get("id") ?? "") ?? [];
  return digits && `${sign}${BigInt(`0x${digits}`)}`;
}

/** @param {Lease} lease */
export function hasEnded({ TTL, grantedTTL }) {
  return TTL === "-1" && !grantedTTL;
}

/** @param {string} ID */
async function readLease(ID) {
  try {
    return await call("lease/timetolive", { ID, keys: true });
  } catch (error) {
    if (!hasCode(error, Code.denied)) throw error;
    return { ...(await call("lease/timetolive", { ID })), areKeysDenied: true };
  }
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
