//! What the imports from ZooKeeper and from Consul share.

/// The phase of an import, for progress reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Reading,
    Writing,
    Verifying,
}
