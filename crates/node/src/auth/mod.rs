//! The Auth service, and the identification of callers.

pub mod jwt;
mod logged_rights;
pub(crate) mod logins;
mod passwords;
pub(crate) mod screening;
pub(crate) mod service;

use std::sync::Arc;
use std::time::Duration;

use quorate_rt::Runtime;

use self::jwt::Jwt;

/// The limit on the combined length of a user name and a password.
pub(crate) const LOGIN_BYTES_MAX: usize = 64 << 10;
/// The length of a simple token, in hex digits.
const SIMPLE_TOKEN_DIGITS: usize = 32;

/// The settings for tokens and password hashing.
#[derive(Clone, Debug)]
pub struct Config {
    /// The keys for JWTs. With `None`, the member issues etcd's simple tokens.
    pub jwt: Option<Arc<Jwt>>,
    /// How long a simple token lasts after its last use.
    pub token_ttl: Duration,
    pub bcrypt_cost: u32,
    /// How many passwords are hashed at a time.
    pub hashing_threads: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { jwt: None, token_ttl: Duration::from_secs(300), bcrypt_cost: 10, hashing_threads: 1 }
    }
}

fn random_bits<R: Runtime>() -> u128 {
    u128::from(R::random()) << 64 | u128::from(R::random())
}
