//! Writes bbolt files, which is what etcd's snapshots are, with a drawn layout and perhaps one flaw.

use std::collections::BTreeMap;

use crate::dice::Dice;

pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;
pub type Buckets = BTreeMap<&'static str, Records>;

const MAGIC: u32 = 0xED0C_DAED;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const META: u16 = 4;
/// The length of a page's header, and of each element in the table after it.
const ROW_BYTES: usize = 16;

/// What makes a file unreadable. Most flaws of pages are in the bucket `key`, which needs more than four records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    CutShort,
    WrongMagic,
    WrongVersion,
    WrongChecksum,
    WrongPageNumber,
    UnknownPageKind,
    EmptyBranch,
    ChildOutsideFile,
    ChildTwice,
    OverflowPastEnd,
    KeysOutOfOrder,
    OverlappingRecords,
    NestedBucket,
    PlainValueAsBucket,
}

pub const FLAWS: [Flaw; 14] = {
    use Flaw::*;
    [
        CutShort,
        WrongMagic,
        WrongVersion,
        WrongChecksum,
        WrongPageNumber,
        UnknownPageKind,
        EmptyBranch,
        ChildOutsideFile,
        ChildTwice,
        OverflowPastEnd,
        KeysOutOfOrder,
        OverlappingRecords,
        NestedBucket,
        PlainValueAsBucket,
    ]
};

type Record<'a> = (&'a [u8], &'a [u8]);

struct Writer {
    file: Vec<u8>,
    page_bytes: usize,
    fanout: usize,
    /// The flaw, until it has been written.
    flaw: Option<Flaw>,
}

pub fn write(dice: &mut Dice, buckets: &Buckets, flaw: Option<Flaw>) -> Vec<u8> {
    let page_bytes = dice.pick(&[512, 512, 1024, 4096]);
    let fanout = if flaw.is_some() { 4 } else { dice.pick(&[2, 5, 30]) };
    let mut writer = Writer { file: vec![0; 2 * page_bytes], page_bytes, fanout, flaw: None };
    // The older meta page leads to a database with no buckets.
    let old_root = writer.append(leaf(&[], 1));
    let mut entries = Vec::new();
    for (&name, records) in buckets {
        let records = Vec::from_iter(records.iter().map(|(key, value)| (&key[..], &value[..])));
        writer.flaw = flaw.filter(|_| name == "key");
        let is_inline = records.is_empty() || (records.len() < 4 && dice.percent(70));
        let (root, inline) = if is_inline { (0, leaf(&records, 0)) } else { (writer.tree(&records), Vec::new()) };
        entries.push((name.as_bytes(), [&root.to_le_bytes()[..], &[0; 8], &inline].concat()));
    }
    let entries = Vec::from_iter(entries.iter().map(|(name, value)| (*name, &value[..])));
    let mut root = leaf(&entries, (flaw != Some(Flaw::PlainValueAsBucket)).into());
    if flaw == Some(Flaw::OverlappingRecords) {
        // The first value grows into the next key. A bucket with a byte too many is otherwise sound.
        root[ROW_BYTES + 12..2 * ROW_BYTES].copy_from_slice(&(entries[0].1.len() as u32 + 1).to_le_bytes());
    }
    let root = writer.append(root);

    let (newer, transaction) = (dice.below(2), dice.within(1..1000));
    writer.meta(newer, root, transaction + 1, flaw);
    // A meta page that was being written at a crash counts for nothing, however new it is.
    match dice.percent(30) {
        true => writer.meta(1 - newer, old_root, transaction + 2, Some(Flaw::WrongChecksum)),
        false => writer.meta(1 - newer, old_root, transaction, None),
    }
    // etcd's files grow ahead of the pages that are in use.
    let length = writer.file.len() + dice.below(2) * page_bytes;
    let length = if flaw == Some(Flaw::CutShort) { writer.file.len() - dice.pick(&[1, page_bytes]) } else { length };
    writer.file.resize(length, 0);
    writer.file
}

