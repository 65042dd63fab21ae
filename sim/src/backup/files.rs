//! Seals a drawn store as a backup, damages it, restores it with drawn options, and inspects the restored folder.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_log::FORMAT_VERSION;
use quorate_log::membership::InitialCluster;
use quorate_log::proto::raft::{LogId, MemberRecord, Restored, Vote};
use quorate_log::storage::member_record::{self, COPIES};
use quorate_log::storage::wal;
use quorate_log::versions::PROTOCOL;
use quorate_state::Revision;
use quorate_state::backup::inspection::{UnusableFolder, inspect};
use quorate_state::backup::restore::{Backup, Files, Plan, Status, Unusable};
use quorate_state::backup::seal::{BackupTrailer, DigestCheck};
use sha2::{Digest, Sha256};

use crate::check::expect::{brief, ensure, same};
use crate::dice::Dice;
use crate::store::{Run, contents, snapshots};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// A restored log begins after this entry.
const ORIGIN: LogId = LogId { term: 1, index: 1 };

type Folder = BTreeMap<String, Bytes>;

pub fn check(seed: u64) -> Result<(), String> {
    let mut dice = Dice::new(seed);
    let mut run = Run::new(Dice::new(dice.roll()), 8, 0, true)?;
    run.play(30)?;
    let snapshot = snapshots::write(&mut run.store().freeze())?;
    let file = seal(&mut dice, &snapshot)?;
    check_refusals(&mut dice, &snapshot, &file)?;

    let mut progress = 0;
    let status = Backup::read(file.clone(), false, |bytes| progress += bytes).and_then(|backup| backup.status());
    let (hash, file_bytes) = (run.store().view().hash(Revision(0)).map_err(brief)?.hash, file.len() as u64);
    let expected =
        Status { hash, revision: Revision(run.model.state.revision), keys: run.model.keys.len() as i64, file_bytes };
    same("a backup's status", status.map_err(brief)?, expected)?;
    ensure((snapshot.len()..=2 * file.len()).contains(&progress), "the progress of reading a backup is wrong")?;

    let (members, bump) = (1 + dice.below(3), dice.pick(&[None, Some(0), Some(1), Some(1000)]));
    let wall_clock_ms = dice.pick(&[0, 1_800_000_000_000]);
    let plan = |member: usize, revision_bump| {
        let urls = NAMES[..members].iter().map(|&name| (name.to_owned(), format!("http://{name}:2380")));
        let cluster = InitialCluster::new("sim", urls).expect("the URLs differ");
        let member_id = cluster.member(NAMES[member]).expect("it is listed").id();
        Plan { cluster, member_id, name: NAMES[member].to_owned(), revision_bump, wall_clock_ms }
    };
    let restore = |plan| Files::new(Backup::read(file.clone(), false, drop)?, plan, seed);
    let too_far = Some(dice.pick(&[1 << 61, u64::MAX]));
    ensure(matches!(restore(plan(0, too_far)), Err(Unusable::BumpTooLarge(_))), "a bump out of range is accepted")?;
    let files = restore(plan(0, bump)).map_err(brief)?;
    let has_same_id = |plan| restore(plan).map(|other| other.cluster_id() == files.cluster_id()).map_err(brief);
    ensure(has_same_id(plan(members - 1, bump))?, "members that are restored alike get different clusters")?;
    ensure(!has_same_id(plan(0, Some(7)))?, "members that are restored with different bumps get one cluster")?;

    run.model.restore(bump.unwrap_or(0));
    same("a restore's estimated size", files.estimated_bytes, run.model.state.size_bytes)?;
    let folder = check_folder(files, plan(0, bump), seed)?;
    let store = inspect(&folder).map_err(brief)?.store.ok_or("a restored folder has no store")?;
    contents::compare_counters(&store, &run.model)?;
    contents::compare_data(&mut dice, &store, &run.model, &run.commands.keys)?;
    check_incomplete_folder(&mut dice, folder)
}

/// Adds the trailer, and checks that the result is what etcdctl accepts: whole sectors, and then their SHA-256.
fn seal(dice: &mut Dice, snapshot: &[u8]) -> Result<Bytes, String> {
    let mut trailer = BackupTrailer::default();
    snapshot.chunks(1 + dice.below(2000)).for_each(|piece| trailer.update(piece));
    let file = Bytes::from([snapshot, &trailer.finish()].concat());
    let (sectors, digest) = file.split_at_checked((snapshot.len() + 8).next_multiple_of(512)).unwrap_or_default();
    same("a backup's digest", digest, &Sha256::digest(sectors)[..]).map(|()| file.clone())
}

