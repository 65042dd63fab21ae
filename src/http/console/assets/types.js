// The gateway's answers. It leaves out zero values, and gives 64-bit integers as strings and bytes in base64.

/**
 * @typedef {{member_id?: string, revision?: string}} Header
 * @typedef {{key: string, value?: string, create_revision: string, mod_revision: string, version: string,
 *   lease?: string}} KeyValue
 * @typedef {{kvs?: KeyValue[], more?: boolean, count?: string}} Range
 * @typedef {{ID: string, TTL?: string, grantedTTL?: string, keys?: string[]}} Lease
 * @typedef {{permType?: string, key?: string, range_end?: string}} Permission
 * @typedef {{memberID?: string, alarm?: string}} Alarm
 * @typedef {{release?: string, uptime_ms?: string, term?: string, revision?: string, keys?: string, leases?: string,
 *   znodes?: string, size_bytes?: string, quota_bytes?: string, requests?: string, request_micros?: string,
 *   sync_micros?: string}} Vitals
 * @typedef {{id: string, name?: string, datacenter?: string, client_urls?: string[]}} Member
 * @typedef {{member: Member, role?: string, lag?: string, vitals?: Vitals}} MemberOverview
 * @typedef {{severity?: string, problem?: string, remedy?: string}} Finding
 * @typedef {{has_quorum?: boolean, members?: MemberOverview[], alarms?: Alarm[], findings?: Finding[]}} Overview
 * @typedef {{id?: number, host?: string, state: string, healthy?: boolean, address?: string, pid?: number,
 *   crashes?: number, version?: string, token?: string, note?: string}} Instance
 * @typedef {{name: string, desired?: string, state: string, wanted?: number, running?: number, healthy?: number,
 *   pending?: number, version?: string, notes?: string[], instances?: Instance[]}} Service
 * @typedef {{services?: Service[], locked?: boolean}} Services
 * @typedef {{name: string, state: string, datacenter?: string, address?: string, instances?: number, cpu?: number,
 *   cpu_used?: number, memory?: string, memory_used?: string, labels?: Record<string, string>,
 *   unenforced?: string, has_agent?: boolean}} Host
 * @typedef {{instance?: number, host?: string, text?: string, problem?: string}} LogPiece
 * @typedef {{permissions?: number, scheme?: string, id?: string}} Acl
 * @typedef {{path: string, data?: string, acl?: Acl[], czxid?: string, mzxid?: string, pzxid?: string,
 *   ctime_ms?: string, mtime_ms?: string, version?: number, acl_version?: number, children?: number, owner?: string,
 *   creations?: number, container?: boolean, ttl_ms?: string}} Znode
 * @typedef {{znode?: Znode, below?: Znode[], more?: boolean}} Znodes
 */

/**
 * @typedef {{
 *   "auth/authenticate": {token: string},
 *   "auth/role/get": {perm?: Permission[]},
 *   "auth/user/get": {roles?: string[]},
 *   "cluster/member/list": {members?: {ID: string, name?: string, clientURLs?: string[], isLearner?: boolean}[]},
 *   "cluster/overview": Overview,
 *   "host/drain": unknown,
 *   "host/forget": unknown,
 *   "host/list": {hosts?: Host[]},
 *   "kv/range": Range,
 *   "kv/txn": {succeeded?: boolean, header: Header},
 *   "lease/leases": {leases?: {ID: string}[]},
 *   "lease/revoke": unknown,
 *   "lease/timetolive": Lease,
 *   "maintenance/alarm": {alarms?: Alarm[]},
 *   "service/control": unknown,
 *   "service/lock": unknown,
 *   "service/status": Services,
 *   "znode/list": Znodes,
 * }} Answers
 */

/**
 * One section of the console. It lives until another is chosen, or the user changes.
 * @typedef {object} View
 * @property {{ageMs: number | undefined}} source The answer that it mainly shows.
 * @property {(query: URLSearchParams) => Promise<unknown>} refresh
 * @property {(query: URLSearchParams) => import("./dom.js").Child[]} render
 * @property {() => void} [pause] Ends whatever goes on between refreshes.
 * @property {() => void} [close] Ends that for good.
 * @property {(query: URLSearchParams) => string | false | null | undefined} [opened] Selects what takes the focus.
 * @property {(query?: URLSearchParams) => string | undefined} [loss] What a move to the query would lose, or one out of
 *   the section.
 */

export {};
