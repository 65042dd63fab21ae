//! The distinct ACLs of a tree. Most znodes share one of a few, so each znode holds only an id.

use std::sync::Arc;

use imbl::OrdMap;

use crate::zookeeper::acl::Acl;

/// Names an ACL in one member's tree, for as long as a znode has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AclId(pub(super) u64);

#[derive(Clone, Default)]
pub struct Acls {
    /// Each ACL, and how many znodes have it.
    by_id: OrdMap<AclId, (Arc<[Acl]>, usize)>,
    ids: OrdMap<Arc<[Acl]>, AclId>,
}

impl Acls {
    pub fn get(&self, id: AclId) -> &Arc<[Acl]> {
        &self.by_id[&id].0
    }

    /// Counts one more znode with this ACL.
    pub fn acquire(&mut self, acl: &[Acl]) -> AclId {
        let id = self.ids.get(acl).copied().unwrap_or_else(|| {
            let (id, acl) = (AclId(self.by_id.get_max().map_or(0, |(last, _)| last.0 + 1)), Arc::<[Acl]>::from(acl));
            self.by_id.insert(id, (acl.clone(), 0));
            self.ids.insert(acl, id);
            id
        });
        self.by_id[&id].1 += 1;
        id
    }

    /// Counts one znode less, and forgets an ACL that none has.
    pub fn release(&mut self, id: AclId) {
        let (acl, znodes) = &mut self.by_id[&id];
        *znodes -= 1;
        if *znodes == 0 {
            self.ids.remove(acl);
            self.by_id.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acl_is_kept_once_until_its_last_znode_goes() {
        let (mut acls, [open, closed]) = (Acls::default(), [31, 0].map(|rights| [Acl::for_anyone(rights)]));
        let [first, other, second] = [&open, &closed, &open].map(|acl| acls.acquire(acl));
        assert!(first == second && first != other);
        acls.release(first);
        assert_eq!([first, other].map(|id| acls.get(id).to_vec()), [open, closed]);
        [second, other].into_iter().for_each(|id| acls.release(id));
        assert!(acls.by_id.is_empty() && acls.ids.is_empty());
    }
}
