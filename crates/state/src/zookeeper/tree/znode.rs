//! One znode, as the tree holds it.

use super::acls::AclId;
use super::copies::SlotId;
use super::data::Data;
use crate::btree::{KeyCount, Packer, Unpacker, Value};
use crate::proto::znode as proto;
use crate::proto::znode::znode::Lifetime as LifetimeRow;
use crate::zookeeper::wire::Stat;
use crate::zookeeper::{SessionId, Zxid};

/// When a znode is deleted automatically, if ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    #[default]
    Persistent,
    Ephemeral(SessionId),
    /// The znode is deleted soon after its last child.
    Container,
    /// The znode is deleted once it has no children, and its data has not been set for this many milliseconds.
    Ttl(u64),
}

/// A znode's numbers. Its tree has its data and its ACL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Znode {
    pub(in crate::zookeeper) data: Option<Data>,
    pub(in crate::zookeeper) acl: AclId,
    pub lifetime: Lifetime,
    pub czxid: Zxid,
    pub mzxid: Zxid,
    pub pzxid: Zxid,
    pub ctime_ms: i64,
    pub mtime_ms: i64,
    pub version: i32,
    pub acl_version: i32,
    pub creations: i32,
    pub children: i32,
}

impl Znode {
    pub fn stat(&self) -> Stat {
        Stat {
            czxid: self.czxid,
            mzxid: self.mzxid,
            ctime_ms: self.ctime_ms,
            mtime_ms: self.mtime_ms,
            version: self.version,
            // ZooKeeper's cversion counts both the creations and the deletions of children.
            child_version: self.creations.wrapping_mul(2).wrapping_sub(self.children),
            acl_version: self.acl_version,
            owner: if let Lifetime::Ephemeral(owner) = self.lifetime { owner } else { 0 },
            data_bytes: self.data_bytes() as i32,
            children: self.children,
            pzxid: self.pzxid,
        }
    }

    pub(super) fn data_bytes(&self) -> usize {
        self.data.map_or(0, |data| data.length as usize)
    }

    /// The stored form of the numbers.
    pub(super) fn numbers(&self) -> proto::Znode {
        let Self { czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, creations, children, .. } = *self;
        let lifetime = match self.lifetime {
            Lifetime::Persistent => None,
            Lifetime::Ephemeral(owner) => Some(LifetimeRow::Owner(owner)),
            Lifetime::Container => Some(LifetimeRow::Container(true)),
            Lifetime::Ttl(ttl_ms) => Some(LifetimeRow::TtlMs(ttl_ms)),
        };
        proto::Znode {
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
            ..proto::Znode::default()
        }
    }

    /// The numbers of a stored znode. The child count starts at zero, whatever the row says.
    pub(in crate::zookeeper) fn from_row(row: &proto::Znode) -> Self {
        let proto::Znode { czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, creations, .. } = *row;
        let lifetime = match row.lifetime {
            None => Lifetime::Persistent,
            Some(LifetimeRow::Owner(owner)) => Lifetime::Ephemeral(owner),
            Some(LifetimeRow::Container(_)) => Lifetime::Container,
            Some(LifetimeRow::TtlMs(ttl_ms)) => Lifetime::Ttl(ttl_ms),
        };
        Self { lifetime, czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, creations, ..Self::default() }
    }
}

impl Value for Znode {
    fn pack(&self, out: &mut Packer) {
        // Later zxids and times are packed as differences, which are mostly zero.
        let since = [(self.mzxid, self.czxid), (self.pzxid, self.czxid), (self.mtime_ms, self.ctime_ms)];
        let wide = [self.czxid, self.ctime_ms].into_iter().chain(since.map(|(then, first)| then.wrapping_sub(first)));
        wide.for_each(|number| out.put(number as u64));
        [self.version, self.acl_version, self.creations, self.children]
            .iter()
            .for_each(|&it| out.put(it as u32 as u64));
        out.put(self.acl.0);
        match self.lifetime {
            Lifetime::Persistent => out.put(0),
            Lifetime::Container => out.put(1),
            Lifetime::Ephemeral(owner) => [2, owner as u64].into_iter().for_each(|number| out.put(number)),
            Lifetime::Ttl(ttl_ms) => [3, ttl_ms].into_iter().for_each(|number| out.put(number)),
        }
        out.put(self.data.map_or(0, |data| u64::from(data.length) + 1));
        if let Some(Data { address, checksum, copy, .. }) = self.data {
            // The slot shares a number with the checksum, so that it costs a large tree nothing.
            let slot = u64::from(copy.map_or(0, SlotId::get));
            [address, slot << 32 | u64::from(checksum)].into_iter().for_each(|number| out.put(number));
        }
    }

    fn unpack(numbers: &mut Unpacker) -> Self {
        let (czxid, ctime_ms) = (numbers.take() as i64, numbers.take() as i64);
        Self {
            czxid,
            ctime_ms,
            mzxid: czxid.wrapping_add(numbers.take() as i64),
            pzxid: czxid.wrapping_add(numbers.take() as i64),
            mtime_ms: ctime_ms.wrapping_add(numbers.take() as i64),
            version: numbers.take() as i32,
            acl_version: numbers.take() as i32,
            creations: numbers.take() as i32,
            children: numbers.take() as i32,
            acl: AclId(numbers.take()),
            lifetime: match numbers.take() {
                0 => Lifetime::Persistent,
                1 => Lifetime::Container,
                2 => Lifetime::Ephemeral(numbers.take() as i64),
                _ => Lifetime::Ttl(numbers.take()),
            },
            data: numbers.take().checked_sub(1).map(|length| {
                let (address, both) = (numbers.take(), numbers.take());
                Data { address, length: length as u32, checksum: both as u32, copy: SlotId::new((both >> 32) as u32) }
            }),
        }
    }

    fn key_count(&self) -> KeyCount {
        KeyCount { alive: 1, ..KeyCount::default() }
    }
}