fn check_refusals(dice: &mut Dice, snapshot: &Bytes, file: &Bytes) -> Result<(), String> {
    let with_bit_flipped = |file: &Bytes, at: usize| {
        let mut file = file.to_vec();
        file[at] ^= 0x10;
        Bytes::from(file)
    };
    let read = |file: &Bytes, skips_digest| Backup::read(file.clone(), skips_digest, drop).map(drop);
    let (damaged, cut) = (with_bit_flipped(file, 8 + dice.below(file.len() - 8)), file.slice(..dice.below(file.len())));
    // Not whole sectors, though the digest is right.
    let odd = Bytes::from([&file[..], &Sha256::digest(file)].concat());
    let are_whole = [file, &damaged, &cut, &odd].map(|file| {
        let mut check = DigestCheck::default();
        file.chunks(dice.pick(&[20, 32, 700])).for_each(|piece| check.update(piece));
        check.holds()
    });
    same("which downloads are whole", are_whole, [true, false, false, false])?;
    ensure(matches!(read(&damaged, false), Err(Unusable::WrongDigest)), "a damaged backup passes its digest")?;
    ensure(read(&cut, false).is_err(), "a backup that is cut short is read")?;
    ensure(matches!(read(&Bytes::new(), true), Err(Unusable::Empty)), "an empty file is not called empty")?;
    ensure(matches!(read(&file.slice(1..), true), Err(Unusable::Foreign)), "a foreign file is not called foreign")?;
    ensure(matches!(read(snapshot, false), Err(Unusable::NoDigest)), "a file with no digest is read unasked")?;
    for unverified in [snapshot, &with_bit_flipped(file, file.len() - 1)] {
        read(unverified, true).map_err(|error| format!("--skip-hash-check does not help: {error}"))?;
    }
    let damaged = with_bit_flipped(snapshot, dice.below(snapshot.len()));
    ensure(read(&damaged, true).is_err(), "--skip-hash-check lets a damaged snapshot pass")?;
    let mut later = file.to_vec();
    later[8..12].copy_from_slice(&(FORMAT_VERSION + 1 + dice.below(2) as u32).to_le_bytes());
    ensure(matches!(read(&later.into(), true), Err(Unusable::OtherFormat(_))), "a later format is not called that")
}

/// Writes the files of a restore, and checks that they make the member that `plan` describes.
fn check_folder(mut files: Files, plan: Plan, folder_id: u64) -> Result<Folder, String> {
    let mut snapshot = Vec::new();
    while let Some(piece) = files.next_snapshot_piece().map_err(brief)? {
        ensure(!piece.is_empty() && snapshot.len() < 1 << 24, "a restored snapshot does not end")?;
        snapshot.extend_from_slice(&piece);
    }
    let (snapshot, membership) = (Bytes::from(snapshot), Some(plan.cluster.membership()));
    let mut folder = Folder::from(files.records().map(|(path, bytes)| (path.to_owned(), bytes.into())));
    folder.insert(Files::snapshot_path(), snapshot.clone());

    let restored = Some(Restored { skips: plan.revision_bump != Some(0), first_term: 0 });
    let meta = snapshots::open(snapshot.clone())?.meta().clone();
    let place = (meta.last, meta.membership_id, meta.cluster_version);
    same("a restored snapshot's place", place, (Some(ORIGIN), Some(ORIGIN), PROTOCOL))?;
    same("a restored snapshot's cluster", (&meta.membership, meta.restored), (&membership, restored))?;

    let found = inspect(&folder).map_err(brief)?;
    let outline = (found.snapshot, found.log, found.segments, found.minor_damage);
    same("a restored folder", outline, (Some((ORIGIN, snapshot.len())), (None, Some(ORIGIN)), 0, Vec::new()))?;
    let record = found.record;
    let identity = (record.cluster_id, record.member_id(), record.name, record.folder_id, record.generation);
    same("a restored member", identity, (files.cluster_id(), plan.member_id, plan.name, folder_id.max(1), 1))?;
    same("its vote", record.vote, Some(Vote { term: plan.wall_clock_ms.max(1), ..Vote::default() }))?;
    let has_peers = plan.cluster.membership().members.len() > 1;
    same("whether it ignores --force-new-cluster", record.force_is_spent, has_peers)?;
    let cluster = (record.membership, record.membership_index, record.restored, record.cluster_version);
    same("its cluster", cluster, (membership, ORIGIN.index, restored, PROTOCOL)).map(|()| folder)
}

/// Checks what inspection says once a copy of the member record, or the log that the record names, is missing.
fn check_incomplete_folder(dice: &mut Dice, mut folder: Folder) -> Result<(), String> {
    let [lost, kept] = if dice.percent(50) { COPIES } else { [COPIES[1], COPIES[0]] };
    folder.remove(lost);
    let found = inspect(&folder).map_err(brief)?;
    ensure(matches!(&found.minor_damage[..], [only] if only.starts_with(lost)), "a lost record is not reported")?;
    let record = MemberRecord { newest_segment: dice.within(1..4), ..found.record };
    folder.insert(kept.to_owned(), member_record::encode(&record).into());
    ensure(matches!(inspect(&folder), Err(UnusableFolder::NoLog)), "a folder passes without its log")?;
    folder.insert(format!("{}/{}", wal::FOLDER, wal::owner_mark(record.folder_id)), Bytes::new());
    ensure(matches!(inspect(&folder), Err(UnusableFolder::Damaged(_))), "a folder passes without its last segment")
}
