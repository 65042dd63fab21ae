//! The messages generated from `proto/`.

#![allow(clippy::all)]

use crate::{LogIndex, MemberId, Term};

pub mod peer {
    include!(concat!(env!("OUT_DIR"), "/quorate.peer.rs"));
}

pub mod raft {
    include!(concat!(env!("OUT_DIR"), "/quorate.raft.rs"));
}

crate::typed_fields! {
    raft::LogId { term: Term, index: LogIndex }
    raft::Vote { term: Term, member: MemberId }
    raft::MemberInfo { id: MemberId }
    raft::Profile { id: MemberId }
    raft::Entry { term: Term, index: LogIndex }
    raft::Voucher { signer: MemberId, subject: MemberId }
    raft::Restored { first_term: Term }
    raft::MemberRecord { member_id: MemberId, membership_index: LogIndex, caught_up_at: LogIndex }
    raft::FolderState { term: Term, applied: LogIndex }
    peer::Frame { from: MemberId, to: MemberId, first_term: Term }
    peer::TransferLeader { successor: MemberId }
    peer::ReadIndex { term: Term }
    peer::Proposal { term: Term }
    peer::Hello { membership_index: LogIndex }
    peer::Holdings { membership_index: LogIndex }
    peer::StoredSnapshot { index: LogIndex }
    peer::FetchEntries { first_index: LogIndex }
}
