// The services, below the one that is open.

/** @import { Service, Services, View } from "./types.js" */
import { act } from "./actions.js";
import { Code, call, hasCode } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { h } from "./dom.js";
import { readableKeys } from "./grants.js";
import { confirmed } from "./question.js";
import { ServicePanel, wantedOf } from "./service.js";
import { Live } from "./state.js";
import { address, badge, button, card, code, hint, link, loaded, table, unknown } from "./widgets.js";

const HEADINGS = ["Service", "State", "Desired", "Healthy", "Running", "Pending", "Version"];
const SPECS = "/quorate/services/";
/** A user who may not list the services costs a request for each. */
const GRANTED_SERVICES_MAX = 50;

/** @returns {View} */
export function servicesView() {
  /** @type {Live<Services & {caveat?: string}>} */
  const all = new Live();
  /** @type {ServicePanel | undefined} */
  let panel;

  /** @param {boolean} unlock */
  async function setLock(unlock) {
    const consequence = () => !all.value?.locked && "Nothing starts or restarts until they are unlocked.";
    if (!unlock && !(await confirmed("Lock", "all services", consequence))) return;
    act({
      subject: "service lock",
      title: [unlock ? "Unlocking the services" : "Locking the services"],
      send: () => call("service/lock", { unlock }).then(() => [`${unlock ? "Unlocked" : "Locked"} the services.`]),
    });
  }

  return {
    source: all,
    opened: (query) => query.get("name") && "#service h2",
    refresh(query) {
      const name = query.get("name");
      if (name !== panel?.name) {
        panel?.logs.close();
        panel = name ? new ServicePanel(name) : undefined;
      }
      return Promise.all([all.load([], readServices), panel?.refresh()]);
    },
    pause: () => panel?.logs.pause(),
    close: () => panel?.logs.close(),
    render() {
      const isLocked = Boolean(all.value?.locked);
      const list = card(
        "services",
        "Services",
        [all.value && button(isLocked ? "Unlock" : "Lock", () => setLock(isLocked))],
        isLocked && h("p", { class: "notice warn" }, "Services are locked: nothing starts or restarts."),
        loaded(all, ({ services = [], caveat }) => {
          const rows = services.map((service) => ({ ...serviceRow(service), isChosen: service.name === panel?.name }));
          return [
            caveat && hint(caveat),
            table(HEADINGS, rows, "There are no services. Add one with “quorate service apply”."),
          ];
        }),
      );
      return [...(panel?.render() ?? []), list];
    },
  };
}

async function readServices() {
  try {
    return await call("service/status");
  } catch (error) {
    if (!hasCode(error, Code.denied)) throw error;
    const { kvs = [], more } = await readableKeys(SPECS, "", GRANTED_SERVICES_MAX);
    if (!kvs.length) throw error;
    const names = kvs.map(({ key }) => fromBase64(key).slice(SPECS.length));
    const answers = await Promise.all(names.map((name) => call("service/status", { name })));
    return {
      services: answers.flatMap(({ services = [] }) => services),
      locked: answers[0]?.locked,
      caveat: `This lists only ${more ? `the first ${names.length} of ` : ""}the services that you may read.`,
    };
  }
}

/** @param {Service} service */
function serviceRow(service) {
  const { name, state, desired, healthy = 0, running = 0, pending = 0, version } = service;
  const wanted = wantedOf(service);
  const ifKnown = (/** @type {string | number | undefined} */ value) => (wanted === undefined ? unknown() : value);
  const title = link(address("services", { name }), name);
  const health = [`${healthy} of `, ifKnown(wanted)];
  return {
    key: name,
    cells: [title, badge(state), ifKnown(desired), health, running, ifKnown(pending), code(version)],
  };
}
