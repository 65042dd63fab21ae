//! Tests recovery on generated logs, with a power cut in every write and corruption in every sector.

use proptest::collection::vec;
use proptest::prelude::*;

use super::folder::{CAPACITY, Change, Contents, FOLDER_ID, Folder};
use crate::LogIndex;
use crate::storage::wal::{SECTOR_BYTES, Tail, scan, segment_path};
use crate::testing::cases;

#[derive(Clone, Debug)]
enum Step {
    /// Writes the changes. If they purge entries, up to `released` segments are then deleted.
    Write {
        changes: Vec<Change>,
        released: usize,
    },
    /// A restart cuts this write off and begins a new segment. All of the write's sectors reach the disk later.
    Revive(Vec<Change>),
    Restart,
}

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let change = prop_oneof![
        6 => (0..100usize).prop_map(|bytes| Change::Append { bytes }),
        // Around the size that fills a sector exactly.
        2 => (380..500usize).prop_map(|bytes| Change::Append { bytes }),
        2 => (500..1100usize).prop_map(|bytes| Change::Append { bytes }),
        1 => (0..4usize).prop_map(Change::Truncate),
        1 => (1..9u64).prop_map(Change::Purge),
    ];
    vec(change, 0..5)
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        12 => (changes(), 0..4usize).prop_map(|(changes, released)| Step::Write { changes, released }),
        1 => changes().prop_map(Step::Revive),
        1 => Just(Step::Restart),
    ];
    vec(step, 0..25)
}

/// Runs the steps, and calls `on_write` with the folder before and after each write.
fn generate(steps: Vec<Step>, mut on_write: impl FnMut(&Folder, &Folder)) -> Folder {
    let mut folder = Folder::new();
    for step in steps {
        match step {
            Step::Write { changes, released } => {
                let before = folder.write(&changes);
                on_write(&before, &folder);
                if before.contents.purged != folder.contents.purged {
                    (0..released).for_each(|_| folder.release_oldest());
                }
            }
            Step::Revive(changes) => {
                let mut before = folder.write(&changes);
                before.files = folder.files;
                folder = before;
                folder.begin_segment();
            }
            Step::Restart => folder.begin_segment(),
        }
        assert_recovers(&folder, &folder, false);
    }
    folder
}

fn assert_recovers(found: &Folder, expected: &Folder, torn: bool) {
    let mut recovered = found.recover().unwrap();
    assert_eq!(Contents::of(&recovered), expected.contents);
    assert_eq!(recovered.segments, expected.highest);
    let last = expected.last_write();
    assert_eq!(recovered.tail, Some(Tail { segment: last.segment, last_write: last.range, torn }));
    assert_eq!(recovered.log.align_with(expected.contents.purged), Ok(Vec::new()));
}

/// Asserts that the last write counts if all of it reached the disk, and otherwise leaves no trace in the log.
fn assert_all_or_nothing(before: &Folder, after: &Folder, tear: impl FnOnce(&mut Vec<u8>)) {
    let (write, mut found) = (after.last_write(), after.clone());
    found.edit(write.segment, tear);
    let file = &found.files[&write.segment];
    match found.files == after.files {
        true => assert_recovers(&found, after, false),
        false => assert_recovers(&found, before, file[write.range.start..].iter().any(|&byte| byte != 0)),
    }
}

