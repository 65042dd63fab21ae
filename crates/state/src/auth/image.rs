//! The users and roles in a snapshot.

use std::collections::VecDeque;

use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter, next_rows};

use super::Auth;
use crate::error::StoreError;
use crate::proto::authpb::Role;
use crate::proto::store::{AuthSummary, IndexBlock, Summary, UserRow};
use crate::section::{Image, Loader, hash_of};

/// A frozen copy of the users and roles, to be saved or hashed.
pub struct AuthImage {
    pub summary: AuthSummary,
    pub users: VecDeque<UserRow>,
    pub roles: VecDeque<Role>,
}

impl Image for AuthImage {
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage> {
        summary.auth = Some(self.summary);
        if self.users.is_empty() && self.roles.is_empty() {
            return Ok(false);
        }
        let (users, roles) = (next_rows(|| self.users.pop_front()), next_rows(|| self.roles.pop_front()));
        out.index_block(&IndexBlock { users, roles, ..IndexBlock::default() });
        Ok(true)
    }

    fn hash(self: Box<Self>) -> Result<u32, StoreError> {
        Ok(hash_of([hash_of([self.summary]), hash_of(self.users), hash_of(self.roles)]))
    }
}

/// Collects users and roles from a snapshot's index, and fills `target` with them.
pub struct AuthLoader<'a> {
    pub target: &'a mut Auth,
    pub users: Vec<UserRow>,
    pub roles: Vec<Role>,
}

impl Loader for AuthLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, _: &SnapshotFile, _: u64) {
        self.users.append(&mut block.users);
        self.roles.append(&mut block.roles);
    }

    fn finish(self: Box<Self>, summary: &Summary, _: &SnapshotFile) -> Option<()> {
        *self.target = Auth::from_rows(summary.auth.unwrap_or_default(), &self.users, &self.roles);
        Some(())
    }
}
