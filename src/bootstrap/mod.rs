//! Bootstrap: finds the founding members through DNS or a bootstrap service.

mod dns;
pub mod founders;
mod v2;
mod v3;
mod web;

use quorate_log::bootstrap::search::LookupError;
use quorate_remote::bootstrap::BootstrapService;

pub use self::dns::Dns;
pub use self::founders::is_new;
pub use self::v2::V2Service;
pub use self::v3::V3Service;
pub use self::web::{Web, WebAddress};

async fn within<T>(limit: std::time::Duration, request: impl Future<Output = T>) -> Result<T, LookupError> {
    tokio::time::timeout(limit, request)
        .await
        .map_err(|_| LookupError::Temporary(format!("no answer within {limit:?}")))
}
