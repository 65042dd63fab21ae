//! The index of each scope's latest change, for blocking queries.
//!
//! A key that exists has its own index, so only deleted keys are recorded here. Once the records pass a limit, the older
//! half is forgotten, and its highest index stands for all of them. So an index may rise with no change, but never falls.

use imbl::OrdMap;

use crate::proto::consul::scope::Kind;
use crate::proto::consul::{Scope, ScopeRow, Summary};

const RECORDED_BYTES_MAX: usize = if cfg!(test) { 4 << 10 } else { 4 << 20 };
const RECORD_BYTES: usize = 64;

impl Scope {
    fn of(kind: Kind, datacenter: &str, name: String) -> Self {
        Self { kind: kind.into(), datacenter: datacenter.to_owned(), name }
    }

    pub fn key(key: &str) -> Self {
        Self::of(Kind::Key, "", key.to_owned())
    }

    pub fn prefix(prefix: &str) -> Self {
        Self::of(Kind::Prefix, "", prefix.to_owned())
    }

    pub fn sessions() -> Self {
        Self::of(Kind::Sessions, "", String::new())
    }

    pub fn service(datacenter: &str, name: &str) -> Self {
        Self::of(Kind::Service, datacenter, name.to_lowercase())
    }

    pub fn node(datacenter: &str, name: &str) -> Self {
        Self::of(Kind::Node, datacenter, name.to_lowercase())
    }

    pub fn nodes(datacenter: &str) -> Self {
        Self::of(Kind::Nodes, datacenter, String::new())
    }

    pub fn services(datacenter: &str) -> Self {
        Self::of(Kind::Services, datacenter, String::new())
    }

    pub fn checks(datacenter: &str) -> Self {
        Self::of(Kind::Checks, datacenter, String::new())
    }

    fn recorded_bytes(&self) -> usize {
        RECORD_BYTES + self.datacenter.len() + self.name.len()
    }
}

#[derive(Clone, Default)]
pub(super) struct Indexes {
    by_scope: OrdMap<Scope, u64>,
    recorded_bytes: usize,
    latest: u64,
    forgotten: u64,
    skipped: u64,
}

impl Indexes {
    /// The first change gets index 2, so that it is above what reads of the empty section were told.
    pub fn latest(&self) -> u64 {
        self.latest.max(1)
    }

    /// No read gets a lower index. After a restore, a client may have seen higher ones than any row has.
    pub fn lowest(&self) -> u64 {
        self.skipped.max(1)
    }

    pub fn of(&self, scope: &Scope) -> u64 {
        self.by_scope.get(scope).copied().unwrap_or(self.forgotten)
    }

    pub fn deletions_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = u64> {
        let is_under = move |scope: &Scope| scope.kind() == Kind::Key && scope.name.starts_with(prefix);
        self.by_scope.range(Scope::key(prefix)..).take_while(move |(scope, _)| is_under(scope)).map(|(_, &index)| index)
    }

    pub fn of_deletions_under(&self, prefix: &str) -> u64 {
        self.deletions_under(prefix).fold(self.forgotten, u64::max)
    }

    pub fn record(&mut self, scope: Scope, index: u64) {
        let bytes = scope.recorded_bytes();
        if self.by_scope.insert(scope, index).is_none() {
            self.recorded_bytes += bytes;
        }
    }

    /// Makes the index of the current command the latest.
    pub fn advance(&mut self) {
        self.latest = self.latest() + 1;
        while self.recorded_bytes > RECORDED_BYTES_MAX {
            let mut all = Vec::from_iter(self.by_scope.values().copied());
            let middle = all.len() / 2;
            self.forgotten = self.forgotten.max(*all.select_nth_unstable(middle).1);
            let kept = self.by_scope.iter().filter(|&(_, &index)| index > self.forgotten);
            self.by_scope = kept.map(|(scope, &index)| (scope.clone(), index)).collect();
            self.recorded_bytes = self.by_scope.keys().map(Scope::recorded_bytes).sum();
        }
    }

    pub fn skip_to(&mut self, index: u64) {
        (self.latest, self.skipped) = (index, index);
    }

    pub fn into_rows(self) -> impl Iterator<Item = ScopeRow> + Send {
        self.by_scope.into_iter().map(|(scope, index)| ScopeRow { scope: Some(scope), index })
    }

    pub fn summary(&self) -> Summary {
        Summary {
            index: self.latest,
            forgotten_index: self.forgotten,
            skipped_index: self.skipped,
            ..Summary::default()
        }
    }

    pub fn load(&mut self, summary: &Summary) {
        (self.latest, self.forgotten, self.skipped) = (summary.index, summary.forgotten_index, summary.skipped_index);
    }
}
