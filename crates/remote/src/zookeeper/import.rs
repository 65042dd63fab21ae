//! Copies a live ensemble's persistent znodes into a cluster.

use std::collections::{BTreeSet, VecDeque};

use quorate_rt::Runtime;
use quorate_state::methods::{IMPORT_ZNODES, LIST_ZNODES};
use quorate_state::proto::own::ListZnodesRequest;
use quorate_state::proto::znode::Znode;
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::copy::Listing;
use quorate_state::zookeeper::wire::{Read, Reply, Request};
use quorate_state::zookeeper::{Code, Zxid, copy, path};

use super::{Connection, unreadable};
use crate::import::Stage;
use crate::{Client, Error};

/// How many znodes are read from the source at once.
const WINDOW: usize = 64;
/// The limit on rounds of copying. Each round copies what has changed during the one before.
const ROUNDS_MAX: usize = 3;

/// The summary of a finished import.
#[derive(Debug)]
pub struct Imported {
    pub znodes: usize,
    pub zxid: Zxid,
    /// With `allows_stale`: the path of a znode that the source was still changing, if any.
    pub still_changing: Option<String>,
}

/// Copies znodes from the ensemble `source` into the cluster `target`.
pub struct Importer<'a, R> {
    pub source: &'a super::Client,
    pub target: &'a Client<R>,
    /// Whether znodes that the target has and the source lacks may be replaced or deleted.
    pub overwrites: bool,
    /// Whether the import may succeed while the source keeps changing.
    pub allows_stale: bool,
    /// Called with the stage, how many znodes are done, and how many are known so far.
    pub progress: &'a (dyn Fn(Stage, usize, usize) + Sync),
}

impl<R: Runtime> Importer<'_, R> {
    pub async fn run(&self) -> Result<Imported, Error> {
        let mut present = self.read_target().await?;
        let (mut wanted, mut zxid) = self.read_source().await?;
        if let Some(path) = present.first_not_in(&wanted).filter(|_| !self.overwrites) {
            return Err(Error::Invalid(format!(
                "the cluster has a znode {path:?} that differs from the source's; give --overwrite to replace what is there"
            )));
        }
        self.write(&self.missing_ancestors().await?, &Listing::default(), zxid).await?;
        wanted.keep_counters_of(&present);
        let (mut own_zxid, mut counting) = (0, BTreeSet::new());
        for _ in 0..ROUNDS_MAX {
            (present, own_zxid) = self.write_and_verify(&wanted, &present, zxid).await?;
            (wanted, zxid) = self.read_source().await?;
            wanted.keep_counters_of(&present);
            counting.extend(wanted.counted_further_than(&present));
            if wanted == present {
                break;
            }
        }
        // Deleting an ephemeral changes its parent too, but does not make the copy stale, so compare content only.
        let changing = wanted.first_not_in(&present).or_else(|| present.first_not_in(&wanted)).map(str::to_owned);
        let still_changing = match (changing, wanted.counted_further_than(&present).pop()) {
            (Some(path), _) if !self.allows_stale => {
                return Err(Error::Invalid(format!(
                    "the copy is behind, since the source keeps changing, at {path:?} for one; \
                     stop its writers, and import again with --overwrite"
                )));
            }
            (None, Some(path)) if !self.allows_stale => {
                return Err(Error::Invalid(format!(
                    "the copy would give out sequence numbers again, since the source's clients keep creating \
                     children of {path:?}; stop them and import again, or give --allow-stale"
                )));
            }
            (changing, numbering) => changing.or(numbering),
        };
        if still_changing.is_some() {
            counting.iter().for_each(|path| wanted.skip_sequence_numbers(path));
            (_, own_zxid) = self.write_and_verify(&wanted, &present, zxid).await?;
        }
        Ok(Imported { znodes: wanted.0.len(), zxid: own_zxid, still_changing })
    }

    /// Writes `wanted` to the target, and reads it back. Returns the target's znodes and its zxid.
    async fn write_and_verify(
        &self,
        wanted: &Listing,
        present: &Listing,
        zxid: Zxid,
    ) -> Result<(Listing, Zxid), Error> {
        let own_zxid = self.write(wanted, present, zxid).await?;
        let present = self.read_target().await?;
        if let Some(path) = present.first_difference(wanted) {
            return Err(Error::Invalid(format!("the copy differs at {path:?}; is something else writing to it?")));
        }
        Ok((present, own_zxid))
    }

    async fn write(&self, wanted: &Listing, present: &Listing, zxid: Zxid) -> Result<Zxid, Error> {
        let zxid_min = copy::zxid_above(zxid)
            .ok_or_else(|| Error::Invalid(format!("the source's zxid, {zxid:#x}, is too high")))?;
        let (imports, mut done, mut own_zxid) = (wanted.imports(present, zxid_min), 0, 0);
        let total = imports.iter().map(|import| import.znodes.len()).sum();
        for import in imports {
            done += import.znodes.len();
            own_zxid = self.target.write(IMPORT_ZNODES, import).await?.zxid;
            (self.progress)(Stage::Writing, done, total);
        }
        Ok(own_zxid)
    }

    /// The ancestors of the URL's path that the target lacks, read from the source.
    async fn missing_ancestors(&self) -> Result<Listing, Error> {
        let mut missing = Listing::default();
        for ancestor in path::ancestors(&self.source.ensemble.path) {
            let request = ListZnodesRequest { path: ancestor.to_owned(), limit: 1, ..ListZnodesRequest::default() };
            if self.target.read(LIST_ZNODES, request).await?.znode.is_some() {
                break;
            }
            let mut connection = self.source.connect::<R>().await?;
            reads_of(ancestor).into_iter().for_each(|read| connection.send(&read.into()));
            next_znode(&mut connection, ancestor).await?.into_iter().for_each(|(znode, _)| missing.add(znode));
            connection.call(&Request::CloseSession).await?;
        }
        Ok(missing)
    }

    async fn read_target(&self) -> Result<Listing, Error> {
        let (top, mut listing) = (&self.source.ensemble.path, Listing::default());
        let mut request = ListZnodesRequest { path: top.clone(), recursive: true, ..ListZnodesRequest::default() };
        loop {
            let page = self.target.read(LIST_ZNODES, request.clone()).await?;
            request.after = page.below.last().map(|last| last.path.clone()).unwrap_or_default();
            page.znode.into_iter().chain(page.below).for_each(|znode| listing.add(znode));
            (self.progress)(Stage::Verifying, listing.0.len(), listing.0.len());
            if !page.more {
                return Ok(listing);
            }
        }
    }

    /// Reads the source's znodes under the URL's path. Also returns the last zxid seen.
    async fn read_source(&self) -> Result<(Listing, Zxid), Error> {
        let (top, mut listing) = (&self.source.ensemble.path, Listing::default());
        if !copy::is_copied(top) {
            return Err(Error::Invalid(format!("{} is each server's own, and is not copied", path::SYSTEM)));
        }
        let mut connection = self.source.connect::<R>().await?;
        let mut unread = VecDeque::from([top.clone()]);
        while !unread.is_empty() {
            let paths: Vec<_> = unread.drain(..unread.len().min(WINDOW)).collect();
            paths.iter().flat_map(|path| reads_of(path)).for_each(|read| connection.send(&read.into()));
            for path in paths {
                let Some((znode, children)) = next_znode(&mut connection, &path).await? else {
                    if path == *top {
                        return Err(unreadable(&path, Code::NO_NODE));
                    }
                    continue;
                };
                unread
                    .extend(children.iter().map(|name| path::child(&path, name)).filter(|path| copy::is_copied(path)));
                listing.add(znode);
            }
            (self.progress)(Stage::Reading, listing.0.len(), listing.0.len() + unread.len());
        }
        Ok((listing, connection.call(&Request::CloseSession).await?.zxid))
    }
}

