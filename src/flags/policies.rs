//! The flags for maintenance, membership and logins.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use quorate_log::membership::changes::Rules;
use quorate_node::auth::jwt::Jwt;
use quorate_state::keys::retention::Retention;

use super::Notes;
use super::gates::FeatureGates;
use super::values::duration;
use crate::auth::jwt_keys;
use crate::member::MemberConfig;

const SIGN_METHODS: &str = "HS256 HS384 HS512 RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA";
const JWT_OPTIONS: &str = "the options of jwt are sign-method=, pub-key=, priv-key= and ttl=";
const JWT_TTL_DEFAULT: Duration = Duration::from_secs(300);
const COMPACT_HASH_CHECK_TIME_DEFAULT: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(next_help_heading = "Upkeep, membership and logins")]
pub struct PolicyFlags {
    /// A folder for the write-ahead log, apart from the data folder
    #[arg(long, value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    /// Whether --auto-compaction-retention is a time or a number of revisions
    #[arg(long, value_name = "MODE", default_value = "periodic")]
    auto_compaction_mode: CompactionMode,
    /// How much history to keep: a duration, a number of hours, or a number of revisions; 0 keeps all [default: all, or an hour while there is a host and the data is above 75% of the quota]
    #[arg(long, value_name = "AMOUNT")]
    auto_compaction_retention: Option<String>,
    /// How often the leader compares the members' data; 0 leaves the default
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    corrupt_check_time: Option<Duration>,
    /// The same; the shorter of the two counts
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    compact_hash_check_time: Option<Duration>,
    /// Makes --compact-hash-check-time 1m, unless that is given
    #[arg(long)]
    compact_hash_check_enabled: bool,
    /// etcd's gates, as Gate=true,...; CompactHashCheck is --compact-hash-check-enabled
    #[arg(long, value_name = "GATES")]
    feature_gates: Option<FeatureGates>,
    /// Refuse a change of membership that would leave no quorum
    #[arg(long, default_value = "true")]
    strict_reconfig_check: bool,
    /// The most learners at a time
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    max_learners: usize,
    /// Make this member's data a new cluster of one. It acts once, and again only after a start without it
    #[arg(long)]
    force_new_cluster: bool,
    /// simple, or jwt,sign-method=RS256,pub-key=FILE,priv-key=FILE,ttl=5m
    #[arg(long, value_name = "KIND", default_value = "simple")]
    auth_token: String,
    /// How long a simple token lasts after its last use
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    auth_token_ttl: u32,
    /// The cost of hashing a password, from 4 to 31
    #[arg(long, value_name = "COST", default_value_t = 10, value_parser = clap::value_parser!(u32).range(4..=31))]
    bcrypt_cost: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum CompactionMode {
    Periodic,
    Revision,
}

impl PolicyFlags {
    pub fn apply(&self, config: &mut MemberConfig, notes: &mut Notes) -> Result<(), String> {
        config.wal_dir.clone_from(&self.wal_dir);
        config.engine.force_new_cluster = self.force_new_cluster;
        config.engine.member_rules = Rules { strict: self.strict_reconfig_check, learners_max: self.max_learners };
        self.feature_gates.iter().for_each(|gates| gates.note_those_without_meaning(notes));
        config.node.comparison_interval = self.comparison_interval().or(config.node.comparison_interval);
        config.node.retention =
            self.retention(notes).map_err(|problem| format!("--auto-compaction-retention: {problem}"))?;
        config.node.retention_with_hosts.take_if(|_| self.auto_compaction_retention.is_some());
        let auth = &mut config.node.auth;
        auth.jwt = jwt(&self.auth_token, notes).map_err(|problem| format!("--auth-token: {problem}"))?.map(Arc::new);
        auth.bcrypt_cost = self.bcrypt_cost;
        auth.hashing_threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        if self.auth_token_ttl > 0 {
            auth.token_ttl = Duration::from_secs(self.auth_token_ttl.into());
        }
        Ok(())
    }

    /// Returns the interval that the flags set for the comparison of members. No flag turns the comparison off, since 0
    /// and false are etcd's defaults, which many files spell out.
    fn comparison_interval(&self) -> Option<Duration> {
        let is_enabled = self.compact_hash_check_enabled
            || self.feature_gates.as_ref().is_some_and(FeatureGates::compact_hash_check);
        let compact = self.compact_hash_check_time.or(is_enabled.then_some(COMPACT_HASH_CHECK_TIME_DEFAULT));
        [self.corrupt_check_time, compact].into_iter().flatten().filter(|interval| !interval.is_zero()).min()
    }

