//! Copies a changing tree into a store again and again, and checks what is compared, written, kept and refused.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use quorate_state::Store;
use quorate_state::proto::znode::command::Kind;
use quorate_state::proto::znode::znode::Lifetime;
use quorate_state::proto::znode::{Acl, Connect, Import, Link, Write, Writes, Znode};
use quorate_state::zookeeper::copy::{Listing, zxid_above};
use quorate_state::zookeeper::wire::{Stat, flags};
use quorate_state::zookeeper::{Zxid, acl};

use super::bursts::create;
use super::snapshots::{ZXID_RAISE_MAX, hash};
use super::{UNLIMITED, Verdict, apply, same};
use crate::dice::Dice;
use crate::zookeeper::check::tree::{BUILT_IN, by_depth, is_below, parent_of};

const PATHS: [&str; 8] = ["/", "/a", "/a", "/b", "/zookeepers", "/a/x", "/a/x/p", "/b/x"];
/// The target's own ephemeral.
const OWN: &str = "/own";
const ROUNDS: usize = 12;
const BATCH_BYTES_MAX: usize = 256 << 10;
/// The zxids that 1,024 more elections in the source can use.
const ZXID_GAP: Zxid = 1024 << 32;

/// Znodes without their lifetimes and their counts of children, the shallow ones first.
type Rows = BTreeMap<(usize, String), Znode>;

fn new_znode(path: &str) -> Znode {
    let (data, acl) = (Some(Default::default()), vec![Acl::for_anyone(acl::ALL)]);
    Znode { path: path.to_owned(), data, acl, ..Znode::default() }
}

pub fn check(seed: u64) -> Verdict {
    let (dice, mut store) = (&mut Dice::new(seed), Store::default());
    let steps = vec![create("/a", flags::CONTAINER, 0).into(), create(OWN, flags::EPHEMERAL, 0).into()];
    let (link, writes) = (Some(Link { session: 1, epoch: 1 }), vec![Write { steps, closes_session: false }]);
    let connect = Connect { session: 1, is_new: true, ..Connect::default() };
    for kind in [Kind::Connect(connect), Kind::Writes(Writes { link, writes, ..Writes::default() })] {
        apply(&mut store, kind, UNLIMITED).map_err(|error| error.to_string())?;
    }
    let mut source = Rows::from(["/", "/a"].map(|path| (by_depth(path), new_znode(path))));
    for _ in 0..ROUNDS {
        (0..dice.pick(&[0, 1, 4, 12])).for_each(|_| change(dice, &mut source));
        copy(dice, &source, &mut store)?;
        check_refusal(dice, &mut store)?;
    }
    let beyond = dice.below(2) as Zxid;
    let highest = zxid_above(ZXID_RAISE_MAX - ZXID_GAP + beyond);
    same("the zxid above a high source's", highest, (beyond == 0).then_some(ZXID_RAISE_MAX))?;
    let znodes = vec![Znode { mzxid: ZXID_RAISE_MAX, ..new_znode("/last") }];
    let last = Import { zxid_min: ZXID_RAISE_MAX, znodes, ..Import::default() };
    same("the refusal of the highest zxid", apply(&mut store, Kind::Import(last), UNLIMITED).err(), None)
}

/// Removes a subtree, or sets one field of a znode. The values are few, so that the two trees often agree in a field.
fn change(dice: &mut Dice, source: &mut Rows) {
    let (path, value) = (dice.pick(&PATHS), dice.below(3) as i32);
    if path != "/" && dice.percent(12) {
        source.retain(|(_, other), _| other != path && !is_below(other, path));
    } else if source.contains_key(&by_depth(parent_of(path))) {
        let znode = source.entry(by_depth(path)).or_insert_with(|| new_znode(path));
        match dice.below(15) {
            0 => znode.czxid = value.into(),
            1 => znode.mzxid = value.into(),
            2 => znode.pzxid = value.into(),
            3 => znode.ctime_ms = value.into(),
            4 => znode.mtime_ms = value.into(),
            5 => znode.version = value,
            6 => znode.acl_version = value,
            7 => znode.acl = vec![Acl::for_anyone(value)],
            8..11 => {
                znode.data = dice.pick(&[None, Some(9), Some(140_000), Some(270_000)]).map(|it| vec![0; it].into())
            }
            _ => znode.creations = value,
        }
    }
}

