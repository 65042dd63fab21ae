// The hosts that run agents, or once did.

/** @import { Host, View } from "./types.js" */
import { act } from "./actions.js";
import { call } from "./api.js";
import { h } from "./dom.js";
import { rounded, size } from "./format.js";
import { confirmed } from "./question.js";
import { Live } from "./state.js";
import { advice, badge, button, card, code, loaded, table, unknown } from "./widgets.js";

const HEADINGS = ["Host", "State", "Address", "Instances", "CPU", "Memory", "Labels", "Limits", "Action"];

/** @returns {View} */
export function hostsView() {
  /** @type {Live<{hosts?: Host[]}>} */
  const all = new Live();
  const find = (/** @type {string} */ name) => all.value?.hosts?.find((host) => host.name === name);

  /**
   * @param {string} name
   * @param {string} doing
   * @param {() => Promise<string>} request Gives the words for its success.
   */
  function change(name, doing, request) {
    const standing = () => JSON.stringify([find(name)?.state, find(name)?.instances]);
    const before = standing();
    act({
      subject: `host ${name}`,
      title: [`${doing} ${name}`],
      send: async () => [await request()],
      isRefusalOutdated: () => standing() !== before,
    });
  }

  /** @param {string} name */
  async function drain(name) {
    const consequence = () => mayBeUndrained(find(name)) && "Its instances move to other hosts, and it gets no more.";
    if (!(await confirmed("Drain", code(name), consequence))) return;
    change(name, "Draining", () => call("host/drain", { name }).then(() => `Asked ${name} to drain.`));
  }

  /** @param {string} name */
  function undrain(name) {
    const request = () => call("host/drain", { name, undrain: true }).then(() => `${name} is no longer drained.`);
    change(name, "Undraining", request);
  }

  /** @param {string} name */
  async function forget(name) {
    const consequence = () => {
      const host = find(name);
      return host && !host.has_agent && "It leaves the list, and is no longer reported. It returns if its agent does.";
    };
    if (!(await confirmed("Forget", code(name), consequence))) return;
    change(name, "Forgetting", () => call("host/forget", { name }).then(() => `Forgot ${name}.`));
  }

  /** @param {Host} host */
  function row(host) {
    const { name, state, has_agent } = host;
    // A host that has never told its address has told nothing, and otherwise what is left out is zero.
    const isKnown = Boolean(host.address);
    const labels = Object.entries(host.labels ?? {}).map((pair) => pair.join("="));
    const tools = [
      mayBeUndrained(host) && button("Drain", () => drain(name)),
      mayBeDrained(host) && button("Undrain", () => undrain(name)),
      !has_agent && button("Forget", () => forget(name), { class: "danger" }),
    ];
    const cells = [
      [h("strong", {}, name), h("small", {}, host.datacenter)],
      [badge(state), !has_agent && h("small", {}, "no agent")],
      isKnown ? [code(host.address), !has_agent && h("small", {}, "last known")] : unknown(),
      host.instances ?? 0,
      [`${rounded(host.cpu_used ?? 0)} of `, isKnown ? rounded(host.cpu ?? 0) : unknown()],
      [`${size(host.memory_used)} of `, isKnown ? size(host.memory) : unknown()],
      labels.length ? code(labels.sort().join(" ")) : has_agent ? "none" : unknown(),
      limits(host),
      h("div", { class: "tools" }, tools),
    ];
    return { key: name, cells };
  }

  const list = (/** @type {{hosts?: Host[]}} */ { hosts = [] }) =>
    table(HEADINGS, hosts.map(row), "There are no hosts. Add one with “quorate agent”.");
  return {
    source: all,
    refresh: () => all.load([], () => call("host/list")),
    render: () => [card("hosts", "Hosts", [], loaded(all, list))],
  };
}

/** @param {Host | undefined} host */
function mayBeUndrained(host) {
  return host?.state === "ready" || host?.state === "lost";
}

/**
 * The state of a lost host that has instances does not say whether it is drained.
 * @param {Host} host
 */
function mayBeDrained({ state, instances }) {
  return state === "lost" ? Boolean(instances) : state !== "ready";
}

/** @param {Host} host */
function limits({ has_agent, unenforced }) {
  if (!has_agent) return unknown();
  return unenforced ? ["only counted", h("small", {}, advice(unenforced))] : "enforced";
}
