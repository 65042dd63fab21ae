//! What logins need from files.

pub mod jwt_keys;
