// One measure over time, from zero.

/** @import { Sample } from "./cluster.js" */
import { STEP_MS_MAX } from "./cluster.js";
import { h } from "./dom.js";
import { duration } from "./format.js";

const [WIDTH, HEIGHT] = [300, 100];
const SPAN_MS_MIN = 30_000;

/**
 * @param {string} title
 * @param {Sample[]} samples
 * @param {"rate" | "micros" | "bytes"} measure
 * @param {(value: number) => string} format
 */
export function chart(title, samples, measure, format) {
  const points = samples.flatMap(({ time, [measure]: value }, index) =>
    value === undefined ? [] : [{ time, value, index }],
  );
  const end = samples.at(-1)?.time ?? 0;
  const spanMs = Math.max(end - (points[0]?.time ?? 0), SPAN_MS_MIN);
  const peak = Math.max(0, ...points.map(({ value }) => value));

  /** @type {{x: string, y: string}[][]} A pause breaks the line, and so does a sample that lacks the measure. */
  const runs = [];
  points.forEach(({ time, value, index }) => {
    const before = samples[index - 1];
    if (before?.[measure] === undefined || time - before.time > STEP_MS_MAX) runs.push([]);
    const x = WIDTH * (1 - (end - time) / spanMs);
    runs.at(-1)?.push({ x: x.toFixed(1), y: (HEIGHT * (1 - (0.9 * value) / (peak || 1))).toFixed(1) });
  });
  const lines = runs.map((run) => `M${run.map(({ x, y }) => `${x},${y}`).join("L")}`);
  const areas = runs.map((run, index) => `${lines[index]}V${HEIGHT}H${run[0]?.x}Z`);

  const last = samples.at(-1)?.[measure];
  const now = last === undefined ? "–" : format(last);
  const most = points.length ? format(peak) : "–";
  const label = `${title}: ${now} now, and at most ${most}`;
  return h(
    "figure",
    { id: `chart-${measure}`, class: "card chart" },
    h("figcaption", {}, h("span", {}, title), h("strong", {}, now)),
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      h("path", { class: "area", d: areas.join("") }),
      h("path", { class: "line", d: lines.join("") }),
    ),
    h("div", { class: "axis" }, h("span", {}, `Last ${duration(spanMs / 1000)}`), h("span", {}, `Peak ${most}`)),
  );
}
