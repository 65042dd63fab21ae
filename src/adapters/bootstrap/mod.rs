//! Asks DNS and registries who the founders are.

mod dns;
mod v2;
mod v3;
mod web;

pub use self::dns::Dns;
pub use self::v2::V2Registry;
pub use self::v3::V3Registry;
pub use self::web::{Web, WebAddress};
use crate::core::bootstrap::registry::{Listing, Registration};

pub enum Setback {
    /// Another try may succeed.
    Passing(String),
    Final(String),
}

pub trait Registry {
    fn list(&mut self) -> impl Future<Output = Result<Listing, Setback>>;

    /// It succeeds, and changes nothing, if that id is there already.
    fn register(&mut self, own: &Registration) -> impl Future<Output = Result<(), Setback>>;
}

async fn within<T>(limit: std::time::Duration, request: impl Future<Output = T>) -> Result<T, Setback> {
    tokio::time::timeout(limit, request).await.map_err(|_| Setback::Passing(format!("no answer within {limit:?}")))
}