    fn retention(&self, notes: &mut Notes) -> Result<Option<Retention>, String> {
        let retention = self.auto_compaction_retention.as_deref().unwrap_or("0").trim();
        let kept = match (self.auto_compaction_mode, retention.parse::<u64>()) {
            (CompactionMode::Revision, Ok(revisions)) => Retention::Revisions(revisions),
            // Given a duration in revision mode, etcd keeps one revision for each nanosecond.
            (CompactionMode::Revision, Err(_)) if duration(retention).is_ok() => {
                notes.warn("--auto-compaction-retention is a time and the mode is revision, so all history is kept");
                Retention::Revisions(0)
            }
            (CompactionMode::Revision, Err(_)) => return Err("in revision mode it has to be a whole number".to_owned()),
            (CompactionMode::Periodic, Ok(hours)) => Retention::Time(duration(&format!("{hours}h"))?),
            (CompactionMode::Periodic, Err(_)) => Retention::Time(duration(retention)?),
        };
        Ok(Some(kept).filter(|kept| ![Retention::Revisions(0), Retention::Time(Duration::ZERO)].contains(kept)))
    }
}

/// Parses `--auth-token`. Errors quote none of it, in case a secret was pasted in place of a file name.
fn jwt(text: &str, notes: &mut Notes) -> Result<Option<Jwt>, String> {
    let mut parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
    match parts.next() {
        Some("simple") if parts.clone().all(|part| part.contains('=')) => {
            parts.take(1).for_each(|_| notes.warn("in --auth-token, the options after `simple` have no effect"));
            return Ok(None);
        }
        Some("jwt") => {}
        _ => return Err("it is neither `simple`, nor `jwt` with its options".to_owned()),
    }
    let (mut sign_method, mut public_key, mut private_key, mut ttl) = (None, None, None, JWT_TTL_DEFAULT);
    for part in parts {
        match part.split_once('=') {
            Some(("sign-method", method)) => sign_method = SIGN_METHODS.split(' ').find(|known| *known == method),
            Some(("pub-key", path)) => public_key = Some(Path::new(path)),
            Some(("priv-key", path)) => private_key = Some(Path::new(path)),
            Some(("ttl", time)) => ttl = duration(time).map_err(|problem| format!("ttl: {problem}"))?,
            Some(_) => notes.warn(format!("in --auth-token, an option has no effect: {JWT_OPTIONS}")),
            None => return Err(JWT_OPTIONS.to_owned()),
        }
    }
    let sign_method = sign_method.ok_or_else(|| format!("jwt needs a sign-method, one of {SIGN_METHODS}"))?;
    if private_key.is_none() && (public_key.is_none() || sign_method.starts_with("HS")) {
        return Err("jwt needs a priv-key, or a pub-key for a member that only verifies".to_owned());
    } else if ttl.is_zero() {
        return Err("ttl has to be above 0".to_owned());
    }
    jwt_keys::load(sign_method, public_key, private_key, ttl).map(Some)
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    #[test]
    fn only_a_time_above_zero_changes_how_often_members_are_compared() {
        for (flags, seconds) in [
            ("--corrupt-check-time=0s --feature-gates=CompactHashCheck=false", None),
            ("--feature-gates=CompactHashCheck=true --compact-hash-check-time=0", None),
            ("--feature-gates=CompactHashCheck=false,AllAlpha=true,AllBeta=true", None),
            ("--feature-gates=CompactHashCheck=true", Some(60)),
            ("--feature-gates=AllAlpha=true --corrupt-check-time=1h", Some(60)),
            ("--compact-hash-check-enabled --corrupt-check-time=5s", Some(5)),
        ] {
            let command = PolicyFlags::augment_args(Command::new("quorate")).no_binary_name(true);
            let policies = PolicyFlags::from_arg_matches(&command.get_matches_from(flags.split(' '))).unwrap();
            assert_eq!(policies.comparison_interval(), seconds.map(Duration::from_secs), "{flags}");
        }
    }
}
