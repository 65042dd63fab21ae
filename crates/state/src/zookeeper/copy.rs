//! Compares two trees of znodes, and builds the commands that make one a copy of the other.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::acl::Acl;
use super::path::Key;
use super::tree::Tree;
use super::wire::Stat;
use super::{ZXID_RAISE_MAX, Zxid, path};
use crate::proto::znode::znode::Lifetime;
use crate::proto::znode::{Import, Znode};

/// How many elections the source may have before its clients move over. A zxid's upper half counts elections.
const ELECTIONS_ALLOWED: Zxid = 1024;
/// How many sequence numbers to skip under a znode for which the source is still giving them out.
pub const SEQUENCE_GAP: i32 = 1_000_000;
const BATCH_BYTES_ENOUGH: usize = 256 << 10;

/// Znodes, with parents before their children.
#[derive(Default, PartialEq)]
pub struct Listing(pub BTreeMap<Key, Znode>);

impl Znode {
    /// Builds a znode from the data, ACL and `Stat` that a server has returned.
    pub fn seen(path: String, data: Option<Bytes>, acl: Vec<Acl>, stat: Stat) -> Self {
        let Stat { czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, children, .. } = stat;
        let creations = (stat.child_version.wrapping_add(children) as u32 / 2) as i32;
        let lifetime = (stat.owner != 0).then_some(Lifetime::Owner(stat.owner));
        Self {
            path,
            data,
            acl,
            lifetime,
            czxid,
            mzxid,
            pzxid,
            ctime_ms,
            mtime_ms,
            version,
            acl_version,
            creations,
            children,
        }
    }

    /// Whether the znodes are equal, apart from the fields that creating and deleting children changes.
    fn has_content_of(&self, other: &Self) -> bool {
        *self == Self { pzxid: self.pzxid, creations: self.creations, ..other.clone() }
    }
}

/// Whether an import copies `path`. `/zookeeper` and its descendants are left out, since each server has its own.
pub fn is_copied(path: &str) -> bool {
    path != path::SYSTEM && !path::ancestors(path).any(|ancestor| ancestor == path::SYSTEM)
}

pub fn zxid_above(source: Zxid) -> Option<Zxid> {
    source.checked_add(ELECTIONS_ALLOWED << 32).filter(|&zxid| zxid <= ZXID_RAISE_MAX)
}

impl Listing {
    /// Adds a znode, unless it is ephemeral or a system znode. Its child count is dropped, as that includes ephemerals.
    pub fn add(&mut self, znode: Znode) {
        if is_copied(&znode.path) && !matches!(znode.lifetime, Some(Lifetime::Owner(_))) {
            self.0.insert(Key::of(&znode.path), Znode { children: 0, lifetime: None, ..znode });
        }
    }

    /// The path of the first znode that `other` lacks, or has with different content. An untouched root does not count.
    pub fn first_not_in(&self, other: &Self) -> Option<&str> {
        let new_tree = Tree::default();
        let new_root = new_tree.get(path::ROOT).and_then(|root| new_tree.row(path::ROOT, &root).ok());
        let new_root = new_root.map(|root| Znode { children: 0, ..root });
        let is_kept =
            |key: &Key, own: &Znode| other.0.get(key).into_iter().chain(&new_root).any(|it| own.has_content_of(it));
        self.0.iter().find(|(key, own)| !is_kept(key, own)).map(|(key, _)| key.path())
    }

