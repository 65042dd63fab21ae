//! Which releases can be members of one cluster.

use crate::Term;
use crate::proto::peer::Frame;
use crate::proto::raft::SnapshotMeta;

/// This release's version of the peer protocol. It rises with each change to what members send, new commands included.
pub const PROTOCOL: u32 = 2;
/// The oldest version of the peer protocol that this release works with.
pub const PROTOCOL_MIN: u32 = 1;
/// The protocol version from which members authenticate their frames with a MAC.
pub const PROOFS_SINCE: u32 = 2;
/// The protocol version from which a restore or `--force-new-cluster` skips revisions, and members
/// tell two restores apart.
pub const RESTORES_SINCE: u32 = 2;
/// The protocol version from which members take snapshots at the same entry, and repair each other piece by piece.
pub const REBUILDS_SINCE: u32 = 2;
/// The protocol version from which any member that leads can follow a linked cluster.
pub const LINKS_SINCE: u32 = 2;
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The file format to write at this cluster version, so that every other member can read this member's snapshots, and
/// this member can be rolled back.
pub fn format_for(cluster_version: u32) -> u32 {
    cluster_version.clamp(1, PROTOCOL)
}

impl Frame {
    /// Whether the sender's protocol versions overlap with this release's.
    /// A sender that names no oldest version works only with its own.
    pub fn is_compatible(&self) -> bool {
        let oldest = if self.protocol_min == 0 { self.protocol } else { self.protocol_min };
        oldest <= PROTOCOL && PROTOCOL_MIN <= self.protocol
    }
}

impl SnapshotMeta {
    /// Whether the next entry is the first after a restore, and must skip the revisions that the old cluster may have
    /// used. Its term stands for the clock: restored members start from a term that is their time in milliseconds, so
    /// all agree, and the latest clock of a quorum counts.
    pub fn skip_is_due(&self) -> bool {
        self.restored.is_some_and(|restored| restored.skips && restored.first_term() == Term(0))
    }

    /// Raises the cluster version to the newest that every member has announced through the log. It never falls.
    pub fn raise_cluster_version(&mut self) {
        let announced =
            |id| self.profiles.iter().find(|profile| profile.id() == id).map_or(0, |profile| profile.protocol);
        let members = self.membership.iter().flat_map(|membership| &membership.members);
        self.cluster_version =
            members.map(|member| announced(member.id())).min().unwrap_or(0).max(self.cluster_version);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::raft::{MemberInfo, Membership, Profile};

    #[test]
    fn a_later_release_is_accepted_while_it_still_speaks_this_one() {
        let accepts = |protocol, protocol_min| Frame { protocol, protocol_min, ..Frame::default() }.is_compatible();
        assert!(accepts(PROTOCOL, 0) && accepts(PROTOCOL + 1, PROTOCOL));
        assert!(!accepts(PROTOCOL + 1, PROTOCOL + 1) && !accepts(PROTOCOL + 1, 0) && !accepts(PROTOCOL_MIN - 1, 0));
    }

    #[test]
    fn the_cluster_is_as_old_as_its_oldest_member() {
        let membership =
            Some(Membership { members: [1, 2].map(|id| MemberInfo { id, ..MemberInfo::default() }).into() });
        let mut meta = SnapshotMeta { membership, ..SnapshotMeta::default() };
        let versions = [&[5][..], &[5, 4], &[5, 5], &[5]].map(|announced| {
            meta.profiles =
                (1..).zip(announced).map(|(id, &protocol)| Profile { id, protocol, ..Profile::default() }).collect();
            meta.raise_cluster_version();
            meta.cluster_version
        });
        assert_eq!(versions, [0, 4, 5, 5]);
    }
}
