//! What a run keeps of a backup, to restore it in the end.

use bytes::Bytes;

use crate::Revision;

/// A backup that a quorum has confirmed to be current.
#[derive(Clone)]
pub struct Saved {
    pub file: Bytes,
    pub revision: Revision,
}
