// Chooses the view from the address, draws it, and keeps it fresh while the tab is seen.

/** @import { Place } from "./navigation.js" */
/** @import { View } from "./types.js" */
import { abandonActions, expireNotices, isUnderWay, renderNotices } from "./actions.js";
import { Cluster } from "./cluster.js";
import { h, patch } from "./dom.js";
import { electionsView } from "./elections.js";
import { duration } from "./format.js";
import { hostsView } from "./hosts.js";
import { keysView } from "./keys.js";
import { leasesView } from "./leases.js";
import { drawLogin } from "./login.js";
import { followAddress, place } from "./navigation.js";
import { overviewView, verdict } from "./overview.js";
import { drawQuestion, mayDiscard, withdrawQuestion } from "./question.js";
import { servicesView } from "./services.js";
import { session, setLogin } from "./session.js";
import { changes } from "./state.js";
import { address, button } from "./widgets.js";
import { znodesView } from "./znodes.js";

const POLL_MS = 2_000;
/** Ages grow and notices expire while no answer comes. */
const REDRAW_MS = 1_000;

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
const notices = /** @type {HTMLElement} */ (document.getElementById("notices"));

let { user } = session;
let cluster = new Cluster();
let section = sectionAt(place);
let view = section.open(cluster);

/** @param {Place} target */
function sectionAt(target) {
  return SECTIONS.find(({ name }) => name === target.section) ?? SECTIONS[0];
}

function chooseView() {
  // Nothing that one user has read or asked for may be left for the next.
  const isOtherUser = user !== session.user;
  if (isOtherUser) {
    [user, cluster] = [session.user, new Cluster()];
    abandonActions();
    withdrawQuestion();
  }
  if (!isOtherUser && sectionAt(place) === section) return;
  view.close?.();
  main.replaceChildren();
  section = sectionAt(place);
  view = section.open(cluster);
}

/** What the end of the page or of the login would lose. */
function loss() {
  return (
    view.loss?.() ?? (isUnderWay() ? "An action has had no answer yet. Those after it will not be sent." : undefined)
  );
}

async function logOut() {
  if (!(await mayDiscard(loss))) return;
  setLogin("", "");
  void refresh();
}

function onMove() {
  const chosenBefore = /** @type {HTMLElement | null} */ (main.querySelector("tr[aria-current] a"));
  withdrawQuestion();
  expireNotices();
  void refresh();
  const isBackInList = chosenBefore?.isConnected && !view.opened?.(place.query);
  if (isBackInList) chosenBefore.focus();
  else showOpened();
}

/** What a link opens is at the top of the page, however far down the link is. */
function showOpened() {
  scrollTo(0, 0);
  const selector = view.opened?.(place.query);
  if (selector) /** @type {HTMLElement | null} */ (main.querySelector(selector))?.focus({ preventScroll: true });
}

/** @param {MouseEvent} event */
function onClick(event) {
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (!isPlain || /** @type {Element} */ (event.target).closest("a")?.href !== location.href) return;
  // The browser would report no move, and would wipe the number of the history's entry.
  event.preventDefault();
  showOpened();
}

function age() {
  const { ageMs } = view.source;
  return ageMs !== undefined && `Updated ${duration(ageMs / 1000)} ago`;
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
      h("span", { id: "age" }, age()),
      h("span", { id: "verdict", role: "status" }, !session.isWanted && verdict(cluster)),
      session.token && [h("span", { id: "user" }, session.user), button("Log out", logOut)],
    ),
  ]);
  patch(main, session.isWanted && !session.user ? [] : view.render(place.query));
  patch(notices, renderNotices());
  drawQuestion();
  drawLogin(Boolean(view.loss?.()));
}

function isPolling() {
  return !document.hidden && !session.isWanted;
}

function refresh() {
  chooseView();
  const done = session.isWanted ? undefined : view.refresh(place.query);
  if (!cluster.live.isLoading && (!cluster.live.value || cluster.live.isStale)) void sampleCluster();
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
followAddress((target) => view.loss?.(sectionAt(target) === section ? target.query : undefined), onMove);
addEventListener("click", onClick);
addEventListener("beforeunload", (event) => loss() && event.preventDefault());
document.addEventListener("visibilitychange", () => (document.hidden ? view.pause?.() : refresh()));
void refresh();
poll(refresh);
poll(sampleCluster);
setInterval(() => document.hidden || draw(), REDRAW_MS);
