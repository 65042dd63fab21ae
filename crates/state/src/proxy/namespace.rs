//! The calls that a proxy with a namespace passes on. Any other would show or change something outside it.

use crate::error::ApiError;
use crate::methods::*;

pub const OUTSIDE: ApiError = ApiError::Unsupported("this proxy does not pass that call on, since it has a namespace");

/// The methods that are forwarded. A method that is added later is refused until it is listed here.
const PASSED: [&str; 23] = [
    RANGE.path,
    RANGE_STREAM.path,
    PUT.path,
    DELETE_RANGE.path,
    TXN.path,
    WATCH.path,
    LEASE_GRANT.path,
    LEASE_REVOKE.path,
    LEASE_KEEP_ALIVE.path,
    LEASE_TIME_TO_LIVE.path,
    LOCK.path,
    UNLOCK.path,
    CAMPAIGN.path,
    PROCLAIM.path,
    LEADER.path,
    RESIGN.path,
    OBSERVE.path,
    // Clients need the remaining methods to log in, and to check an endpoint's health.
    AUTHENTICATE.path,
    AUTH_STATUS.path,
    STATUS.path,
    ALARM.path,
    MEMBER_LIST.path,
    MEMBERS.path,
];

pub fn passes(path: &str) -> bool {
    PASSED.contains(&path)
}
