//! Saves and loads the znodes that a scenario has left: as they are, with forged rows, and across a restore.

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::{LogId, SnapshotMeta};
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};
use quorate_state::Store;
use quorate_state::proto::store::{IndexBlock, Summary};
use quorate_state::proto::znode::znode::Lifetime;
use quorate_state::proto::znode::{ExpiryRow, Link, Rows, SessionRow, Timer, Znode};
use quorate_state::section::{Recovery, Section};
use quorate_state::store::ImageWriter;
use quorate_state::zookeeper::{Znodes, Zxid};

use super::{Verdict, same};
use crate::dice::Dice;
use crate::zookeeper::check::tree::Tree;

pub const ZXID_RAISE_MAX: Zxid = 1 << 62;
const TTL_MS_MAX: u64 = (1 << 40) - 1;
const FORGERIES: usize = 14;

fn file_of(mut write_more: impl FnMut(&mut SnapshotWriter) -> bool) -> SnapshotFile {
    let mut out = SnapshotWriter::default();
    while write_more(&mut out) {}
    out.finish(SnapshotMeta::default());
    SnapshotFile::open("snapshot", out.take()).expect("nothing is corrupt")
}

fn write(store: &Store) -> (ImageWriter, SnapshotFile) {
    let mut image = store.freeze();
    let file = file_of(|out| image.write_more(out).expect("nothing is corrupt"));
    (image, file)
}

/// Has the store serve its data from a new snapshot.
pub fn rebase(store: &mut Store) {
    let (image, file) = write(store);
    store.rebase(image, file);
}

/// The store as loaded from its own snapshot. It must hold the model's tree.
pub fn reloaded(dice: &mut Dice, store: &Store, tree: &Tree) -> Result<Store, String> {
    let file = write(store).1;
    let load = || Store::load(&file).map_err(|damage| damage.to_string());
    let loaded = load()?;
    same("the hash after a snapshot", loaded.hash(), store.hash())?;
    let data_bytes: usize = tree.values().filter_map(|node| node.data.as_ref()).map(Bytes::len).sum();
    let memory_bytes = 2 * store.znodes().size_bytes().saturating_sub(data_bytes as u64);
    same("the memory for znodes", [store, &loaded].map(|it| it.znodes().memory_bytes()), [memory_bytes; 2])?;
    let held = loaded.znodes().tree();
    for (path, node) in tree {
        let actual = held.get(path).map(|it| (held.data(&it), held.acl(&it), it.stat()));
        same(path, actual, Some((Ok(node.data.clone()), &node.acl, node.stat)))?;
    }
    check_damaged_data(dice, load()?, tree).map(|()| loaded)
}

/// Flips a bit of a znode's data in the file that the store serves from. No read may show it.
fn check_damaged_data(dice: &mut Dice, mut store: Store, tree: &Tree) -> Verdict {
    let with_data = Vec::from_iter(tree.iter().filter(|(_, node)| node.stat.data_bytes > 0));
    let Some(&(path, node)) = with_data.get(dice.below(with_data.len().max(1))) else { return Ok(()) };
    let (image, file) = write(&store);
    let start = Znode { path: path.clone(), data: node.data.clone(), ..Znode::default() }.encode_to_vec();
    let mut bytes = file.bytes().to_vec();
    let at = bytes.windows(start.len()).position(|part| part == start).ok_or("a snapshot lacks a znode's data")?;
    bytes[at + start.len() - 1] ^= 1;
    store.rebase(image, SnapshotFile::open("snapshot", bytes.into()).map_err(|damage| damage.to_string())?);
    let held = store.znodes().tree();
    same("damaged data is read", held.get(path).map(|it| held.data(&it).is_ok()), Some(false))
}

/// The rows of a snapshot, as one block.
fn rows_of(znodes: &Znodes) -> Option<Rows> {
    let (mut image, mut all) = (znodes.freeze(), None::<Rows>);
    let file = file_of(|out| image.save_more(out, &mut Summary::default()).expect("nothing is corrupt"));
    let add = |block: IndexBlock| {
        let (all, rows) = (all.get_or_insert_default(), block.znodes.unwrap_or_default());
        all.znodes.extend(rows.znodes);
        all.sessions.extend(rows.sessions);
        all.expiries.extend(rows.expiries);
        all.summary = rows.summary;
    };
    file.read_index(add).expect("nothing is corrupt");
    all
}

fn load(rows: Option<Rows>) -> Option<Znodes> {
    let mut znodes = Znodes::default();
    let (mut loader, file) = (znodes.loader(), file_of(|_| false));
    loader.read_block(&mut IndexBlock { znodes: rows, ..IndexBlock::default() }, &file, 0);
    loader.finish(&Summary::default(), &file).map(|()| znodes)
}

