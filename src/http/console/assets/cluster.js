// The state of the cluster. It is sampled in every view, so that the charts have a past.

/** @import { Overview } from "./types.js" */
import { Code, call, hasCode } from "./api.js";
import { Live } from "./state.js";

/** @typedef {{time: number, rate?: number, micros?: number, bytes?: number}} Sample */

export const WINDOW_MS = 300_000;
/** Samples closer than this are mostly noise, and those further apart than the next have a pause between them. */
const STEP_MS_MIN = 1_000;
export const STEP_MS_MAX = 20_000;
const ASK_AGAIN_MS = 30_000;

export class Cluster {
  /** @type {Live<Overview & {isPartial?: boolean}>} */
  live = new Live();
  /** @type {Sample[]} */
  samples = [];
  /** @type {Overview} */
  #sampled = {};
  #deniedUntil = 0;

  refresh() {
    return this.live.load([], async () => {
      if (performance.now() < this.#deniedUntil) return membersOnly();
      try {
        const overview = await call("cluster/overview");
        this.#sample(overview, performance.now());
        return overview;
      } catch (error) {
        if (!hasCode(error, Code.denied)) throw error;
        this.#deniedUntil = performance.now() + ASK_AGAIN_MS;
        return membersOnly();
      }
    });
  }

  /**
   * @param {Overview} overview
   * @param {number} time
   */
  #sample(overview, time) {
    const stepMs = time - (this.samples.at(-1)?.time ?? -Infinity);
    if (stepMs < STEP_MS_MIN) return;
    const sizes = overview.members?.flatMap(({ vitals }) => (vitals ? [Number(vitals.size_bytes ?? 0)] : [])) ?? [];
    const bytes = sizes.length ? Math.max(...sizes) : undefined;
    let [requests, micros, counted] = [0, 0, 0];
    for (const { member, vitals: now } of overview.members ?? []) {
      const before = this.#sampled.members?.find((other) => other.member.id === member.id)?.vitals;
      if (!now || !before) continue;
      const growth = (/** @type {"requests" | "request_micros" | "uptime_ms"} */ counter) =>
        Number(BigInt(now[counter] ?? 0) - BigInt(before[counter] ?? 0));
      // A restart sets the counters back.
      if (Math.min(growth("uptime_ms"), growth("requests"), growth("request_micros")) < 0) continue;
      counted++;
      requests += growth("requests");
      micros += growth("request_micros");
    }
    const rates =
      stepMs > STEP_MS_MAX || !counted
        ? {}
        : { rate: (requests * 1000) / stepMs, micros: requests ? micros / requests : undefined };
    this.samples = [...this.samples.filter((sample) => time - sample.time <= WINDOW_MS), { time, bytes, ...rates }];
    this.#sampled = overview;
  }
}

/** What any login may see. */
async function membersOnly() {
  const [{ members = [] }, { alarms }] = await Promise.all([call("cluster/member/list"), call("maintenance/alarm")]);
  return {
    isPartial: true,
    alarms,
    members: members.map(({ ID, name, clientURLs, isLearner }) => ({
      member: { id: ID, name, client_urls: clientURLs },
      role: isLearner ? "LEARNER" : "VOTER",
    })),
  };
}
