//! The file format of a member's identity and vote. It is kept in two copies, so damage to one loses nothing.

use prost::Message;

use super::damage::{Damage, Problem};
use super::proto::raft::MemberRecord;
use super::{FORMAT_VERSION, checksum, u32_at};

pub const COPIES: [&str; 2] = ["member.0", "member.1"];
const MAGIC: &[u8; 8] = b"QRTMEMBR";

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged(Damage),
    OtherFormat(u32),
}

pub fn encode(record: &MemberRecord) -> Vec<u8> {
    let mut bytes = [MAGIC.as_slice(), &FORMAT_VERSION.to_le_bytes(), &record.encode_to_vec()].concat();
    bytes.extend(checksum(&[&bytes]).to_le_bytes());
    bytes
}

/// Picks the newest sound copy. With no copy at all the folder is new.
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
    match u32_at(content, MAGIC.len()) {
        Some(FORMAT_VERSION) => {
            MemberRecord::decode(&content[MAGIC.len() + 4..]).map_err(|_| damaged(Problem::Undecodable))
        }
        Some(other) => Err(Unreadable::OtherFormat(other)),
        None => Err(damaged(Problem::CutShort)),
    }
}
