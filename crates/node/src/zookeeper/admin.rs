//! The Znodes service, with which root lists and imports znodes regardless of their ACLs.

use prost::Message;
use quorate_log::storage::damage::Damage;
use quorate_rt::Runtime;
use quorate_state::error::ApiError;
use quorate_state::proto::own::{ImportZnodesResponse, ListZnodesRequest, ListZnodesResponse};
use quorate_state::proto::znode::Import;
use quorate_state::proto::znode::command::Kind;
use quorate_state::zookeeper::path;
use quorate_state::zookeeper::tree::{Tree, Znode};

use super::ZooKeeperService;
use crate::member::Caller;

const PAGE_ZNODES_MAX: usize = 1000;
const PAGE_BYTES_ENOUGH: usize = 1 << 20;

impl<R: Runtime> ZooKeeperService<R> {
    pub async fn list_znodes(
        &self,
        caller: &Caller,
        request: ListZnodesRequest,
    ) -> Result<ListZnodesResponse, ApiError> {
        self.logins.admit_root(caller).await?;
        path::check(&request.path).map_err(|_| ApiError::Invalid("that is no path of a znode"))?;
        let (zxid, tree) =
            self.member.read_data(|store| Ok((store.znodes().zxid(), store.znodes().tree().clone()))).await?;
        let page = self.member.verdict(page(&tree, &request))?;
        Ok(ListZnodesResponse { header: self.member.header_without_revision(), zxid, ..page })
    }

    pub async fn import_znodes(&self, caller: &Caller, import: Import) -> Result<ImportZnodesResponse, ApiError> {
        self.proposer.propose_for(self.logins.admit_and_identify(caller).await?, Kind::Import(import).into()).await?;
        Ok(ImportZnodesResponse {
            header: self.member.header_without_revision(),
            zxid: self.member.read(|store| Ok(store.znodes().zxid())).await?,
        })
    }
}

fn page(tree: &Tree, request: &ListZnodesRequest) -> Result<ListZnodesResponse, Damage> {
    let row = |path: &str, node: &Znode| {
        if request.without_data { Ok(tree.row_without_data(path, node)) } else { tree.row(path, node) }
    };
    let limit = Some(request.limit as usize).filter(|limit| (1..PAGE_ZNODES_MAX).contains(limit));
    let is_wanted = |path: &str| request.recursive || path::depth(path) == path::depth(&request.path) + 1;
    let mut rest = tree.descendants(&request.path, &request.after).take_while(|(key, _)| is_wanted(key.path()));
    let (mut below, mut bytes) = (Vec::new(), 0);
    while below.len() < limit.unwrap_or(PAGE_ZNODES_MAX)
        && bytes < PAGE_BYTES_ENOUGH
        && let Some((key, node)) = rest.next()
    {
        let row = row(key.path(), &node)?;
        bytes += row.encoded_len();
        below.push(row);
    }
    let znode = tree.get(&request.path).map(|node| tree.row(&request.path, &node)).transpose()?;
    Ok(ListZnodesResponse { znode, below, more: rest.next().is_some(), ..ListZnodesResponse::default() })
}
