//! Tests each row of the table in `recovery.rs` in order, and then writes with valid checksums but invalid contents.

use prost::Message;

use super::folder::{CAPACITY, Change, Contents, FOLDER_ID, Folder};
use crate::proto::raft::entry::Payload;
use crate::proto::raft::wal_record::Record;
use crate::proto::raft::{Entry, LogEnd, LogId, Membership, SegmentStart};
use crate::storage::damage::{Damage, Problem};
use crate::storage::wal::{Tail, UNREADABLE_SECTOR, Write, recover, scan, segment_number, segment_path};

/// A folder of `count` segments. Each has its start record, one entry at offset 512, and one from 1024 to 2048.
fn segments(count: u64) -> Folder {
    let mut folder = Folder::new();
    for number in 1..=count {
        if number > 1 {
            folder.begin_segment();
        }
        folder.write(&[Change::Append { bytes: 10 }]);
        folder.write(&[Change::Append { bytes: 600 }]);
    }
    folder
}

fn flipped(mut folder: Folder, segment: u64, offset: usize) -> Folder {
    folder.edit(segment, |file| file[offset] ^= 1);
    folder
}

fn assert_damage(folder: &Folder, segment: u64, offset: usize, problem: Problem) {
    assert_eq!(folder.recover().err(), Some(Damage::new(segment_path(segment), offset, problem)));
}

#[test]
fn zeros_after_the_last_write_end_the_log() {
    let folder = segments(2);
    let recovered = folder.recover().unwrap();
    assert_eq!(Contents::of(&recovered), folder.contents);
    assert_eq!(recovered.tail, Some(Tail { segment: 2, last_write: 1024..2048, torn: false }));
}

#[test]
fn a_last_write_that_lacks_a_sector_is_cut_off() {
    let mut folder = segments(2);
    folder.edit(2, |file| file[1536..2048].fill(0));
    let recovered = folder.recover().unwrap();
    assert_eq!(Contents::of(&recovered).entries, segments(2).contents.entries[..3]);
    assert_eq!(recovered.tail, Some(Tail { segment: 2, last_write: 512..1024, torn: true }));
}

#[test]
fn a_broken_last_write_with_all_its_sectors_is_damage() {
    for offset in [1024, 1600] {
        assert_damage(&flipped(segments(2), 2, offset), 2, 1024, Problem::Checksum);
    }
    assert_eq!(Contents::of(&flipped(segments(2), 2, 2048).recover().unwrap()), segments(2).contents);
}

#[test]
fn a_broken_write_before_a_sound_header_is_damage() {
    let folder = flipped(segments(2), 2, 530);
    assert_damage(&folder, 2, 512, Problem::Checksum);
    // A later header proves the damage, even if that header's own write is torn.
    assert_damage(&flipped(folder, 2, 1600), 2, 512, Problem::Checksum);
}

#[test]
fn a_lost_write_before_a_write_with_a_broken_header_is_damage() {
    for lost in [512..1024, 512..1536] {
        let mut folder = flipped(segments(2), 2, 1024);
        folder.edit(2, |file| file[lost].fill(0));
        assert_damage(&folder, 2, 512, Problem::Checksum);
        assert_eq!(scan(FOLDER_ID, &folder.files, (2, 0)).end, Some(folder.contents.log_end()));
    }
}

#[test]
fn an_unreadable_sector_after_the_last_intact_write_is_damage_that_hides_the_end() {
    let mut folder = segments(2);
    folder.edit(2, |file| {
        file[512..].fill(0);
        file[1024..1536].copy_from_slice(&UNREADABLE_SECTOR);
    });
    assert_damage(&folder, 2, 512, Problem::Checksum);
    assert_eq!(scan(FOLDER_ID, &folder.files, (2, 0)).end, None);
}

#[test]
fn a_cut_between_two_writes_hides_the_end_even_if_the_first_write_is_broken() {
    let mut folder = flipped(segments(2), 2, 18);
    assert_eq!(scan(FOLDER_ID, &folder.files, (2, 0)).end, Some(folder.contents.log_end()));
    for length in [1024, 512] {
        folder.edit(2, |file| file.truncate(length));
        assert_eq!(scan(FOLDER_ID, &folder.files, (2, 0)).end, None);
    }
}

