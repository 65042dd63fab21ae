//! Draws the two copies of a member record, each sound or flawed in some way, and checks which is recovered.

use quorate_log::proto::raft::{LogId, MemberInfo, MemberRecord, Membership, Vote};
use quorate_log::storage::member_record::{Unreadable, encode, recover};
use quorate_log::{FORMAT_VERSION, checksum, u32_at};

use super::flipped;
use crate::check::expect::same;
use crate::dice::Dice;

/// The documented place of the format number, after the magic bytes.
const FORMAT_OFFSET: usize = 8;

#[derive(Clone, Debug, PartialEq)]
enum Content {
    Missing,
    Damaged,
    Sound(Box<MemberRecord>),
    LaterFormat,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for _ in 0..40 {
        let mut generations = [7, 8];
        dice.shuffle(&mut generations);
        let copies = [draw(generations[0], dice)?, draw(generations[1], dice)?];
        let found = match recover([copies[0].0.as_deref(), copies[1].0.as_deref()]) {
            Ok(record) => record.map_or(Content::Missing, |record| Content::Sound(record.into())),
            Err(Unreadable::Damaged(_)) => Content::Damaged,
            Err(Unreadable::OtherFormat(_)) => Content::LaterFormat,
        };
        let precedence = |content: &Content| match content {
            Content::Missing => 0,
            Content::Damaged => 1,
            Content::Sound(record) => record.generation,
            Content::LaterFormat => u64::MAX,
        };
        let contents = copies.map(|(_, content)| content);
        same(("the record", &contents), Some(found), contents.iter().cloned().max_by_key(precedence))?;
    }
    Ok(())
}

fn draw(generation: u64, dice: &mut Dice) -> Result<(Option<Vec<u8>>, Content), String> {
    let term_bound = 2 * LogId::COUNT_MAX;
    let vote = Vote { term: dice.pick(&[1, 1, term_bound - 1, term_bound]), member: 1, won: false };
    let member = MemberInfo { id: 1, learner: dice.percent(10), ..MemberInfo::default() };
    let is_usable = vote.term < term_bound && !member.learner;
    let record = MemberRecord {
        generation,
        vote: Some(vote),
        membership: Some(Membership { members: vec![member] }),
        cluster_version: dice.within(0..u64::from(FORMAT_VERSION) + 1) as u32,
        ..MemberRecord::default()
    };
    let bytes = encode(&record);
    // A member can be rolled back for as long as the cluster version has not risen.
    same("a record's format", u32_at(&bytes, FORMAT_OFFSET), Some(record.cluster_version.max(1)))?;
    let with_valid_checksum = |offset: usize, field: u32| {
        let mut content = bytes[..bytes.len() - 4].to_vec();
        content[offset..][..4].copy_from_slice(&field.to_le_bytes());
        Some([&content[..], &checksum(&[&content]).to_le_bytes()].concat())
    };
    Ok(match dice.below(12) {
        0 | 1 => (None, Content::Missing),
        2 => (Some(flipped(&bytes, dice)), Content::Damaged),
        3 => (Some(bytes[..dice.below(bytes.len())].to_vec()), Content::Damaged),
        4 => (with_valid_checksum(0, 0), Content::Damaged),
        5 => (with_valid_checksum(FORMAT_OFFSET, FORMAT_VERSION + 1), Content::LaterFormat),
        _ => (Some(bytes), if is_usable { Content::Sound(record.into()) } else { Content::Damaged }),
    })
}