/// The source as an importer sees it through the protocol, with an ephemeral and the system's znodes.
fn list_source(dice: &mut Dice, source: &Rows) -> Listing {
    let (mut listing, left_out) =
        (Listing::default(), ["/zookeeper", "/zookeeper/quota/x", "/ephemeral"].map(new_znode));
    for znode in source.values().chain(&left_out).cloned() {
        let Znode { path, data, acl, czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, .. } = znode;
        let (children, owner) = (dice.below(4) as i32, i64::from(path == "/ephemeral"));
        let stat = Stat { czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, ..Stat::default() };
        let stat = Stat { child_version: 2 * znode.creations - children, children, owner, ..stat };
        listing.add(Znode::seen(path, data, acl, stat));
    }
    listing
}

fn all_rows(store: &Store) -> Vec<Znode> {
    let tree = store.znodes().tree();
    tree.after("").map(|(key, node)| tree.row(key.path(), &node).expect("nothing is corrupt")).collect()
}

fn copied_rows(all: &[Znode]) -> Rows {
    let copied = all.iter().filter(|row| row.path != OWN && !BUILT_IN[1..].contains(&row.path.as_str()));
    copied.map(|row| (by_depth(&row.path), Znode { children: 0, lifetime: None, ..row.clone() })).collect()
}

/// Checks the comparisons on which an import decides whether it would overwrite something, and whether it is done.
fn check_comparisons((listing, rows): (&Listing, &Rows), (other_listing, others): (&Listing, &Rows)) -> Verdict {
    let content = |row: &Znode| Znode { pzxid: 0, creations: 0, ..row.clone() };
    let mut used = rows.iter().filter(|(_, row)| content(row) != new_znode("/"));
    let lacking = used.find(|(key, row)| others.get(key).map(content) != Some(content(row)));
    same("the first znode lacking", listing.first_not_in(other_listing), lacking.map(|(_, row)| row.path.as_str()))?;
    let differing = listing.first_difference(other_listing).map(by_depth);
    let does_differ = differing.map(|key| rows.get(&key) != others.get(&key));
    same("the first difference is one", does_differ, (rows != others).then_some(true))?;
    let ahead = rows.iter().filter(|(key, row)| others.get(key).is_some_and(|other| other.creations < row.creations));
    same(
        "the counters ahead",
        listing.counted_further_than(other_listing),
        ahead.map(|(key, _)| key.1.clone()).collect(),
    )
}

