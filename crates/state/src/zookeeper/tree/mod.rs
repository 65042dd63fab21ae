//! The tree of znodes. A clone is cheap, and is unaffected by later writes.

mod acls;
mod copies;
mod data;
mod znode;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use quorate_log::storage::damage::Damage;

use self::acls::Acls;
pub(super) use self::data::{Archive, Source};
use self::data::{Data, DataFiles};
pub use self::znode::{Lifetime, Znode};
use super::acl::Acl;
use super::path::Key;
use super::{acl, path};
use crate::Revision;
use crate::btree::{BTree, Scan};
use crate::keys::key_range::{End, KeyRange, prefix_end};
use crate::proto::znode as proto;

/// The bytes that a znode, an ACL entry or a session counts against the quota, beyond its strings and data.
pub(super) const OVERHEAD_BYTES: usize = 64;
/// The tree has no history, so any revision stands for the present.
const NOW: Revision = Revision(0);

#[derive(Clone)]
pub struct Tree {
    /// The znodes by [`Key`].
    nodes: BTree<Znode>,
    acls: Acls,
    pub(super) files: DataFiles,
    /// The size of the tree, minus that of a new tree with only the built-in znodes.
    size_bytes: i64,
    data_bytes: i64,
}

impl Default for Tree {
    fn default() -> Self {
        let (nodes, acls, files) = Default::default();
        let mut tree = Self { nodes, acls, files, size_bytes: 0, data_bytes: 0 };
        for (path, node, permissions) in [
            (path::ROOT, Znode { children: 1, ..Znode::default() }, acl::ALL),
            (path::SYSTEM, Znode { children: 2, ..Znode::default() }, acl::ALL),
            (path::CONFIG, Znode { acl_version: -1, ..Znode::default() }, acl::READ),
            (path::QUOTA, Znode::default(), acl::ALL),
        ] {
            tree.insert(&Key::of(path), node, Some(&[]), &[Acl::for_anyone(permissions)]);
        }
        Self { size_bytes: 0, ..tree }
    }
}

impl Tree {
    pub fn count(&self) -> usize {
        self.nodes.key_count()
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.max(0) as u64
    }

    /// The part of the size that is data, and so is in files.
    pub fn data_bytes(&self) -> u64 {
        self.data_bytes as u64
    }

    pub fn get(&self, path: &str) -> Option<Znode> {
        self.nodes.get(path::sort_key(path).as_bytes()).map(|entry| entry.value)
    }

    pub(super) fn entry(&self, path: &str) -> Option<(Key, Znode)> {
        let key = Key::of(path);
        self.nodes.get(key.bytes()).map(|entry| entry.value).map(|node| (key, node))
    }

    pub fn acl(&self, node: &Znode) -> &Arc<[Acl]> {
        self.acls.get(node.acl)
    }

    pub fn data(&self, node: &Znode) -> Result<Option<Bytes>, Damage> {
        node.data.map(|data| self.files.read(data)).transpose()
    }

    pub fn row(&self, path: &str, node: &Znode) -> Result<proto::Znode, Damage> {
        Ok(proto::Znode { data: self.data(node)?, ..self.row_without_data(path, node) })
    }

    pub fn row_without_data(&self, path: &str, node: &Znode) -> proto::Znode {
        proto::Znode { path: path.to_owned(), acl: self.acl(node).to_vec(), ..node.numbers() }
    }

