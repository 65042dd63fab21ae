//! The paths of znodes, and the order in which the tree keeps them.

use std::sync::Arc;

pub const ROOT: &str = "/";
/// The system znode. Like `CONFIG` and `QUOTA`, it exists from the start and cannot be deleted.
pub const SYSTEM: &str = "/zookeeper";
pub const CONFIG: &str = "/zookeeper/config";
pub const QUOTA: &str = "/zookeeper/quota";
const DEPTH_MAX: usize = 10_000;

/// A znode's sort key: its path, prefixed with one character that encodes its depth. In this order parents come before
/// their children, and siblings are adjacent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(Arc<str>);

impl Key {
    pub fn of(path: &str) -> Self {
        Self(sort_key(path).into())
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        Self(str::from_utf8(bytes).expect("a key is text").into())
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn path(&self) -> &str {
        let mut characters = self.0.chars();
        characters.next();
        characters.as_str()
    }
}

pub fn depth(path: &str) -> usize {
    if path == ROOT { 0 } else { path.bytes().filter(|&byte| byte == b'/').count() }
}

fn at_depth(depth: usize, path: &str) -> String {
    let mut key = String::with_capacity(path.len() + 4);
    key.push(u32::try_from(depth).ok().and_then(char::from_u32).unwrap_or(char::MAX));
    key + path
}

/// The text of the `Key` for `path`. As in ZooKeeper, the empty path names the root too.
pub fn sort_key(path: &str) -> String {
    at_depth(depth(path), if path.is_empty() { ROOT } else { path })
}

/// The common prefix of the sort keys of all descendants of `path` at the given depth.
pub fn level_prefix(path: &str, depth: usize) -> String {
    at_depth(depth, path.strip_suffix('/').unwrap_or(path)) + "/"
}

/// The text before the last slash, whether or not the path is valid.
pub fn parent(path: &str) -> Option<&str> {
    path.rsplit_once('/').map(|(parent, _)| if parent.is_empty() { ROOT } else { parent })
}

/// The ancestors of `path`, from its parent up to the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |&path| parent(path).filter(|_| path != ROOT)).skip(1)
}

pub fn name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

pub fn child(parent: &str, name: &str) -> String {
    format!("{}/{name}", parent.strip_suffix('/').unwrap_or(parent))
}

pub fn is_built_in(path: &str) -> bool {
    [ROOT, SYSTEM, CONFIG, QUOTA].contains(&path)
}

/// Validates a path. ZooKeeper checks UTF-16 code units, so it refuses every character that needs a surrogate pair.
pub fn check(path: &str) -> Result<(), &'static str> {
    let is_barred =
        |character: char| character.is_control() || matches!(character, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    match path.strip_prefix('/') {
        None => Err("it does not begin with a slash"),
        Some("") => Ok(()),
        Some(rest) if rest.split('/').any(str::is_empty) => Err("it has an empty part"),
        Some(rest) if rest.split('/').any(|part| part == "." || part == "..") => Err("it has a part . or .."),
        Some(rest) if rest.contains(is_barred) => Err("it has a character that ZooKeeper does not allow"),
        Some(_) if depth(path) > DEPTH_MAX => Err("it is too deep"),
        Some(_) => Ok(()),
    }
}