fn copy(dice: &mut Dice, source: &Rows, store: &mut Store) -> Verdict {
    let (before, mut wanted, mut present) = (all_rows(store), list_source(dice, source), Listing::default());
    before.iter().for_each(|row| present.add(row.clone()));
    let (target, mut expected) = (copied_rows(&before), source.clone());
    check_comparisons((&wanted, source), (&present, &target))?;
    check_comparisons((&present, &target), (&wanted, source))?;

    wanted.keep_counters_of(&present);
    let skipping = dice.percent(15).then(|| dice.pick(&PATHS));
    skipping.inspect(|path| wanted.skip_sequence_numbers(path));
    for (key, row) in &mut expected {
        let old = target.get(key).filter(|old| old.czxid == row.czxid && old.ctime_ms == row.ctime_ms);
        if let Some(old) = old.filter(|old| old.creations > row.creations) {
            (row.creations, row.pzxid) = (old.creations, old.pzxid.max(row.pzxid));
        }
        row.creations += if skipping == Some(row.path.as_str()) { 1_000_000 } else { 0 };
    }

    let (source_zxid, own_zxid) = (dice.within(3..9 << 32) as Zxid, store.znodes().zxid());
    let imports = wanted.imports(&present, zxid_above(source_zxid).ok_or("a low zxid is refused")?);
    check_batches(&imports)?;
    let removed = target.keys().filter(|key| !source.contains_key(key));
    let parents = BTreeSet::from_iter(removed.map(|(_, path)| parent_of(path)));
    let needed = expected.iter().filter(|&(key, row)| target.get(key) != Some(row) || parents.contains(&*row.path));
    let written = imports.iter().flat_map(|import| &import.znodes).map(|row| &row.path);
    same("the znodes written", Vec::from_iter(written), needed.map(|(_, row)| &row.path).collect())?;
    let zxid = own_zxid.max(source_zxid + ZXID_GAP) + imports.len() as Zxid;
    for import in imports {
        same("the zxid that a batch asks for", import.zxid_min, source_zxid + ZXID_GAP)?;
        // Removals go through under NOSPACE.
        let quota_bytes = if import.znodes.is_empty() { 0 } else { UNLIMITED };
        apply(store, Kind::Import(import), quota_bytes).map_err(|error| error.to_string())?;
    }
    same("the zxid after an import", store.znodes().zxid(), zxid)?;
    let after = all_rows(store);
    for row in &after {
        let lifetime = before.iter().find(|old| old.path == row.path).and_then(|old| old.lifetime);
        let children = after.iter().filter(|child| child.path != "/" && parent_of(&child.path) == row.path).count();
        same("a lifetime and a count of children", (row.lifetime, row.children), (lifetime, children as i32))?;
    }
    same("the copy", copied_rows(&after), expected)
}

/// Each batch is as large as it may be. Only a single znode may be larger.
fn check_batches(imports: &[Import]) -> Verdict {
    let sizes = Vec::from_iter(imports.iter().map(|import| {
        Vec::from_iter(import.removals.iter().map(String::len).chain(import.znodes.iter().map(Message::encoded_len)))
    }));
    let total = |batch: &[usize]| batch.iter().sum::<usize>();
    let is_full = |pair: &[Vec<usize>]| {
        !pair[0].is_empty() && pair[1].first().is_some_and(|next| total(&pair[0]) + next > BATCH_BYTES_MAX)
    };
    let fit = sizes.iter().all(|batch| batch.len() == 1 || total(batch) <= BATCH_BYTES_MAX);
    if fit && sizes.windows(2).all(is_full) { Ok(()) } else { Err(format!("the batches have the sizes {sizes:?}")) }
}

/// An import with one fault is refused, and changes nothing.
fn check_refusal(dice: &mut Dice, store: &mut Store) -> Verdict {
    let (zxid_min, mut last, mut quota_bytes) = (store.znodes().zxid() + 9, new_znode("/last"), UNLIMITED);
    let mut import = Import { zxid_min, znodes: vec![new_znode("/first")], ..Import::default() };
    match dice.below(10) {
        0 | 1 => import.removals.push(dice.pick(&["/zookeeper/quota", "", "/none", "/own/"]).to_owned()),
        2 | 3 => last.path = dice.pick(&[OWN, "/own/child", "/no/parent", "/.."]).to_owned(),
        4 => last.acl.clear(),
        5 => last.acl.push(Acl::new(acl::ALL, "sasl", "alice")),
        6 => last.lifetime = Some(Lifetime::Container(true)),
        7 => *[&mut last.czxid, &mut last.mzxid, &mut last.pzxid][dice.below(3)] = zxid_min + 1,
        8 => import.zxid_min = ZXID_RAISE_MAX + 1,
        _ => quota_bytes = 0,
    }
    import.znodes.push(last);
    let before = hash(store.znodes());
    let is_refused = apply(store, Kind::Import(import.clone()), quota_bytes).is_err();
    same(format!("refused, and the hash, for {import:?}"), (is_refused, hash(store.znodes())), (true, before))
}
