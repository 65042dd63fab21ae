// The services, and the instances and actions of the one that is open.

/** @import { Instance, Service, Services, View } from "./types.js" */
import { call } from "./api.js";
import { h, submitted } from "./dom.js";
import { Logs } from "./logs.js";
import { confirmed } from "./question.js";
import { Actions, Live, reload } from "./state.js";
import { address, badge, button, card, code, link, loaded, outcomeOf, table } from "./widgets.js";

/** Each action, with what to warn of first. */
const CONTROLS = {
  Start: "",
  Pause: "Its instances leave the registry, and do no work until it is started.",
  Restart: "Its instances are replaced, a few at a time.",
  Stop: "All its instances stop.",
  Remove: "Its spec is deleted. It has to be stopped first.",
};

/** @returns {View} */
export function servicesView() {
  /** @type {Live<Services>} */
  const all = new Live();
  /** @type {Live<Services>} */
  const chosen = new Live();
  const actions = new Actions();
  const logs = new Logs();
  let opened = "";

  /**
   * @param {string} verb
   * @param {string} name
   * @param {string} warning
   * @param {number} [instances]
   */
  async function control(verb, name, warning, instances) {
    if (warning && !(await confirmed(verb, code(name), warning))) return;
    const action = verb.toLowerCase();
    await actions.run(async () => {
      await call("service/control", { name, action, instances });
      if (action !== "remove") return `Asked ${name} to ${action}${instances === undefined ? "" : ` to ${instances}`}.`;
      location.hash = address("services");
      return `Removed ${name}.`;
    });
  }

  /** @param {boolean} unlock */
  async function setLock(unlock) {
    if (!unlock && !(await confirmed("Lock", "all services", "Nothing starts or restarts until they are unlocked.")))
      return;
    await actions.run(() => call("service/lock", { unlock }).then(() => (unlock ? "Unlocked." : "")));
  }

  /** @param {Service} service */
  function details({ name, wanted = 0, notes = [], instances = [] }) {
    const scale = (/** @type {Event} */ event) => {
      const target = Number(submitted(event, "instances"));
      return control("Scale", name, target < wanted ? `It goes from ${wanted} instances to ${target}.` : "", target);
    };
    const number = { id: "instances", name: "instances", type: "number", min: 0, required: true, placeholder: wanted };
    const buttons = Object.entries(CONTROLS).map(([verb, warning]) =>
      button(verb, () => control(verb, name, warning), { class: verb === "Remove" && "danger" }),
    );
    const scaler = h(
      "form",
      { key: name, class: "tools push", onsubmit: scale },
      h("label", { for: "instances" }, "Instances"),
      h("input", number),
      h("button", {}, "Scale"),
    );
    const headings = ["Instance", "State", "Health", "Host", "Address", "PID", "Crashes", "Version", "Note"];
    return [
      h("div", { class: "tools" }, buttons, scaler),
      h(
        "div",
        { class: "stack" },
        notes.map((note) => h("p", { class: "notice warn" }, note)),
      ),
      table(headings, instances.map(instanceRow), "It has no instances."),
    ];
  }

  return {
    async refresh(query) {
      const name = query.get("name") ?? "";
      // What came of an action on one service must not be read as news of the next.
      if (name && name !== opened) actions.outcome = "";
      opened = name;
      logs.choose(name);
      await Promise.all([
        all.load([], () => call("service/status")),
        name && chosen.load([name], () => call("service/status", { name })),
      ]);
      logs.follow(chosen.value?.services?.[0]);
    },
    pause: () => logs.pause(),
    render(query) {
      const name = query.get("name");
      const isLocked = Boolean(all.value?.locked);
      const headings = ["Service", "State", "Desired", "Healthy", "Running", "Pending", "Version"];
      const list = card(
        "services",
        "Services",
        [all.value && button(isLocked ? "Unlock" : "Lock", () => setLock(isLocked))],
        isLocked && h("p", { class: "notice warn" }, "Services are locked: nothing starts or restarts."),
        loaded(all, ({ services = [] }) => {
          const rows = services.map((service) => ({ ...serviceRow(service), isChosen: service.name === name }));
          return table(headings, rows, "There are no services. Add one with “quorate service apply”.");
        }),
      );
      if (!name) return [list, outcomeOf(actions)];
      const toggleLogs = () => {
        logs.toggle();
        reload();
      };
      const tools = [
        button("Logs", toggleLogs, { "aria-pressed": String(logs.isOpen) }),
        button("Close", () => (location.hash = address("services"))),
      ];
      const body = loaded(chosen, ({ services = [] }) => services.flatMap(details));
      return [list, card("service", name, tools, outcomeOf(actions), body), logs.render()];
    },
  };
}

/** @param {Service} service */
function serviceRow({ name, state, desired, healthy = 0, wanted = 0, running = 0, pending = 0, version }) {
  const title = link(address("services", { name }), name);
  return {
    key: name,
    cells: [title, badge(state), desired, `${healthy} of ${wanted}`, running, pending, code(version)],
  };
}

/** @param {Instance} instance */
function instanceRow({ id = 0, state, healthy, host, address: where, pid, crashes = 0, version, token, note }) {
  const health = healthy ? badge("healthy") : "–";
  // While it moves, an instance is on two hosts.
  const key = `${id} ${host} ${token}`;
  return { key, cells: [id, badge(state), health, host, code(where), pid, crashes, code(version), note] };
}
