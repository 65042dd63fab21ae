//! Loads the key files that authentication needs.

pub mod jwt_keys;