pub fn hash(znodes: &Znodes) -> u32 {
    znodes.freeze().hash().expect("nothing is corrupt")
}

pub fn check(dice: &mut Dice, znodes: &Znodes) -> Verdict {
    same("the rows of a tree that was never used", load(None).map(|unused| rows_of(&unused)), Some(None))?;
    let rows = rows_of(znodes).ok_or("a snapshot lacks the znodes")?;
    for fault in [None, Some(dice.below(FORGERIES)), Some(dice.below(FORGERIES)), Some(dice.below(FORGERIES))] {
        let is_loaded = load(Some(forge(rows.clone(), fault))).is_some();
        same(format!("rows with the fault {fault:?} are loaded"), is_loaded, fault.is_none())?;
    }
    check_shifted_clock(dice, znodes, rows.clone())?;
    check_restore(dice, load(Some(rows)).ok_or("sound rows are refused")?)
}

/// Puts every number at its limit. `fault` is the one that goes beyond, or the one row that contradicts the others.
fn forge(mut rows: Rows, fault: Option<usize>) -> Rows {
    let has = |number| fault == Some(number);
    let count = |number| LogId::COUNT_MAX - 1 + u64::from(has(number));
    let summary = rows.summary.get_or_insert_default();
    (summary.clock_ms, summary.renewals) = (count(0), count(1));
    summary.zxid = if has(2) { -1 } else { ZXID_RAISE_MAX / 2 * 3 - 1 + Zxid::from(has(3)) };
    rows.summary.take_if(|_| has(4));
    let link = Some(Link { session: -1, epoch: count(5) });
    let timer = Some(Timer { duration_ms: TTL_MS_MAX + u64::from(has(6)), ..Timer::default() });
    rows.sessions.push(SessionRow { link, next_sequence: count(7), timer, ..SessionRow::default() });
    rows.expiries.push(ExpiryRow { path: if has(8) { "/" } else { "/ttl" }.to_owned(), timer });
    let row = |path: &str, lifetime| Znode { path: path.to_owned(), lifetime, ..Znode::default() };
    rows.znodes.push(row("/ttl", Some(Lifetime::TtlMs(TTL_MS_MAX + u64::from(has(9))))));
    rows.znodes.push(row("/own", Some(Lifetime::Owner(if has(10) { -2 } else { -1 }))));
    let strays = [(11, "/ttl"), (12, "/own/child"), (13, "/no/parent")];
    rows.znodes.extend(strays.into_iter().filter(|&(number, _)| has(number)).map(|(_, path)| row(path, None)));
    rows
}

/// Members' clocks can differ by a constant, so the hash must depend only on the time that each timer has left.
fn check_shifted_clock(dice: &mut Dice, znodes: &Znodes, mut rows: Rows) -> Verdict {
    let (shift_ms, moves_deadlines, mut is_equal) = (dice.within(1..1000), dice.percent(50), true);
    rows.summary.get_or_insert_default().clock_ms += shift_ms;
    let timers =
        rows.sessions.iter_mut().map(|row| &mut row.timer).chain(rows.expiries.iter_mut().map(|row| &mut row.timer));
    for timer in timers.flatten().filter(|timer| timer.deadline_ms != 0) {
        timer.deadline_ms += if moves_deadlines { shift_ms } else { 0 };
        is_equal = moves_deadlines;
    }
    same("the hash is equal with another clock", load(Some(rows)).map(|it| hash(&it) == hash(znodes)), Some(is_equal))
}

/// After a restore, a client that has seen any zxid of the lost writes may have missed every change.
fn check_restore(dice: &mut Dice, mut znodes: Znodes) -> Verdict {
    let before = znodes.zxid();
    let bump = dice.pick(&[0, 1, 2, 1000, ZXID_RAISE_MAX - before, ZXID_RAISE_MAX - before + 1]);
    let bumped = znodes.recover(Recovery::Restore { bump: bump as u64 }).ok().map(|()| znodes.zxid());
    same("the zxid after a bump", bumped, Some(before + bump).filter(|&zxid| zxid <= ZXID_RAISE_MAX))?;
    znodes
        .recover(Recovery::Skip { wall_clock_ms: dice.within(1 << 40..1 << 41) })
        .map_err(|error| error.to_string())?;
    let znodes = load(rows_of(&znodes)).ok_or("restored rows are refused")?;
    let after = znodes.zxid();
    for seen in [before - 1, before, before + 1, before + 2, after - 1, after] {
        let (missed, is_lost) =
            ([seen, seen + 1].map(|zxid| znodes.may_have_missed(zxid, seen)), before < seen && seen < after);
        same(format!("missed at {seen}, after a skip from {before} to {after}"), missed, [is_lost, true])?;
    }
    Ok(())
}
