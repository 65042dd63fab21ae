// The filter by prefix.

/** @import { Span } from "./grants.js" */
import { fromHex, prefixEnd, toHex } from "./bytes.js";
import { h } from "./dom.js";
import { BytesField } from "./field.js";
import { NO_END } from "./grants.js";
import { address, bytesView, hint, link } from "./widgets.js";

const GRANTS_SHOWN_MAX = 20;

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

  /** @param {string} section */
  constructor(section) {
    this.section = section;
  }

  /** @param {URLSearchParams} query */
  follow(query) {
    const prefix = bytesIn(query, "prefix");
    if (prefix !== this.prefix) this.#field = new BytesField("prefix", "Prefix", prefix);
    this.prefix = prefix;
    return prefix;
  }

  /** @param {string} prefix */
  #address(prefix) {
    return address(this.section, { prefix: toHex(prefix) });
  }

  /** @param {Span} grant */
  #grant({ start, end }) {
    if (end === `${start}\0`) return [link(address("keys", { key: toHex(start) }), bytesView(start))];
    if (end === prefixEnd(start)) return ["all under ", link(this.#address(start), bytesView(start))];
    return ["from ", bytesView(start), ...(end === NO_END ? [" on"] : [" up to ", bytesView(end)])];
  }

  /** @param {Span[]} [grants] Those of the user, if they leave keys out of the list. */
  render(grants) {
    const onsubmit = () => {
      const prefix = this.#field.read();
      if (prefix !== null) location.hash = this.#address(prefix);
    };
    const shown = grants?.slice(0, GRANTS_SHOWN_MAX) ?? [];
    return [
      h("form", { class: "row", role: "search", onsubmit }, this.#field.render(), h("button", {}, "Filter")),
      grants &&
        hint(
          "This lists only what you may read: ",
          shown.flatMap((grant, index) => [index > 0 && "; ", ...this.#grant(grant)]),
          grants.length > shown.length && `; and ${grants.length - shown.length} more`,
        ),
    ];
  }
}
