//! The Auth service, and the checks of who a caller is.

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

/// For a name and a password together.
pub(crate) const LOGIN_BYTES_MAX: usize = 64 << 10;
/// In hex.
const SIMPLE_TOKEN_DIGITS: usize = 32;

#[derive(Clone, Debug)]
pub struct Config {
    /// Without it, tokens are simple ones.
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
