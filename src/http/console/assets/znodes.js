// The tree of znodes, to read.

/** @import { Acl, View, Znode, Znodes } from "./types.js" */
import { call } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { h, submitted } from "./dom.js";
import { count, duration, moment, size } from "./format.js";
import { Live, Pages } from "./state.js";
import { address, bytesView, card, code, facts, hint, link, loaded, pager, table } from "./widgets.js";

const PAGE_CHILDREN = 25;
/** In the order of their bits. */
const PERMISSIONS = ["read", "write", "create", "delete", "admin"];

/** @returns {View} */
export function znodesView() {
  const pages = new Pages();
  /** @type {Live<Znodes>} */
  const page = new Live();
  return {
    source: page,
    refresh(query) {
      const path = query.get("path") || "/";
      const after = pages.after(path);
      return page.load([path, after], () =>
        call("znode/list", { path, after, limit: PAGE_CHILDREN, without_data: true }),
      );
    },
    render(query) {
      const path = query.get("path") || "/";
      const { znode, below = [], more } = page.value ?? {};
      const onsubmit = (/** @type {Event} */ event) => (location.hash = addressOf(submitted(event, "path")));
      const input = h("input", {
        key: path,
        id: "path",
        name: "path",
        value: path,
        spellcheck: "false",
        autocomplete: "off",
      });
      const field = h("div", { class: "field" }, h("label", { for: "path" }, "Path"), input);
      const children = card(
        "znodes",
        "Znodes",
        [],
        h("form", { class: "row", onsubmit }, field, h("button", {}, "Go")),
        trail(path),
        loaded(page, () =>
          znode
            ? table(["Child", "Kind", "Children"], below.map(childRow), "It has no children.")
            : hint("There is no such znode."),
        ),
        pager(pages, more && below.at(-1)?.path),
      );
      return [
        h(
          "div",
          { class: "split" },
          children,
          znode && h("div", { class: `stack${page.isStale ? " stale" : ""}` }, details(znode)),
        ),
      ];
    },
  };
}

/** @param {string} path */
function addressOf(path) {
  return address("znodes", { path });
}

/** @param {string} path */
function trail(path) {
  const names = path.split("/").filter(Boolean);
  const steps = names.flatMap((name, index) => [
    " / ",
    link(addressOf(`/${names.slice(0, index + 1).join("/")}`), code(name)),
  ]);
  return h("nav", { class: "trail", "aria-label": "Ancestors" }, link(addressOf("/"), "Root"), steps);
}

/**
 * A zxid or a session, as ZooKeeper prints it.
 * @param {string | undefined} integer
 */
function hex(integer) {
  return code(`0x${BigInt.asUintN(64, BigInt(integer ?? 0)).toString(16)}`);
}

/** @param {Znode} znode */
function kindOf({ owner, container, ttl_ms }) {
  if (owner) return "ephemeral";
  if (container) return "container";
  return ttl_ms ? `TTL of ${duration(Number(ttl_ms) / 1000)}` : "persistent";
}

/**
 * Each creation of a child counts, and each deletion, in 32 bits.
 * @param {Znode} znode
 */
function childVersion({ creations = 0, children = 0 }) {
  return (2 * creations - children) | 0;
}

/** @param {Znode} child */
function childRow(child) {
  const name = child.path.slice(child.path.lastIndexOf("/") + 1);
  return { key: child.path, cells: [link(addressOf(child.path), code(name)), kindOf(child), count(child.children)] };
}

/**
 * @param {Acl} acl
 * @param {number} index
 */
function aclRow({ scheme, id, permissions = 0 }, index) {
  const granted = PERMISSIONS.filter((_, bit) => permissions & (1 << bit));
  return { key: index, cells: [scheme, code(id), granted.join(", ") || "none"] };
}

/** @param {Znode} znode */
function details(znode) {
  const data = fromBase64(znode.data);
  return card(
    "znode",
    code(znode.path),
    [],
    znode.data === undefined ? hint("Its data is null.") : bytesView(data, { multiline: true }),
    facts({
      Kind: kindOf(znode),
      ...(znode.owner ? { Session: hex(znode.owner) } : {}),
      Size: size(data.length),
      Children: count(znode.children),
    }),
    facts({ dataVersion: znode.version ?? 0, cversion: childVersion(znode), aclVersion: znode.acl_version ?? 0 }),
    facts({ czxid: hex(znode.czxid), mzxid: hex(znode.mzxid), pzxid: hex(znode.pzxid) }),
    facts({ Created: moment(znode.ctime_ms), Changed: moment(znode.mtime_ms) }),
    h("h3", {}, "ACL"),
    table(["Scheme", "Id", "Permissions"], (znode.acl ?? []).map(aclRow), "It has no entries."),
  );
}
