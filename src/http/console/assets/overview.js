// The members, what is wrong with them, and the charts.

/** @import { Cluster } from "./cluster.js" */
/** @import { Finding, MemberOverview, Overview, View } from "./types.js" */
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, hexId, latency, rounded, size } from "./format.js";
import { advice, badge, card, code, facts, hint, loaded, table, unknown } from "./widgets.js";

const NO_QUOTA = String(2n ** 64n - 1n);

/**
 * @param {Cluster} cluster
 * @returns {View}
 */
export function overviewView(cluster) {
  const charts = () =>
    h(
      "div",
      { class: "charts" },
      chart("Requests", cluster.samples, "rate", (rate) => `${rounded(rate)}/s`),
      chart("Mean latency", cluster.samples, "micros", latency),
      chart("Size", cluster.samples, "bytes", size),
    );
  return {
    source: cluster.live,
    refresh: () => cluster.refresh(),
    render: () => [
      loaded(cluster.live, (overview) =>
        overview.isPartial
          ? [members(overview, true), hint("Leaders, lag, findings and charts need the role root.")]
          : [findings(overview.findings ?? []), totals(overview), charts(), members(overview, false)],
      ),
    ],
  };
}

/**
 * The cluster in a word.
 * @param {Cluster} cluster
 */
export function verdict({ live: { value, error, isStale } }) {
  if (error) return badge("No answer", "bad");
  if (!value) return null;
  if (isStale) return badge("Waiting for an answer", "warn");
  if (value.isPartial) return value.alarms?.length ? badge("Alarm", "bad") : null;
  if (!value.has_quorum) return badge("No quorum", "bad");
  if (value.findings?.some(({ severity }) => severity === "CRITICAL")) return badge("Critical", "bad");
  return value.findings?.length ? badge("Needs attention", "warn") : badge("Healthy", "good");
}

/** @param {Finding[]} all */
function findings(all) {
  const notice = (/** @type {Finding} */ { severity, problem, remedy }) => {
    const [tone, word] = severity === "CRITICAL" ? ["bad", "Critical"] : ["warn", "Warning"];
    return h("p", { class: `notice ${tone}` }, h("strong", {}, `${word}: `, problem), h("br"), advice(remedy));
  };
  return all.length > 0 && h("div", { id: "findings", class: "stack" }, all.map(notice));
}

/** @param {Overview} overview */
function totals({ members: all = [] }) {
  const answering = all.filter(({ vitals }) => vitals);
  const newestFirst = answering.toSorted((a, b) => Number(b.vitals?.revision ?? 0) - Number(a.vitals?.revision ?? 0));
  const vitals = (answering.find(({ role }) => role === "LEADER") ?? newestFirst[0])?.vitals;
  const figure = (/** @type {"term" | "revision" | "keys" | "leases" | "znodes"} */ name) =>
    vitals ? count(vitals[name]) : unknown();
  const quota = vitals?.quota_bytes ?? NO_QUOTA;
  const figures = facts({
    "Members up": all.length ? `${answering.length} of ${all.length}` : unknown(),
    Term: figure("term"),
    Revision: figure("revision"),
    Keys: figure("keys"),
    Leases: figure("leases"),
    Znodes: figure("znodes"),
    Quota: !vitals ? unknown() : quota === NO_QUOTA ? "none" : size(quota),
  });
  return h("section", { id: "totals", class: "card", "aria-label": "Totals" }, figures);
}

/**
 * @param {Overview} overview
 * @param {boolean} isPartial
 */
function members({ members: all = [], alarms = [], has_quorum }, isPartial) {
  const row = (/** @type {MemberOverview} */ { member, role = "UNREACHABLE", lag, vitals }) => {
    const raised = alarms.filter(({ memberID }) => memberID === member.id).map(({ alarm = "" }) => badge(alarm, "bad"));
    const figures = vitals
      ? [
          size(vitals.size_bytes),
          vitals.sync_micros ? latency(vitals.sync_micros) : "–",
          duration(Number(vitals.uptime_ms ?? 0) / 1000),
          vitals.release,
        ]
      : [unknown(), unknown(), unknown(), unknown()];
    const cells = [
      [h("strong", {}, member.name ?? "not started"), h("small", {}, code(hexId(member.id)))],
      badge(role.toLowerCase()),
      [code(member.client_urls?.join(" ")), h("small", {}, member.datacenter)],
      // Without a quorum, this member may have missed an alarm.
      raised.length ? raised : isPartial || has_quorum ? "none" : unknown(),
    ];
    return {
      key: member.id,
      cells: isPartial ? cells : [...cells, lag === undefined ? unknown() : count(lag), ...figures],
    };
  };
  const headings = [
    "Member",
    "Role",
    "Address",
    "Alarms",
    ...(isPartial ? [] : ["Lag", "Size", "Sync", "Up", "Release"]),
  ];
  const sorted = all.toSorted((a, b) => (a.member.name ?? "").localeCompare(b.member.name ?? ""));
  // An alarm can name no member, or one that has left.
  const others = alarms.filter(({ memberID }) => !all.some(({ member }) => member.id === memberID));
  const tools = others.map(({ alarm = "" }) => badge(alarm, "bad"));
  return card(
    "members",
    "Members",
    tools,
    table(headings, sorted.map(row), "The members are unknown until this one has reached a quorum."),
  );
}
