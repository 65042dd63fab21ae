// Numbers, for people.

/** @param {string | number | undefined} integer */
export function count(integer) {
  return BigInt(integer ?? 0).toLocaleString("en");
}

/**
 * An id as etcdctl prints a member's, and as the key of a lock has its lease's.
 * @param {string | undefined} integer
 */
export function hexId(integer) {
  return BigInt(integer ?? 0).toString(16);
}

/**
 * A lease's id as etcdctl prints it: 16 characters, of which a sign takes one.
 * @param {string} integer
 */
export function leaseId(integer) {
  const hex = hexId(integer);
  return hex.startsWith("-") ? `-${hex.slice(1).padStart(15, "0")}` : hex.padStart(16, "0");
}

/** @param {number} value */
export function rounded(value) {
  return value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

/** @param {string | number | undefined} bytes */
export function size(bytes) {
  const value = Number(bytes ?? 0);
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${rounded(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {string | number | undefined} micros */
export function latency(micros) {
  const millis = Number(micros ?? 0) / 1000;
  return millis < 1000 ? `${rounded(millis)} ms` : `${rounded(millis / 1000)} s`;
}

/** @param {string | number | undefined} seconds */
export function duration(seconds) {
  const whole = Math.max(Math.floor(Number(seconds ?? 0)), 0);
  if (whole < 120) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor((whole % 86400) / 3600)} h`;
}

/** @param {string | undefined} millis Since 1970. */
export function moment(millis) {
  const date = new Date(Number(millis ?? NaN));
  return Number.isNaN(date.getTime()) ? "–" : `${date.toISOString().slice(0, 19).replace("T", " ")} UTC`;
}
