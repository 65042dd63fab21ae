//! Walks the B+trees of a bbolt file. It needs no freelist, and trusts no number that it reads.
//!
//! A page is a header, a table of elements, and their keys and values. It may overflow into the pages after it.

use bytes::Bytes;
use quorate_log::u32_at;

use super::Unreadable;

pub(super) const MAGIC: u32 = 0xED0C_DAED;
pub(super) const VERSION: u32 = 2;
pub(super) const HEADER_BYTES: usize = 16;
pub(super) const ELEMENT_BYTES: usize = 16;
pub(super) const BRANCH: u16 = 1;
pub(super) const LEAF: u16 = 2;
/// The flag of a leaf element whose value is a bucket.
pub(super) const IS_BUCKET: u32 = 1;
/// The part of a meta page that its checksum covers.
const META_BYTES: usize = 56;
/// The length of a bucket's header: its root page and its sequence number. With no root page, its one leaf follows.
const BUCKET_HEADER_BYTES: usize = 16;
const PAGE_SIZES: std::ops::RangeInclusive<u32> = 9..=24;

/// An open bbolt file, as of its newest valid meta page.
pub struct Pages {
    bytes: Bytes,
    meta: Meta,
}

#[derive(Clone, Copy)]
struct Meta {
    page_bytes: usize,
    root: u64,
    page_count: u64,
    transaction: u64,
}

/// Where a bucket's tree is: under a root page, or inline as one leaf.
#[derive(Clone, Copy)]
pub enum Bucket<'a> {
    Rooted(u64),
    Inline(&'a [u8]),
}

struct Element<'a> {
    key: &'a [u8],
    value: &'a [u8],
    is_bucket: bool,
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes)
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_le_bytes)
}

/// The checksum of a meta page, which is FNV-1a.
pub(super) fn meta_checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Where a meta page may lie. The second one's place depends on the page size, which only a meta page gives.
fn meta_offsets() -> impl Iterator<Item = usize> {
    [0].into_iter().chain(PAGE_SIZES.map(|power| 1 << power))
}

impl Meta {
    fn at(bytes: &[u8], offset: usize) -> Option<Self> {
        let meta = bytes.get(offset + HEADER_BYTES..)?;
        let page_bytes = u32_at(meta, 8)? as usize;
        let sound = (u32_at(meta, 0)?, u32_at(meta, 4)?) == (MAGIC, VERSION)
            && u64_at(meta, META_BYTES)? == meta_checksum(&meta[..META_BYTES])
            && PAGE_SIZES.into_iter().any(|power| page_bytes == 1 << power)
            && (offset == 0 || offset == page_bytes);
        let (root, page_count, transaction) = (u64_at(meta, 16)?, u64_at(meta, 40)?, u64_at(meta, 48)?);
        sound.then_some(Self { page_bytes, root, page_count, transaction })
    }
}

impl Pages {
    pub fn has_magic(bytes: &[u8]) -> bool {
        meta_offsets().any(|offset| u32_at(bytes, offset + HEADER_BYTES) == Some(MAGIC))
    }

    pub fn open(bytes: Bytes) -> Result<Self, Unreadable> {
        let first = meta_offsets().find_map(|offset| Meta::at(&bytes, offset)).ok_or(Unreadable::NoMeta)?;
        let second = Meta::at(&bytes, first.page_bytes);
        let meta = second.filter(|second| second.transaction > first.transaction).unwrap_or(first);
        let expected_bytes = meta.page_count.saturating_mul(meta.page_bytes as u64);
        if expected_bytes > bytes.len() as u64 {
            return Err(Unreadable::CutShort { expected_bytes, found_bytes: bytes.len() as u64 });
        }
        Ok(Self { bytes, meta })
    }

