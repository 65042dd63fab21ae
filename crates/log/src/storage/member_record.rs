//! The file format of a member's identity and vote. It is kept in two copies, so damage to one loses nothing.

use prost::Message;

use super::damage::{Damage, Problem};
use crate::proto::raft::{LogId, MemberInfo, MemberRecord};
use crate::versions::format_for;
use crate::{FORMAT_VERSION, Term, checksum, membership, u32_at};

pub const COPIES: [&str; 2] = ["member.0", "member.1"];
const MAGIC: &[u8; 8] = b"QRTMEMBR";

/// Why a member record cannot be read.
#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged(Damage),
    OtherFormat(u32),
}

impl MemberRecord {
    pub fn format(&self) -> u32 {
        format_for(self.cluster_version)
    }

    pub fn member(&self) -> Option<&MemberInfo> {
        self.membership.as_ref()?.member(self.member_id())
    }

    /// The term of the first entry after a restore. Zero if the cluster was not restored, or no entry is applied yet.
    pub fn first_term(&self) -> Term {
        self.restored.unwrap_or_default().first_term()
    }
}

pub fn encode(record: &MemberRecord) -> Vec<u8> {
    let mut bytes = [MAGIC.as_slice(), &record.format().to_le_bytes(), &record.encode_to_vec()].concat();
    bytes.extend(checksum(&[&bytes]).to_le_bytes());
    bytes
}

/// Picks the newest intact copy of the record. Returns `None` if neither copy exists, which means a new folder.
pub fn recover(copies: [Option<&[u8]>; 2]) -> Result<Option<MemberRecord>, Unreadable> {
    let mut newest: Option<MemberRecord> = None;
    let mut damage = None;
    for (name, copy) in COPIES.into_iter().zip(copies) {
        match copy.map(|bytes| decode(name, bytes)) {
            Some(Ok(record)) => newest = newest.filter(|other| other.generation > record.generation).or(Some(record)),
            Some(Err(other @ Unreadable::OtherFormat(_))) => return Err(other),
            Some(Err(damaged)) => damage = Some(damaged),
            None => {}
        }
    }
    match (newest, damage) {
        (None, Some(damaged)) => Err(damaged),
        (newest, _) => Ok(newest),
    }
}

fn decode(name: &str, bytes: &[u8]) -> Result<MemberRecord, Unreadable> {
    let damaged = |problem| Unreadable::Damaged(Damage::new(name, 0, problem));
    let (content, stored) = bytes.split_last_chunk().ok_or_else(|| damaged(Problem::CutShort))?;
    if u32::from_le_bytes(*stored) != checksum(&[content]) || !content.starts_with(MAGIC) {
        return Err(damaged(Problem::Checksum));
    }
    let version = u32_at(content, MAGIC.len()).ok_or_else(|| damaged(Problem::CutShort))?;
    if !(1..=FORMAT_VERSION).contains(&version) {
        return Err(Unreadable::OtherFormat(version));
    }
    let record = MemberRecord::decode(&content[MAGIC.len() + 4..]).map_err(|_| damaged(Problem::Undecodable))?;
    // Looser than the bound on a peer's vote: a member that was sent the highest term allowed may have gone past it.
    let usable = record.vote.is_none_or(|vote| vote.term() < Term(2 * LogId::COUNT_MAX))
        && record.membership.as_ref().is_none_or(membership::is_well_formed);
    if usable { Ok(record) } else { Err(damaged(Problem::Inconsistent)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::raft::{Membership, Vote};

    fn record(generation: u64) -> MemberRecord {
        let vote = Some(Vote { term: generation, member: 3, won: false });
        MemberRecord { generation, member_id: 3, folder_id: 9, name: "one".into(), vote, ..MemberRecord::default() }
    }

    /// Copies of `sound` with each bit flipped in turn, and cut to each shorter length.
    fn damaged_copies(sound: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let flipped = (0..sound.len() * 8).map(|bit| {
            let mut bytes = sound.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            bytes
        });
        flipped.chain((0..sound.len()).map(|length| sound[..length].to_vec()))
    }

    #[test]
    fn the_vote_survives_any_damage_to_one_copy() {
        let sound = encode(&record(5));
        for other in damaged_copies(&sound).map(Some).chain([None]) {
            assert_eq!(recover([Some(&sound), other.as_deref()]), Ok(Some(record(5))));
            assert_eq!(recover([other.as_deref(), Some(&sound)]), Ok(Some(record(5))));
        }
    }

    #[test]
    fn only_a_folder_with_no_copy_passes_for_new() {
        assert_eq!(recover([None, None]), Ok(None));
        for damaged in damaged_copies(&encode(&record(5))) {
            let recovered = recover([Some(&damaged), None]);
            assert!(matches!(recovered, Err(Unreadable::Damaged(damage)) if damage.file == COPIES[0]));
        }
    }

    #[test]
    fn the_newer_copy_wins_in_either_place() {
        let (old, new) = (encode(&record(5)), encode(&record(6)));
        assert_eq!(recover([Some(&old), Some(&new)]), Ok(Some(record(6))));
        assert_eq!(recover([Some(&new), Some(&old)]), Ok(Some(record(6))));
    }

    #[test]
    fn one_copy_in_a_newer_format_refuses_the_folder() {
        let mut newer = [MAGIC.as_slice(), &(FORMAT_VERSION + 1).to_le_bytes(), b"anything"].concat();
        newer.extend(checksum(&[&newer]).to_le_bytes());
        let ours = encode(&record(5));
        assert_eq!(recover([Some(&ours), Some(&newer)]), Err(Unreadable::OtherFormat(FORMAT_VERSION + 1)));
        assert_eq!(recover([Some(&newer), Some(&ours)]), Err(Unreadable::OtherFormat(FORMAT_VERSION + 1)));
    }

    /// A valid checksum is not enough. A membership without a voter, or a term that overflows at the next election,
    /// must be refused from the disk as it is from a peer.
    #[test]
    fn a_record_that_raft_cannot_work_with_is_damage() {
        let voterless = MemberRecord { membership: Some(Membership::default()), ..record(5) };
        for unusable in [voterless, record(u64::MAX)] {
            let damage = Damage::new(COPIES[0], 0, Problem::Inconsistent);
            assert_eq!(recover([Some(&encode(&unusable)), None]), Err(Unreadable::Damaged(damage)));
        }
    }
}
