//! etcd's flags that control nothing here: each is accepted with a line in the log, or refused with the reason.

use super::values;

/// A group of etcd's flags that Quorate ignores or refuses for the same reason.
pub struct UnsupportedFlags {
    /// The names of the flags that take a value, separated by spaces.
    flags: &'static str,
    /// The names of the flags that need no value, separated by spaces.
    switches: &'static str,
    verdict: Verdict,
    reason: &'static str,
}

enum Verdict {
    NoMeaning,
    /// The flag has no effect, and takes any value or none.
    Obsolete,
    /// The flag is refused unless it has this value, which turns its feature off.
    RefusedUnless(&'static str),
    Refused,
}

const fn no_meaning(flags: &'static str, switches: &'static str, reason: &'static str) -> UnsupportedFlags {
    UnsupportedFlags { flags, switches, verdict: Verdict::NoMeaning, reason }
}

const fn refused_if_on(switches: &'static str, reason: &'static str) -> UnsupportedFlags {
    UnsupportedFlags { flags: "", switches, verdict: Verdict::RefusedUnless("false"), reason }
}

const NO_V2: &str = "there is no v2 API, which etcd itself dropped in 3.6";
const NO_TRACES: &str = "Quorate exports no traces";
const NO_ROTATION: &str = "Quorate does not rotate logs; use the journal, or logrotate with copytruncate";

const FOREIGN: &[UnsupportedFlags] = &[
    no_meaning(
        "backend-bbolt-freelist-type backend-batch-interval backend-batch-limit bootstrap-defrag-threshold-megabytes",
        "memory-mlock txn-mode-write-with-shared-buffer stop-grpc-service-on-defrag",
        "there is no bbolt file to tune or defragment",
    ),
    no_meaning("max-wals max-snapshots", "", "one snapshot is kept, and only the log that it needs"),
    no_meaning("compaction-batch-limit compaction-sleep-interval", "", "compaction needs no tuning"),
    no_meaning(
        "",
        "pre-vote initial-election-tick-advance",
        "elections always begin with a pre-vote, and need no tuning",
    ),
    no_meaning("", "enable-lease-checkpoint enable-lease-checkpoint-persist", "lease time is always replicated"),
    no_meaning(
        "",
        "initial-corrupt-check",
        "stored data is always checked against checksums, and members are always compared",
    ),
    no_meaning("downgrade-check-time", "", "there is no downgrade to check on"),
    no_meaning("warning-apply-duration warning-unary-request-duration", "", "slow requests are not logged"),
    no_meaning("grpc-keepalive-min-time", "", "clients may ping as often as they like"),
    no_meaning("", "socket-reuse-address", "SO_REUSEADDR is always set"),
    no_meaning("", "set-member-localaddr", "the system chooses the address that connections to peers come from"),
    no_meaning("", "unsafe-no-fsync", "writes are always synced"),
    no_meaning("metrics", "", "there is one set of metrics"),
    no_meaning("logger", "", "there is one logger"),
    UnsupportedFlags {
        flags: "",
        switches: "cluster-active-size cluster-remove-delay cluster-sync-interval config force max-result-buffer \
            max-retry-attempts peer-heartbeat-interval peer-election-timeout retry-interval snapshot v vv \
            test.coverprofile test.outputdir",
        verdict: Verdict::Obsolete,
        reason: "etcd ignores it too",
    },
    no_meaning(
        "v2-deprecation proxy-failure-wait proxy-refresh-interval proxy-dial-timeout proxy-write-timeout proxy-read-timeout",
        "",
        NO_V2,
    ),
    refused_if_on("enable-v2", NO_V2),
    UnsupportedFlags { flags: "proxy", switches: "", verdict: Verdict::RefusedUnless("off"), reason: NO_V2 },
    UnsupportedFlags { flags: "enable-v2v3", switches: "", verdict: Verdict::Refused, reason: NO_V2 },
    no_meaning("discovery-fallback", "", "there is no v2 proxy to fall back on, so a full cluster is an error"),
    no_meaning(
        "discovery-keepalive-time discovery-keepalive-timeout",
        "",
        "the bootstrap service is polled, and --discovery-request-timeout finds a dead connection",
    ),
    refused_if_on("enable-distributed-tracing", NO_TRACES),
    no_meaning(
        "distributed-tracing-address distributed-tracing-service-name distributed-tracing-instance-id \
         distributed-tracing-sampling-rate",
        "",
        NO_TRACES,
    ),
    refused_if_on("enable-log-rotation", NO_ROTATION),
    no_meaning("log-rotation-config-json", "", NO_ROTATION),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FOREIGN.iter().flat_map(UnsupportedFlags::names)
}

pub fn find(name: &str) -> Option<&'static UnsupportedFlags> {
    FOREIGN.iter().find(|foreign| foreign.names().any(|own| own == name))
}

impl UnsupportedFlags {
    fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.flags.split_whitespace().chain(self.switches.split_whitespace())
    }

    pub fn is_switch(&self, name: &str) -> bool {
        self.switches.split_whitespace().any(|own| own == name)
    }

    /// Returns the line to log for the flag, or the reason to refuse it. Neither shows the value, which can be a
    /// password.
    pub fn judge(&self, name: &str, value: &str) -> Result<String, String> {
        let value = if self.is_switch(name) && !matches!(self.verdict, Verdict::Obsolete) {
            values::switch(value).map_err(|problem| format!("--{name}: {problem}"))?.to_string()
        } else {
            value.to_owned()
        };
        match self.verdict {
            Verdict::RefusedUnless(harmless) if value != harmless => Err(()),
            Verdict::Refused => Err(()),
            _ => Ok(format!("--{name} has no meaning here: {}", self.reason)),
        }
        .map_err(|()| format!("--{name} is refused: {}", self.reason))
    }
}