    pub fn bucket(&self, name: &str) -> Result<Option<Bucket<'_>>, Unreadable> {
        let mut found = None;
        self.walk(Bucket::Rooted(self.meta.root), |element| {
            let root = u64_at(element.value, 0).zip(element.value.get(BUCKET_HEADER_BYTES..));
            let (root, inline) = root.filter(|_| element.is_bucket).ok_or(Unreadable::Record("a bucket"))?;
            if element.key == name.as_bytes() {
                found = Some(if root == 0 { Bucket::Inline(inline) } else { Bucket::Rooted(root) });
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// Visits a bucket's keys and values in order. The values share the file's bytes.
    pub fn each_in(
        &self,
        bucket: Bucket<'_>,
        mut visit: impl FnMut(&[u8], Bytes) -> Result<(), Unreadable>,
    ) -> Result<(), Unreadable> {
        self.walk(bucket, |element| match element.is_bucket {
            true => Err(Unreadable::Record("a nested bucket")),
            false => visit(element.key, self.bytes.slice_ref(element.value)),
        })
    }

    /// Visits a bucket's elements in order. It refuses a page that it meets twice and elements that overlap, so the
    /// work is bounded by the file's size.
    fn walk<'a>(
        &'a self,
        bucket: Bucket<'a>,
        mut visit: impl FnMut(Element<'a>) -> Result<(), Unreadable>,
    ) -> Result<(), Unreadable> {
        let (mut entered, mut pending) = (vec![false; self.meta.page_count as usize], vec![bucket]);
        let mut previous_key = None;
        while let Some(next) = pending.pop() {
            let (number, page) = match next {
                Bucket::Rooted(number) => (number, self.enter(number, &mut entered)),
                Bucket::Inline(page) => (self.meta.root, Ok(page)),
            };
            let damaged = |problem| Unreadable::Page { number, problem };
            let page = page.map_err(damaged)?;
            let (kind, table) = table_of(page).ok_or(damaged("its table does not fit it"))?;
            match kind {
                BRANCH if !table.is_empty() && pending.len() + table.len() <= entered.len() => {
                    pending.extend(table.iter().rev().filter_map(|row| u64_at(row, 8)).map(Bucket::Rooted));
                }
                LEAF => {
                    let mut free = HEADER_BYTES + table.len() * ELEMENT_BYTES;
                    for (position, row) in table.iter().enumerate() {
                        let element = element_of(page, position, row, &mut free);
                        let element = element.ok_or(damaged("a record lies outside its place"))?;
                        if previous_key.replace(element.key).is_some_and(|previous| previous >= element.key) {
                            return Err(damaged("its keys are out of order"));
                        }
                        visit(element)?;
                    }
                }
                _ => return Err(damaged("it is no branch or leaf of a tree")),
            }
        }
        Ok(())
    }

    /// Returns a page with its overflow pages, and marks them in `entered`.
    fn enter(&self, number: u64, entered: &mut [bool]) -> Result<&[u8], &'static str> {
        if !(2..self.meta.page_count).contains(&number) {
            return Err("it lies outside the file");
        }
        let (first, page_bytes) = (number as usize, self.meta.page_bytes);
        let page = &self.bytes[first * page_bytes..];
        let overflow = u32_at(page, 12).filter(|_| u64_at(page, 0) == Some(number));
        let count = 1 + overflow.ok_or("it carries another page's number")? as usize;
        let marks = entered.get_mut(first..first + count).ok_or("it overflows the file")?;
        if marks.contains(&true) {
            return Err("it is in the tree twice");
        }
        marks.fill(true);
        Ok(&page[..count * page_bytes])
    }
}

fn table_of(page: &[u8]) -> Option<(u16, &[[u8; ELEMENT_BYTES]])> {
    let rows = page.get(HEADER_BYTES..)?.as_chunks().0;
    Some((u16_at(page, 8)?, rows.get(..u16_at(page, 10)?.into())?))
}

/// Reads one element of a leaf. `free` is where the previous element ended, and is moved to the end of this one.
fn element_of<'a>(page: &'a [u8], position: usize, row: &[u8], free: &mut usize) -> Option<Element<'a>> {
    let start = HEADER_BYTES + position * ELEMENT_BYTES + u32_at(row, 4)? as usize;
    let (key, rest) = page.get(start..).filter(|_| start >= *free)?.split_at_checked(u32_at(row, 8)? as usize)?;
    let value = rest.get(..u32_at(row, 12)? as usize)?;
    *free = start + key.len() + value.len();
    Some(Element { key, value, is_bucket: u32_at(row, 0)? & IS_BUCKET != 0 })
}
