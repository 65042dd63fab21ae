// One service: its instances, its actions and its logs.

/** @import { Instance, Service, Services } from "./types.js" */
import { act, isUnderWay } from "./actions.js";
import { call } from "./api.js";
import { focus, h } from "./dom.js";
import { Logs } from "./logs.js";
import { place, replaceAddress } from "./navigation.js";
import { confirmed } from "./question.js";
import { ScaleForm } from "./scale.js";
import { Live, reload } from "./state.js";
import { address, badge, button, card, code, loaded, table, unknown } from "./widgets.js";

/** @type {{verb: string, doing: string, warning?: string}[]} */
const CONTROLS = [
  { verb: "Start", doing: "Starting" },
  {
    verb: "Pause",
    doing: "Pausing",
    warning: "Its instances leave the registry, and do no work until it is started.",
  },
  { verb: "Restart", doing: "Restarting", warning: "Its instances are replaced, a few at a time." },
  { verb: "Stop", doing: "Stopping", warning: "All its instances stop." },
  { verb: "Remove", doing: "Removing", warning: "Its spec is deleted. It has to be stopped first." },
];
const HEADINGS = ["Instance", "State", "Health", "Host", "Address", "PID", "Crashes", "Version", "Note"];

export class ServicePanel {
  /** @type {Live<Services>} */
  #status = new Live();
  /** How many actions have been answered, in all and before the status was asked for. */
  #answers = { all: 0, seen: 0 };
  #scaleForm = new ScaleForm((count) => this.#scale(count));

  /** @param {string} name */
  constructor(name) {
    this.name = name;
    this.subject = `service ${name}`;
    this.logs = new Logs(name);
  }

  get #service() {
    return this.#status.value?.services?.[0];
  }

  async refresh() {
    const { all } = this.#answers;
    await this.#status.load([], () => call("service/status", { name: this.name }));
    this.#answers.seen = Math.max(this.#answers.seen, all);
    this.logs.follow(this.#service);
  }

  /** @param {(typeof CONTROLS)[number]} control */
  async #control({ verb, doing, warning }) {
    if (warning && !(await confirmed(verb, code(this.name), () => this.#service && warning))) return;
    this.#send(verb.toLowerCase(), doing);
  }

  /** @param {number} count */
  async #scale(count) {
    const wanted = () => this.#service && wantedOf(this.#service);
    // The count on the page may not be the service's, and then a step up could be one down.
    const isBehind = () => isUnderWay(this.subject) || this.#answers.seen < this.#answers.all;
    const isInDoubt = () => wanted() === undefined || this.#status.isStale || isBehind();
    const consequence = () =>
      this.#service &&
      (isInDoubt() ? `Any instances beyond ${count} stop.` : `Its instances go from ${wanted()} to ${count}.`);
    const mayShrink = isInDoubt() || count < (wanted() ?? 0);
    if (mayShrink && !(await confirmed("Scale", code(this.name), consequence))) return false;
    this.#send("scale", "Scaling", count);
    return true;
  }

  /**
   * @param {string} action
   * @param {string} doing
   * @param {number} [instances]
   */
  #send(action, doing, instances) {
    const { name, subject } = this;
    const target = instances === undefined ? "" : ` to ${instances}`;
    const origin = place;
    const isEmpty = () => !this.#service?.instances?.length;
    const hadInstances = !isEmpty();
    const send = async () => {
      await call("service/control", { name, action, instances }).finally(() => this.#answers.all++);
      if (action !== "remove") return [`Asked ${name} to ${action}${target}.`];
      replaceAddress(origin, address("services"));
      return [`Removed ${name}.`];
    };
    const isRefusalOutdated = () => action === "remove" && hadInstances && isEmpty();
    act({ subject, title: [`${doing} ${name}${target}`], send, isRefusalOutdated });
  }

  /** @param {Service} service */
  #details(service) {
    const { notes = [], instances = [] } = service;
    const buttons = CONTROLS.map((control) =>
      button(control.verb, () => this.#control(control), { class: control.verb === "Remove" && "danger" }),
    );
    const [form, error] = this.#scaleForm.render(wantedOf(service));
    return [
      h("div", { key: this.name, class: "tools" }, buttons, form),
      error,
      h(
        "div",
        { class: "stack" },
        notes.map((note) => h("p", { class: "notice warn" }, note)),
      ),
      table(HEADINGS, instances.map(instanceRow), "It has no instances."),
    ];
  }

  #toggleLogs() {
    this.logs.toggle();
    reload();
    if (!this.logs.isOpen) return;
    focus("#logs h2");
    document.getElementById("logs")?.scrollIntoView({ block: "nearest" });
  }

  render() {
    const tools = [
      button("Logs", () => this.#toggleLogs(), { "aria-pressed": String(this.logs.isOpen) }),
      button("Close", () => (location.hash = address("services"))),
    ];
    const body = loaded(this.#status, ({ services = [] }) => services.flatMap((service) => this.#details(service)));
    return [card("service", this.name, tools, body), this.logs.render()];
  }
}

/**
 * A service whose record was never readable has no count.
 * @param {Service} service
 */
export function wantedOf({ state, version, wanted = 0 }) {
  return state === "invalid" && !version ? undefined : wanted;
}

/** @param {Instance} instance */
function instanceRow({ id = 0, state, healthy, host, address: where, pid, crashes = 0, version, token, note }) {
  const reported = [healthy ? badge("healthy") : "–", where && code(where), pid, crashes];
  // Its agent reports these, and has gone.
  const [health, ...process] = state === "lost" ? reported.map(unknown) : reported;
  // While it moves, an instance is on two hosts.
  const key = `${id} ${host} ${token}`;
  return { key, cells: [id, badge(state), health, host, ...process, version && code(version), note] };
}