#[test]
fn a_broken_first_write_is_damage_in_any_segment() {
    let mut folder = segments(2);
    folder.begin_segment();
    for segment in 1..=3 {
        assert_damage(&flipped(folder.clone(), segment, 18), segment, 0, Problem::Checksum);
    }
}

#[test]
fn a_broken_write_within_a_sealed_length_is_damage() {
    assert_damage(&flipped(segments(2), 1, 1600), 1, 1024, Problem::Checksum);
}

#[test]
fn anything_beyond_a_sealed_length_is_ignored() {
    let mut folder = segments(2);
    folder.write_at(1, 2048, &Write::new([Record::Truncate(0)], LogEnd::default()));
    assert_eq!(Contents::of(&folder.recover().unwrap()), segments(2).contents);
}

#[test]
fn a_segment_that_is_missing_or_short_is_damage() {
    for segment in 1..=2 {
        let mut folder = segments(3);
        folder.files.remove(&segment);
        assert_damage(&folder, segment, 0, Problem::Missing);
    }
    for (segment, length) in [(1, 2048), (3, 1024), (3, CAPACITY - 1)] {
        let mut folder = segments(3);
        folder.edit(segment, |file| file.truncate(length));
        assert_damage(&folder, segment, length, Problem::CutShort);
    }
}

#[test]
fn another_folders_segments_do_not_pass() {
    let recovered = recover(FOLDER_ID + 1, &segments(1).files);
    assert_eq!(recovered.err(), Some(Damage::new(segment_path(1), 0, Problem::Checksum)));
}

#[test]
fn only_our_own_file_names_are_segments() {
    assert_eq!(segment_number("00000000000000ab.wal"), Some(0xab));
    for name in ["ab.wal", "00000000000000AB.wal", "+0000000000000ab.wal", "spare.tmp"] {
        assert_eq!(segment_number(name), None, "{name}");
    }
}

fn entry(term: u64, index: u64, payload: Option<Payload>) -> Record {
    Record::Entry(Entry { term, index, payload }.encode_to_vec().into())
}

fn followed_by(records: impl IntoIterator<Item = Record>) -> Folder {
    let mut folder = segments(1);
    folder.write_at(1, 2048, &Write::new(records, LogEnd::default()));
    folder
}

#[test]
fn records_that_make_no_log_are_damage() {
    assert_damage(&followed_by([Record::Entry(vec![0xff].into())]), 1, 2048, Problem::Undecodable);
    for record in [
        entry(0, 1, None),
        entry(0, 3, None),
        entry(u64::MAX, 2, None),
        entry(0, 2, Some(Payload::Membership(Membership::default()))),
        Record::Purge(LogId { term: 0, index: u64::MAX }),
    ] {
        assert_damage(&followed_by([record]), 1, 2048, Problem::Inconsistent);
    }
}

/// openraft assumes that terms never decrease when it searches the log.
/// So recovery must check that, as is done for a peer's entries.
#[test]
fn a_term_that_falls_is_damage() {
    assert_damage(&followed_by([entry(5, 2, None), entry(4, 3, None)]), 1, 2048, Problem::Inconsistent);

    let purged = LogId { term: 5, index: 1 };
    let mut log = followed_by([entry(4, 2, None), Record::Purge(purged)]).recover().unwrap().log;
    assert_eq!(log.align_with(Some(purged)), Err(Problem::Inconsistent));
}

/// An intact segment with the highest possible number must be refused, since the next segment's number would overflow.
#[test]
fn a_segment_number_that_cannot_be_counted_on_from_is_damage() {
    let mut folder = Folder::default();
    folder.files.insert(u64::MAX, Default::default());
    folder.write_at(u64::MAX, 0, &Write::new([Record::Start(SegmentStart::default())], LogEnd::default()));
    assert_damage(&folder, u64::MAX, 0, Problem::Inconsistent);
}