    /// The first path at which the two listings differ in any way.
    pub fn first_difference<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        self.0.keys().chain(other.0.keys()).find(|key| self.0.get(*key) != other.0.get(*key)).map(Key::path)
    }

    /// The paths whose sequence counter is higher here than in `other`, which would give out those numbers again.
    pub fn counted_further_than(&self, other: &Self) -> Vec<String> {
        let is_ahead = |key: &Key, own: &Znode| other.0.get(key).is_some_and(|it| own.creations > it.creations);
        self.0.iter().filter(|(key, own)| is_ahead(key, own)).map(|(key, _)| key.path().to_owned()).collect()
    }

    /// Adopts the sequence counters that are higher on the same znode in `copy`, whose clients may hold those numbers.
    pub fn keep_counters_of(&mut self, copy: &Self) {
        for (key, own) in &mut self.0 {
            let same = copy.0.get(key).filter(|it| (it.czxid, it.ctime_ms) == (own.czxid, own.ctime_ms));
            if let Some(ahead) = same.filter(|it| it.creations > own.creations) {
                (own.creations, own.pzxid) = (ahead.creations, ahead.pzxid.max(own.pzxid));
            }
        }
    }

    pub fn skip_sequence_numbers(&mut self, path: &str) {
        if let Some(znode) = self.0.get_mut(&Key::of(path)) {
            znode.creations = znode.creations.saturating_add(SEQUENCE_GAP);
        }
    }

    /// The commands that turn `target` into this listing. There is always at least one.
    pub fn imports(&self, target: &Self, zxid_min: Zxid) -> Vec<Import> {
        let removals: Vec<_> = target.0.keys().rev().filter(|key| !self.0.contains_key(*key)).map(Key::path).collect();
        // A removal changes the parent, so the parent is written again.
        let parents: std::collections::BTreeSet<_> = removals.iter().filter_map(|path| path::parent(path)).collect();
        let changed =
            self.0.iter().filter(|&(key, own)| target.0.get(key) != Some(own) || parents.contains(key.path()));

        let (mut imports, mut bytes) = (vec![Import { zxid_min, ..Import::default() }], 0);
        let mut add = |size: usize, put: &dyn Fn(&mut Import)| {
            if bytes > 0 && bytes + size > BATCH_BYTES_ENOUGH {
                imports.push(Import { zxid_min, ..Import::default() });
                bytes = 0;
            }
            bytes += size;
            imports.last_mut().into_iter().for_each(put);
        };
        removals.iter().for_each(|&path| add(path.len(), &|import| import.removals.push(path.to_owned())));
        changed.for_each(|(_, znode)| {
            add(prost::Message::encoded_len(znode), &|import| import.znodes.push(znode.clone()))
        });
        imports
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A listing of persistent znodes, each with its sequence counter and the size of its data.
    fn listing(znodes: &[(&str, i32, usize)]) -> Listing {
        let mut listing = Listing::default();
        for &(path, creations, bytes) in znodes {
            listing.add(Znode { path: path.into(), creations, data: Some(vec![0; bytes].into()), ..Znode::default() });
        }
        listing
    }

    #[test]
    fn system_znodes_and_ephemerals_are_left_out() {
        let mut all = listing(&[("/zookeeper", 0, 0), ("/zookeeper/quota/a", 0, 0), ("/zookeepers", 0, 0)]);
        all.add(Znode::seen("/own".into(), None, Vec::new(), Stat { owner: 7, ..Stat::default() }));
        assert_eq!(Vec::from_iter(all.0.keys().map(Key::path)), ["/zookeepers"]);
    }

    #[test]
    fn no_sequence_number_is_given_out_again() {
        let source = || listing(&[("/ahead", 9, 0), ("/behind", 2, 0), ("/level", 5, 0)]);
        let copy = listing(&[("/ahead", 5, 0), ("/behind", 5, 0), ("/level", 5, 0)]);
        assert_eq!(source().counted_further_than(&copy), ["/ahead"]);
        assert_eq!((source().first_not_in(&copy), source().first_difference(&copy)), (None, Some("/ahead")));
        let mut merged = source();
        merged.keep_counters_of(&copy);
        merged.skip_sequence_numbers("/ahead");
        assert_eq!(Vec::from_iter(merged.0.values().map(|znode| znode.creations)), [9 + SEQUENCE_GAP, 5, 5]);
    }

    #[test]
    fn an_import_removes_children_first_writes_only_what_differs_and_is_split_by_size() {
        let target = listing(&[("/a", 0, 0), ("/a/old", 0, 0), ("/a/old/x", 0, 0), ("/same", 0, 0)]);
        let source = listing(&[("/a", 0, 0), ("/b", 0, 200 << 10), ("/c", 0, 300 << 10), ("/same", 0, 0)]);
        assert_eq!(target.first_not_in(&source), Some("/a/old"));
        let imports = source.imports(&target, 7);
        let paths = |import: &Import| Vec::from_iter(import.znodes.iter().map(|znode| znode.path.clone())).join(" ");
        assert_eq!(Vec::from_iter(imports.iter().map(paths)), ["/a /b", "/c"]);
        assert_eq!(imports[0].removals, ["/a/old/x", "/a/old"]);
        assert_eq!(listing(&[("/c", 0, 300 << 10)]).imports(&Listing::default(), 7).len(), 1);
    }
}
