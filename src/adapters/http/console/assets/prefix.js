// The filter by prefix, which offers a user the prefixes that their roles may read.

import { call } from "./api.js";
import { fromBase64, fromHex, prefixEnd, toHex } from "./bytes.js";
import { h } from "./dom.js";
import { BytesField } from "./field.js";
import { session } from "./session.js";
import { Live } from "./state.js";
import { address, bytesView, hint, link } from "./widgets.js";

/**
 * Bytes travel in the address as hex.
 * @param {URLSearchParams} query
 * @param {string} name
 */
export function bytesIn(query, name) {
  return fromHex(query.get(name) ?? "") ?? "";
}

export class PrefixFilter {
  prefix = "";
  #field = new BytesField("prefix", "Prefix", "");
  /** @type {Live<string[]>} */
  #granted = new Live();

  /** @param {string} section */
  constructor(section) {
    this.section = section;
  }

  /** @param {URLSearchParams} query */
  follow(query) {
    const prefix = bytesIn(query, "prefix");
    if (prefix !== this.prefix) this.#field = new BytesField("prefix", "Prefix", prefix);
    this.prefix = prefix;
    if (session.token && !this.#granted.value) void this.#granted.load([], grantedPrefixes);
    return prefix;
  }

  /** @param {string} prefix */
  #address(prefix) {
    return address(this.section, { prefix: toHex(prefix) });
  }

  render() {
    const onsubmit = () => {
      const prefix = this.#field.read();
      if (prefix !== null) location.hash = this.#address(prefix);
    };
    const offers = (this.#granted.value ?? []).flatMap((prefix) => [
      " ",
      link(this.#address(prefix), bytesView(prefix)),
    ]);
    return [
      h("form", { class: "row", role: "search", onsubmit }, this.#field.render(), h("button", {}, "Filter")),
      offers.length > 0 && hint("You may read:", offers),
    ];
  }
}

async function grantedPrefixes() {
  const { roles = [] } = await call("auth/user/get", { name: session.user });
  if (roles.includes("root")) return [];
  const answers = await Promise.all(roles.map((role) => call("auth/role/get", { role })));
  const prefixes = answers
    .flatMap(({ perm = [] }) => perm)
    .filter((grant) => grant.permType !== "WRITE" && fromBase64(grant.range_end) === prefixEnd(fromBase64(grant.key)))
    .map((grant) => fromBase64(grant.key));
  return [...new Set(prefixes)].sort();
}
