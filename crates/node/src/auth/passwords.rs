//! Hashes and checks passwords, a few at a time, so that a flood of logins leaves threads and cores for the rest.

use std::sync::Arc;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_state::error::ApiError;
use tokio::sync::Semaphore;

/// The longest password allowed. bcrypt would ignore any further bytes.
const PASSWORD_BYTES_MAX: usize = 72;
/// The limit on running and queued password jobs together. Further ones are refused.
const JOBS_MAX: usize = 1024;

/// A bounded queue of bcrypt jobs.
pub struct Passwords {
    cost: u32,
    queue: Semaphore,
    threads: Arc<Semaphore>,
}

impl Passwords {
    pub fn new(cost: u32, threads: usize) -> Self {
        Self { cost, queue: Semaphore::new(JOBS_MAX), threads: Arc::new(Semaphore::new(threads)) }
    }

    pub async fn hash<R: Runtime>(&self, password: String) -> Result<Bytes, ApiError> {
        if password.len() > PASSWORD_BYTES_MAX {
            return Err(ApiError::PasswordTooLong);
        }
        let (cost, salt) = (self.cost, super::random_bits::<R>().to_le_bytes());
        let hash = self.run::<R, _>(move || bcrypt::hash_with_salt(password, cost, salt)).await?;
        let hash = hash.map_err(|_| ApiError::Invalid("the bcrypt cost is not from 4 to 31"))?;
        Ok(hash.format_for_version(bcrypt::Version::TwoA).into())
    }

    /// Checks a password against its hash. With no hash it fails as slowly, so timing does not show which users exist.
    pub async fn verify<R: Runtime>(&self, password: String, hash: Option<Vec<u8>>) -> Result<(), ApiError> {
        let cost = self.cost;
        let verify = move || match hash.and_then(|hash| String::from_utf8(hash).ok()) {
            Some(hash) => bcrypt::verify(password, &hash).unwrap_or(false),
            None => {
                std::hint::black_box(bcrypt::hash_with_salt(password, cost, [0; 16])).ok();
                false
            }
        };
        if self.run::<R, _>(verify).await? { Ok(()) } else { Err(ApiError::AuthFailed) }
    }

    async fn run<R: Runtime, T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let _queued = self.queue.try_acquire().map_err(|_| ApiError::TooManyRequests)?;
        let thread = self.threads.clone().acquire_owned().await.map_err(|_| ApiError::Stopped)?;
        // The closure holds the permit, because it keeps running even if the caller is cancelled.
        Ok(R::blocking(move || (work(), thread).0).await)
    }
}

/// Decodes and validates a base64 bcrypt hash that a client computed itself.
pub fn decode_hash(encoded: &str) -> Result<Bytes, ApiError> {
    use base64::Engine;
    let hash = base64::prelude::BASE64_STANDARD.decode(encoded).ok().and_then(|hash| String::from_utf8(hash).ok());
    let hash = hash.filter(|hash| hash.is_ascii() && hash.parse::<bcrypt::HashParts>().is_ok());
    hash.map(Bytes::from).ok_or(ApiError::Invalid("hashedPassword is not a bcrypt hash in base64"))
}
