// Chooses the view from the address, draws it, and keeps it fresh while the tab is seen.

/** @import { View } from "./types.js" */
import { Cluster } from "./cluster.js";
import { h, patch } from "./dom.js";
import { electionsView } from "./elections.js";
import { hostsView } from "./hosts.js";
import { keysView } from "./keys.js";
import { leasesView } from "./leases.js";
import { drawLogin } from "./login.js";
import { overviewView, verdict } from "./overview.js";
import { servicesView } from "./services.js";
import { session, setLogin } from "./session.js";
import { changes } from "./state.js";
import { address, button } from "./widgets.js";
import { znodesView } from "./znodes.js";

const POLL_MS = 2_000;

/** @typedef {{name: string, title: string, open: (cluster: Cluster) => View}} Section */

/** @type {[Section, ...Section[]]} */
const SECTIONS = [
  { name: "overview", title: "Overview", open: overviewView },
  { name: "keys", title: "Keys", open: keysView },
  { name: "leases", title: "Leases", open: leasesView },
  { name: "elections", title: "Elections", open: electionsView },
  { name: "services", title: "Services", open: servicesView },
  { name: "hosts", title: "Hosts", open: hostsView },
  { name: "znodes", title: "Znodes", open: znodesView },
];

const bar = /** @type {HTMLElement} */ (document.getElementById("bar"));
const main = /** @type {HTMLElement} */ (document.getElementById("view"));

let { user } = session;
let cluster = new Cluster();
let section = SECTIONS[0];
let view = section.open(cluster);
let query = new URLSearchParams();

function followAddress() {
  const [, name, search] = /^#\/(\w*)\??(.*)$/.exec(location.hash) ?? [];
  const wanted = SECTIONS.find((candidate) => candidate.name === name) ?? SECTIONS[0];
  query = new URLSearchParams(search);
  // Nothing that one user has read may be left for the next.
  const isOtherUser = user !== session.user;
  if (isOtherUser) [user, cluster] = [session.user, new Cluster()];
  if (!isOtherUser && wanted === section) return;
  view.pause?.();
  main.replaceChildren();
  section = wanted;
  view = section.open(cluster);
}

function logOut() {
  setLogin("", "");
  void refresh();
}

function draw() {
  document.title = `${section.title} · Quorate`;
  const tabs = SECTIONS.map(({ name, title }) =>
    h("a", { href: address(name), "aria-current": name === section.name && "page" }, title),
  );
  patch(bar, [
    h("h1", {}, h("img", { src: "icon.svg", alt: "" }), "Quorate"),
    h("nav", { "aria-label": "Sections" }, tabs),
    h(
      "div",
      { class: "tools push" },
      h("span", { id: "verdict", role: "status" }, !session.isWanted && verdict(cluster)),
      session.token && [h("span", { id: "user" }, session.user), button("Log out", logOut)],
    ),
  ]);
  patch(main, session.isWanted && !session.user ? [] : view.render(query));
  drawLogin();
}

function isPolling() {
  return !document.hidden && !session.isWanted;
}

function refresh() {
  followAddress();
  const done = session.isWanted ? undefined : view.refresh(query);
  if (!cluster.live.value) void sampleCluster();
  draw();
  return done;
}

/** The overview does this as its own refresh. */
function sampleCluster() {
  return isPolling() && section !== SECTIONS[0] ? cluster.refresh() : undefined;
}

/**
 * Waits for each round before the next, so that a slow member is not asked more and more.
 * @param {() => Promise<unknown> | undefined} round
 */
function poll(round) {
  setTimeout(async () => {
    try {
      if (isPolling()) await round();
    } finally {
      poll(round);
    }
  }, POLL_MS);
}

changes.addEventListener("draw", draw);
changes.addEventListener("reload", refresh);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => (document.hidden ? view.pause?.() : refresh()));
void refresh();
poll(refresh);
poll(sampleCluster);
