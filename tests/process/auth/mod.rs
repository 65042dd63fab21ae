//! Logins and permissions.

mod after_a_start;
mod every_method;
mod jwt;
mod tokens;
mod watches;

use tonic::{Code, Status};

use crate::support::requests::assert_fails;

#[track_caller]
fn assert_bad_token<T>(outcome: Result<T, Status>) {
    assert_fails(outcome, Code::Unauthenticated, "etcdserver: invalid auth token");
}