proptest! {
    #![proptest_config(cases(100))]

    #[test]
    fn any_subset_of_a_writes_sectors_may_be_lost(steps in steps()) {
        generate(steps, |before, after| {
            let range = after.last_write().range;
            for lost in 0..1 << (range.len() / SECTOR_BYTES) {
                assert_all_or_nothing(before, after, |file| {
                    let sectors = file[range.clone()].chunks_mut(SECTOR_BYTES).enumerate();
                    sectors.filter(|(at, _)| lost >> at & 1 == 1).for_each(|(_, sector)| sector.fill(0));
                });
            }
        });
    }

    #[test]
    fn a_write_may_be_cut_at_any_byte(steps in steps(), changes in changes()) {
        let mut after = generate(steps, |_, _| {});
        let before = after.write(&changes);
        for cut in after.last_write().range {
            assert_all_or_nothing(&before, &after, |file| {
                // A write that outgrows its segment extends the file as it goes.
                file.truncate(cut);
                file.resize(cut.max(CAPACITY), 0);
            });
        }
    }

    #[test]
    fn damage_to_any_sector_known_to_be_synced_is_reported(steps in steps(), bit in 0..SECTOR_BYTES * 8) {
        let folder = generate(steps, |_, _| {});
        let last = folder.writes.len() - 1;
        let proven = folder.writes.iter().enumerate().filter(|(at, write)| *at < last || write.range.start == 0);
        for (at, write) in proven {
            let used_end = write.range.start + write.used_bytes;
            let other = &folder.writes[(at + 1) % folder.writes.len()];
            let misdirected = &folder.files[&other.segment][other.range.start..][..SECTOR_BYTES];
            for start in write.range.clone().step_by(SECTOR_BYTES) {
                let sound = &folder.files[&write.segment][start..used_end.min(start + SECTOR_BYTES)];
                let mut flipped = sound.to_vec();
                flipped[bit / 8 % sound.len()] ^= 1 << (bit % 8);
                for wrong in [&flipped, &[0; SECTOR_BYTES][..sound.len()], &misdirected[..sound.len()]] {
                    if wrong != sound {
                        let mut found = folder.clone();
                        found.edit(write.segment, |file| file[start..][..wrong.len()].copy_from_slice(wrong));
                        let damage = found.recover().unwrap_err();
                        assert_eq!((damage.file, damage.offset), (segment_path(write.segment), write.range.start as u64));
                    }
                }
            }
        }
    }

    #[test]
    fn a_flipped_bit_hides_only_its_own_write_and_never_the_end_of_the_log(steps in steps(), bit in 0..1usize << 16) {
        let mut folder = generate(steps, |_, _| {});
        folder.write(&[Change::Append { bytes: bit % 1200 }]);
        let (end, last) = (folder.contents.log_end(), folder.last_write());
        let first_index = folder.contents.purged.map_or(LogIndex(0), |purged| purged.index() + 1);
        let whole = scan(FOLDER_ID, &folder.files, (last.segment, 0));
        assert_eq!(whole.trace(end.last, first_index, &mut Vec::new()), Ok(folder.contents.purged));
        for write in &folder.writes {
            let mut found = folder.clone();
            found.edit(write.segment, |file| file[write.range.start + bit / 8 % write.used_bytes] ^= 1 << (bit % 8));
            assert!(found.recover().is_err());
            let mut salvage = scan(FOLDER_ID, &found.files, (last.segment, last.range.end as u64));
            assert_eq!((salvage.end, salvage.wal_end), (Some(end), Some((last.segment, last.range.end as u64))));
            let damaged = &folder.files[&write.segment][write.range.clone()];
            for entry in &folder.contents.entries {
                let encoded = prost::Message::encode_to_vec(entry);
                let was_hit = damaged.windows(encoded.len()).any(|window| window == encoded);
                assert!(was_hit || salvage.entry_and_previous(entry.id()).is_some_and(|(kept, _)| kept == *entry));
            }
        }
    }

    #[test]
    fn the_end_is_unknown_once_the_last_write_or_segment_is_gone(steps in steps()) {
        let mut folder = generate(steps, |_, _| {});
        let last = folder.last_write();
        assert_eq!(scan(FOLDER_ID, &folder.files, (last.segment + 1, 0)).end, None);
        for length in (0..SECTOR_BYTES).step_by(37) {
            let mut cut = folder.clone();
            cut.edit(last.segment, |file| file.truncate(length));
            assert_eq!(scan(FOLDER_ID, &cut.files, (last.segment, 0)).end, None, "cut at {length}");
        }
        let mut zeroed = folder.clone();
        zeroed.edit(last.segment, |file| file[last.range.clone()].fill(0));
        assert_eq!(scan(FOLDER_ID, &zeroed.files, (last.segment, last.range.end as u64)).end, None);
        folder.edit(last.segment, |file| file[last.range].fill(0xff));
        assert_eq!(scan(FOLDER_ID, &folder.files, (last.segment, 0)).end, None);
    }

    #[test]
    fn losing_an_earlier_segment_is_reported_unless_it_held_nothing_needed(steps in steps()) {
        let folder = generate(steps, |_, _| {});
        for number in folder.files.keys().rev().skip(1) {
            let mut found = folder.clone();
            found.files.remove(number);
            match found.recover() {
                Err(damage) => assert_eq!(damage.file, segment_path(*number)),
                Ok(recovered) => assert_eq!(Contents::of(&recovered).entries, folder.contents.entries),
            }
        }
    }
}
