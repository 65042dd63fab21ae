// The hosts that run agents.

/** @import { Host, View } from "./types.js" */
import { call } from "./api.js";
import { h } from "./dom.js";
import { rounded, size } from "./format.js";
import { confirmed } from "./question.js";
import { Actions, Live } from "./state.js";
import { advice, badge, button, card, code, loaded, outcomeOf, table } from "./widgets.js";

const HEADINGS = ["Host", "State", "Address", "Instances", "CPU", "Memory", "Labels", "Limits", "Action"];

/** @returns {View} */
export function hostsView() {
  /** @type {Live<{hosts?: Host[]}>} */
  const all = new Live();
  const actions = new Actions();

  /**
   * @param {string} name
   * @param {boolean} undrain
   */
  async function drain(name, undrain) {
    if (!undrain && !(await confirmed("Drain", code(name), "Its instances move to other hosts, and it gets no more.")))
      return;
    await actions.run(async () => {
      await call("host/drain", { name, undrain });
      return undrain ? `${name} takes instances again.` : `Asked ${name} to drain.`;
    });
  }

  /** @param {Host} host */
  function row(host) {
    const { name, state } = host;
    // The state of a lost host does not say whether it is drained.
    const undrains = state === "lost" ? [false, true] : [state !== "ready"];
    const cells = [
      [h("strong", {}, name), h("small", {}, host.datacenter)],
      badge(state),
      code(host.address),
      host.instances ?? 0,
      `${rounded(host.cpu_used ?? 0)} of ${rounded(host.cpu ?? 0)}`,
      `${size(host.memory_used)} of ${size(host.memory)}`,
      code(
        Object.entries(host.labels ?? {})
          .map((pair) => pair.join("="))
          .sort()
          .join(" ") || "–",
      ),
      host.unenforced ? ["only counted", h("small", {}, advice(host.unenforced))] : state === "lost" ? "–" : "enforced",
      undrains.map((undrain) => button(undrain ? "Undrain" : "Drain", () => drain(name, undrain))),
    ];
    return { key: name, cells };
  }

  const list = (/** @type {{hosts?: Host[]}} */ { hosts = [] }) =>
    table(HEADINGS, hosts.map(row), "There are no hosts. Add one with “quorate agent”.");
  return {
    refresh: () => all.load([], () => call("host/list")),
    render: () => [card("hosts", "Hosts", [], outcomeOf(actions), loaded(all, list))],
  };
}