/// The reads that fetch one znode. On older servers `exists` ignores the ACL, so it reveals an unreadable ephemeral.
fn reads_of(path: &str) -> [Read; 4] {
    let children = Read::Children { path: path.to_owned(), watch: false, with_stat: false };
    [Read::Exists(path.to_owned(), false), Read::Data(path.to_owned(), false), Read::Acl(path.to_owned()), children]
}

/// Takes the replies to `reads_of`, and returns the znode and its children's names. `None` if it is gone or ephemeral.
async fn next_znode<R: Runtime>(
    connection: &mut Connection<R>,
    path: &str,
) -> Result<Option<(Znode, Vec<String>)>, Error> {
    let mut outcomes = [const { Err(Code::NO_NODE) }; 4];
    for outcome in &mut outcomes {
        *outcome = connection.next_answer().await?.outcome;
    }
    let refusal = |reason: &str| Error::Invalid(format!("cannot import {path:?}: {reason}"));
    match outcomes {
        [Ok(Reply::Stat(stat)), ..] if stat.owner != 0 => Ok(None),
        _ if outcomes.contains(&Err(Code::NO_NODE)) => Ok(None),
        [_, Ok(Reply::Data(data, stat)), Ok(Reply::Acl(acl, _)), Ok(Reply::Names(children))] => {
            if acl.iter().any(Acl::is_masked) {
                return Err(refusal("its ACL is masked; give credentials that have ADMIN on it"));
            } else if let Some(Acl { scheme, id, .. }) = acl.iter().find(|entry| !entry.is_valid()) {
                return Err(refusal(&format!("its ACL has {scheme:?} {id:?}, which Quorate cannot check")));
            }
            let data = data.as_deref().map(bytes::Bytes::copy_from_slice);
            Ok(Some((Znode::seen(path.to_owned(), data, acl, stat), children)))
        }
        _ => Err(match outcomes.into_iter().find_map(Result::err).unwrap_or(Code::NO_AUTH) {
            Code::NO_AUTH => refusal("it or its ACL is unreadable; give credentials that have READ and ADMIN on it"),
            code => unreadable(path, code),
        }),
    }
}