    /// The znodes that follow `sort_key`, in an order in which parents come before their children.
    pub fn after(&self, sort_key: &str) -> impl Iterator<Item = (Key, Znode)> + use<'_> {
        self.scan_after(sort_key).map(|entry| (Key::from_bytes(&entry.key.to_vec()), entry.value))
    }

    pub fn child_names(&self, path: &str) -> Vec<String> {
        let prefix = path::level_prefix(path, path::depth(path) + 1);
        let children = self.scan_after(&prefix).take(self.count_with(&prefix));
        let names = children.map(|child| {
            let mut name = Vec::with_capacity(child.key.length() - prefix.len());
            child.key.copy_to(prefix.len()..child.key.length(), &mut name);
            String::from_utf8(name).expect("a key is text")
        });
        names.collect()
    }

    /// The descendants of `path`, level by level. Unless `after` is empty, it resumes after the znode at that path.
    pub fn descendants<'a>(&'a self, path: &'a str, after: &'a str) -> impl Iterator<Item = (Key, Znode)> {
        let prefixes = ((path::depth(path) + 1).max(path::depth(after))..).map(|depth| path::level_prefix(path, depth));
        prefixes.take_while(|prefix| self.count_with(prefix) > 0).flat_map(|prefix| {
            let nodes = self.after(prefix.as_str().max(&path::sort_key(after)));
            nodes.take_while(move |(key, _)| key.bytes().starts_with(prefix.as_bytes()))
        })
    }

    pub fn count_descendants(&self, path: &str) -> usize {
        let levels = (path::depth(path) + 1..).map(|depth| self.count_with(&path::level_prefix(path, depth)));
        levels.take_while(|&count| count > 0).sum()
    }

    fn scan_after(&self, sort_key: &str) -> Scan<'_, Znode> {
        self.nodes.scan(&[sort_key.as_bytes(), &[0]].concat(), End::Open, NOW)
    }

    /// How many sort keys begin with `prefix`, and are longer.
    fn count_with(&self, prefix: &str) -> usize {
        let (start, end) = ([prefix.as_bytes(), &[0]].concat(), prefix_end(prefix.as_bytes()));
        let Ok(count) = self.nodes.count::<Infallible>(KeyRange::new(&start, &end), NOW, &|_| Ok(true));
        count as usize
    }

    /// Inserts or replaces a znode. As with `remove`, the caller must update the parent's counts.
    pub(super) fn insert(&mut self, key: &Key, numbers: Znode, data: Option<&[u8]>, acl: &[Acl]) -> Znode {
        let node = Znode { data: data.map(|data| self.add_data(data)), acl: self.acls.acquire(acl), ..numbers };
        let mut replaced = None;
        self.nodes.update(key.bytes(), |old| {
            replaced = old;
            node
        });
        self.count_size(key, &node, 1);
        if let Some(old) = replaced {
            self.forget(key, &old);
            self.files.forget(old.data);
        }
        node
    }

    pub(super) fn remove(&mut self, key: &Key) {
        let node = self.nodes.remove(key.bytes()).expect("keys come from the tree");
        self.forget(key, &node);
        self.files.forget(node.data);
    }

    /// Changes a znode's numbers.
    pub(super) fn update(&mut self, key: &Key, change: impl FnOnce(&mut Znode)) -> Znode {
        let mut updated = Znode::default();
        self.nodes.update(key.bytes(), |node| {
            updated = node.expect("keys come from the tree");
            change(&mut updated);
            updated
        });
        updated
    }

    pub(super) fn set_data(&mut self, key: &Key, data: Option<&[u8]>, change: impl FnOnce(&mut Znode)) -> Znode {
        let (data, mut old) = (data.map(|data| self.add_data(data)), Znode::default());
        let node = self.update(key, |node| {
            (old, node.data) = (*node, data);
            change(node);
        });
        self.files.forget(old.data);
        let growth = node.data_bytes() as i64 - old.data_bytes() as i64;
        (self.size_bytes, self.data_bytes) = (self.size_bytes + growth, self.data_bytes + growth);
        node
    }

    pub(super) fn set_acl(&mut self, key: &Key, acl: &[Acl], change: impl FnOnce(&mut Znode)) -> Znode {
        let (id, mut old) = (self.acls.acquire(acl), Znode::default());
        let node = self.update(key, |node| {
            (old, node.acl) = (*node, id);
            change(node);
        });
        self.count_size(key, &node, 1);
        self.forget(key, &old);
        node
    }

    fn add_data(&mut self, data: &[u8]) -> Data {
        self.files.add(data, self.size_bytes())
    }

    fn forget(&mut self, key: &Key, node: &Znode) {
        self.count_size(key, node, -1);
        self.acls.release(node.acl);
    }

    fn count_size(&mut self, key: &Key, node: &Znode, sign: i64) {
        let acl_bytes: usize = self.acl(node).iter().map(|entry| entry.id.len() + OVERHEAD_BYTES).sum();
        self.size_bytes += sign * (key.path().len() + node.data_bytes() + acl_bytes + OVERHEAD_BYTES) as i64;
        self.data_bytes += sign * node.data_bytes() as i64;
    }
}