/// A page without its number. Each element's `row` is made of its distance to its data, and of the record.
fn page(kind: u16, records: &[Record], row: impl Fn(u32, Record) -> Vec<u8>) -> Vec<u8> {
    let mut page = [&[0; 8][..], &kind.to_le_bytes(), &(records.len() as u16).to_le_bytes(), &[0; 4]].concat();
    let mut data = Vec::new();
    for (at, &(key, value)) in records.iter().enumerate() {
        page.extend(row(((records.len() - at) * ROW_BYTES + data.len()) as u32, (key, value)));
        data.extend_from_slice(key);
        data.extend_from_slice(if kind == LEAF { value } else { &[] });
    }
    [page, data].concat()
}

fn leaf(records: &[Record], flags: u32) -> Vec<u8> {
    let row = |distance, (key, value): Record| {
        [flags, distance, key.len() as u32, value.len() as u32].map(u32::to_le_bytes).concat()
    };
    page(LEAF, records, row)
}

/// A branch page. The value of each record is a child's page number.
fn branch(children: &[Record]) -> Vec<u8> {
    page(BRANCH, children, |distance, (key, child)| {
        [&distance.to_le_bytes()[..], &(key.len() as u32).to_le_bytes(), child].concat()
    })
}

impl Writer {
    fn takes(&mut self, flaw: Flaw) -> bool {
        self.flaw.take_if(|due| *due == flaw).is_some()
    }

    fn append(&mut self, mut page: Vec<u8>) -> u64 {
        let (number, count) = ((self.file.len() / self.page_bytes) as u64, page.len().div_ceil(self.page_bytes));
        let overflow = if self.takes(Flaw::OverflowPastEnd) { 1 << 20 } else { count as u32 - 1 };
        page[..8].copy_from_slice(&(number + u64::from(self.takes(Flaw::WrongPageNumber))).to_le_bytes());
        page[12..16].copy_from_slice(&overflow.to_le_bytes());
        page[8] |= if self.takes(Flaw::UnknownPageKind) { META as u8 } else { 0 };
        page.resize(count * self.page_bytes, 0);
        self.file.extend(page);
        number
    }

    /// Writes the pages of a tree, and returns the number of its root.
    fn tree(&mut self, records: &[Record]) -> u64 {
        if records.len() <= self.fanout {
            return self.write_leaf(records.to_vec());
        }
        let groups = records.chunks(records.len().div_ceil(self.fanout).max(self.fanout));
        let mut children = Vec::from_iter(groups.map(|group| (group[0].0, self.tree(group))));
        if self.takes(Flaw::ChildOutsideFile) {
            children[0].1 = 1 << 20;
        } else if self.takes(Flaw::EmptyBranch) {
            children.push((&[], self.append(branch(&[]))));
        } else if self.takes(Flaw::ChildTwice) {
            // The leaf is empty, so that its keys are not out of order as well.
            children.extend([(&[][..], self.append(leaf(&[], 0))); 2]);
        }
        let numbers = Vec::from_iter(children.iter().map(|(_, number)| number.to_le_bytes()));
        self.append(branch(&Vec::from_iter(
            children.iter().zip(&numbers).map(|(child, number)| (child.0, &number[..])),
        )))
    }

    fn write_leaf(&mut self, mut records: Vec<Record>) -> u64 {
        if self.takes(Flaw::KeysOutOfOrder) {
            records.insert(0, records[0]);
        }
        let page = leaf(&records, self.takes(Flaw::NestedBucket).into());
        self.append(page)
    }

    fn meta(&mut self, number: usize, root: u64, transaction: u64, flaw: Option<Flaw>) {
        let wrong = |kind| u32::from(flaw == Some(kind));
        let start = [MAGIC + wrong(Flaw::WrongMagic), 2 + wrong(Flaw::WrongVersion), self.page_bytes as u32, 0];
        let (no_freelist, pages) = (u64::MAX, (self.file.len() / self.page_bytes) as u64);
        let mut meta = start.map(u32::to_le_bytes).concat();
        meta.extend([root, 0, no_freelist, pages, transaction].map(u64::to_le_bytes).concat());
        let fnv1a = meta
            .iter()
            .fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        meta.extend((fnv1a ^ u64::from(wrong(Flaw::WrongChecksum))).to_le_bytes());
        let page = [&(number as u64).to_le_bytes()[..], &META.to_le_bytes(), &[0; 6], &meta].concat();
        self.file[number * self.page_bytes..][..page.len()].copy_from_slice(&page);
    }
}
