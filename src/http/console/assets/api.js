// The JSON gateway.

/** @import { Answers, LogPiece } from "./types.js" */
import { session, wantLogin } from "./session.js";

/** gRPC's codes. */
export const Code = {
  cancelled: 1,
  unknown: 2,
  invalid: 3,
  deadline: 4,
  notFound: 5,
  denied: 7,
  outOfRange: 11,
  unavailable: 14,
  unauthenticated: 16,
};

const TIMEOUT_MS = 15_000;
const NO_LOGIN = "etcdserver: user name is empty";

export class ApiError extends Error {
  /**
   * @param {number} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message.replace(/^(etcdserver|quorate): /, ""));
    this.code = code;
  }
}

/**
 * @param {unknown} error
 * @param {number} code
 */
export function hasCode(error, code) {
  return error instanceof ApiError && error.code === code;
}

/**
 * Whether a change that ended in this error may have been made all the same.
 * @param {unknown} error
 */
export function isUnanswered(error) {
  return [Code.cancelled, Code.unknown, Code.deadline, Code.unavailable].some((code) => hasCode(error, code));
}

/**
 * @template {keyof Answers} Route
 * @param {Route} route
 * @param {object} [request]
 * @returns {Promise<Answers[Route]>}
 */
export async function call(route, request = {}) {
  const response = await post(route, request, AbortSignal.timeout(TIMEOUT_MS));
  return response.json().catch(unreachable);
}

/**
 * Follows the output of a service's instances.
 * @param {string} name
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<LogPiece>}
 */
export async function* followLogs(name, signal) {
  const { body } = await post("service/logs", { name, follow: true }, signal);
  if (!body) return;
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      const { result, error } = JSON.parse(line);
      if (error) throw new ApiError(error.code, error.message);
      yield result;
    }
  }
}

/**
 * @param {string} route
 * @param {object} request
 * @param {AbortSignal} signal
 */
async function post(route, request, signal) {
  const { token } = session;
  const headers = new Headers(token && route !== "auth/authenticate" ? { Authorization: token } : {});
  const body = JSON.stringify(request);
  const response = await fetch(`../v3/${route}`, { method: "POST", headers, body, signal }).catch(unreachable);
  if (response.ok) return response;

  const error = parseError(await response.text().catch(unreachable), response.status);
  if (error.code !== Code.unauthenticated && error.message !== NO_LOGIN) throw new ApiError(error.code, error.message);
  // A late answer to an older token must not end a newer login.
  if (session.token === token) wantLogin();
  throw new ApiError(Code.unauthenticated, "a login is needed");
}

/**
 * @param {string} body
 * @param {number} status
 * @returns {{code: number, message: string}}
 */
function parseError(body, status) {
  try {
    const parsed = JSON.parse(body);
    const error = parsed.message ? parsed : parsed.error;
    return { code: error.code, message: error.message.toString() };
  } catch {
    return { code: status < 500 ? Code.invalid : Code.unknown, message: `HTTP ${status}: ${body.slice(0, 300)}` };
  }
}

/** @returns {never} */
function unreachable() {
  throw new ApiError(Code.unavailable, "the member does not answer");
}
