//! The flags for ZooKeeper's clients.

use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use quorate_log::url::Url;
use quorate_node::zookeeper::Config;
use quorate_state::zookeeper::ensemble::Ensemble;
use quorate_state::zookeeper::path;

use super::values::{List, duration};
use crate::member::NetworkConfig;

/// The upper bound on `--zk-max-frame-bytes`, well below what a frame between members can carry.
const FRAME_BYTES_MAX: u64 = 32 << 20;
const TIMEOUT_MIN: Duration = Duration::from_millis(100);
/// The longest session timeout. ZooKeeper's protocol counts milliseconds in 31 bits.
const TIMEOUT_MAX: Duration = Duration::from_millis(i32::MAX as u64);

/// A `zk://` or `zks://` URL to listen on.
#[derive(Clone)]
pub struct ZkUrl(pub Url);

impl FromStr for ZkUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Ensemble { mut servers, logins, path } = text.parse::<Ensemble>().map_err(|bad| bad.to_string())?;
        match servers.pop() {
            Some(url) if logins.is_empty() && path == path::ROOT => Ok(Self(url)),
            _ => Err("a place to listen has neither a path nor credentials".to_owned()),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "ZooKeeper")]
pub struct ZooKeeperFlags {
    /// Serve ZooKeeper's clients at these zk://HOST:PORT, or zks:// for the TLS of the client ports
    #[arg(long, value_name = "URLS")]
    listen_zk_urls: Option<List<ZkUrl>>,
    /// The least timeout that a session is given
    #[arg(long, value_name = "DURATION", default_value = "4s", value_parser = duration)]
    zk_min_session_timeout: Duration,
    /// The greatest
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = duration)]
    zk_max_session_timeout: Duration,
    /// The largest request, like jute.maxbuffer
    #[arg(long, value_name = "BYTES", default_value_t = Config::default().frame_bytes_max as u64)]
    #[arg(value_parser = clap::value_parser!(u64).range(1024..=FRAME_BYTES_MAX))]
    zk_max_frame_bytes: u64,
    /// The login to which no ACL applies, like superDigest
    #[arg(long, value_name = "USER:DIGEST")]
    zk_super_digest: Option<String>,
}

impl ZooKeeperFlags {
    pub fn apply(&self, network: &mut NetworkConfig) -> Result<Config, String> {
        let (timeout_min, timeout_max) = (self.zk_min_session_timeout, self.zk_max_session_timeout);
        if timeout_min < TIMEOUT_MIN {
            return Err(format!("--zk-min-session-timeout must be at least {TIMEOUT_MIN:?}"));
        } else if !(timeout_min..=TIMEOUT_MAX).contains(&timeout_max) {
            return Err("--zk-max-session-timeout must be between --zk-min-session-timeout and 24 days".to_owned());
        } else if self.zk_super_digest.as_ref().is_some_and(|login| login.split(':').count() != 2) {
            return Err("--zk-super-digest is not of the form user:digest".to_owned());
        }
        network.zookeeper_urls =
            self.listen_zk_urls.iter().flat_map(|urls| urls.iter()).map(|url| url.0.clone()).collect();
        let (frame_bytes_max, super_digest) = (self.zk_max_frame_bytes as usize, self.zk_super_digest.clone());
        Ok(Config { timeout_min, timeout_max, frame_bytes_max, super_digest })
    }
}
