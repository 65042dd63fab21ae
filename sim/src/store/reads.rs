//! Compares every way of reading keys with the model: whole, within a limit on bytes, and in pieces.

use bytes::Bytes;
use quorate_state::error::StoreError;
use quorate_state::keys::{EncodedRange, RangePieces, View};
use quorate_state::proto::etcd::range_request::{SortOrder, SortTarget};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::*;
use quorate_state::proto::mvcc::KeyValue;

use crate::check::applied_changes::covers;
use crate::check::expect::{brief, ensure, same};
use crate::check::model::keys::Draft;
use crate::check::model::{Model, size_of};
use crate::dice::Dice;
use crate::workload::steps_of;

pub fn bytes_of<'a>(kvs: impl IntoIterator<Item = &'a KeyValue>) -> u64 {
    kvs.into_iter().map(size_of).sum()
}

/// All that a transaction's ranges and deletions have read.
pub fn read_by(txn: &TxnResponse) -> Vec<&KeyValue> {
    let read = txn.responses.iter().flat_map(|step| match &step.response {
        Some(Response::ResponseRange(range)) => range.kvs.iter().collect(),
        Some(Response::ResponseDeleteRange(delete)) => delete.prev_kvs.iter().collect(),
        Some(Response::ResponseTxn(nested)) => read_by(nested),
        _ => Vec::new(),
    });
    read.collect()
}

pub fn check_range(dice: &mut Dice, view: &View, model: &Model, request: &RangeRequest) -> Result<(), String> {
    compare_range(dice, view, model, request).map_err(|problem| format!("{problem}, for {}", brief(request)))
}

fn compare_range(dice: &mut Dice, view: &View, model: &Model, request: &RangeRequest) -> Result<(), String> {
    let expected = Draft::new(&model.state, &model.applied_changes).range(request).map_err(StoreError::from);
    same("the keys that a range visits", view.keys_visited(request), keys_visited(model, request))?;
    let bytes = expected.as_ref().map_or(0, |response| bytes_of(&response.kvs));
    match dice.below(3) {
        0 => same("a range", view.range(request), expected),
        1 => {
            if bytes > 0 {
                let too_few = dice.pick(&[0, bytes / 2, bytes - 1]);
                same("a range beyond its limit on bytes", view.range_up_to(request, too_few), Ok(None))?;
            }
            let encoded = view.encoded_range_up_to(request, bytes).map(|found| found.map(EncodedRange::decode));
            same("an encoded range", encoded, expected.clone().map(Some))?;
            same("a range at its limit on bytes", view.range_up_to(request, bytes), expected.map(Some))
        }
        _ => {
            let first_bytes = expected.iter().flat_map(|response| response.kvs.first()).map(size_of).sum();
            let piece_bytes = dice.pick(&[first_bytes, 150, bytes / 3, bytes]).max(1);
            match (RangePieces::new(view.clone(), request.clone(), piece_bytes as usize), expected) {
                (Ok(pieces), Ok(expected)) => compare_pieces(pieces, piece_bytes, request, expected),
                (found, expected) => same("a range's refusal", found.err(), expected.err()),
            }
        }
    }
}

fn is_in_key_order(request: &RangeRequest) -> bool {
    request.sort_target() == SortTarget::Key && request.sort_order() != SortOrder::Descend
}

fn compare_pieces(
    mut pieces: RangePieces,
    piece_bytes: u64,
    request: &RangeRequest,
    whole: RangeResponse,
) -> Result<(), String> {
    let order_bytes = if is_in_key_order(request) { 0 } else { 8 * whole.kvs.len() };
    same("the memory of a range in pieces", pieces.memory_bytes(), 2 * piece_bytes as usize + order_bytes)?;
    let mut kvs = Vec::new();
    loop {
        let mut piece = pieces.next_piece().map_err(brief)?.ok_or("a range has no last piece")?;
        ensure(bytes_of(piece.kvs.iter().rev().skip(1)) < piece_bytes, "a piece of a range is too large")?;
        ensure(piece.header.is_some() || bytes_of(&piece.kvs) >= piece_bytes, "a piece of a range is too small")?;
        kvs.append(&mut piece.kvs);
        if piece != RangeResponse::default() || kvs.len() > whole.kvs.len() {
            same("a range in pieces", RangeResponse { kvs, ..piece }, whole)?;
            return same("what follows the last piece", pieces.next_piece(), Ok(None));
        }
    }
}

fn keys_alive(model: &Model, key: &Bytes, range_end: &[u8]) -> usize {
    model.keys.range(key.clone()..).take_while(|(other, _)| covers(key, range_end, other)).count()
}

/// The work of a range: each change since its revision, and each live key that could be among those returned.
fn keys_visited(model: &Model, request: &RangeRequest) -> usize {
    let is_past = request.revision > 0 && request.revision >= model.state.compacted;
    let later = model.applied_changes.changes().take_while(|_| is_past).filter(|&(at, _)| at > request.revision);
    let filters =
        [request.min_mod_revision, request.max_mod_revision, request.min_create_revision, request.max_create_revision];
    let ends_at_limit = request.limit > 0 && filters == [0; 4] && (is_in_key_order(request) || request.sort_order == 0);
    let keys = match keys_alive(model, &request.key, &request.range_end) {
        _ if request.count_only || request.range_end.is_empty() => 1,
        alive if ends_at_limit => alive.min(request.limit as usize + 1),
        alive => alive,
    };
    keys + later.map(|(_, change)| change.kvs.len()).sum::<usize>()
}

fn keys_visited_by(model: &Model, txn: &TxnRequest) -> usize {
    let compared = txn.compare.iter().map(|compare| keys_alive(model, &compare.key, &compare.range_end));
    let read = txn.success.iter().chain(&txn.failure).map(|step| match &step.request {
        Some(Request::RequestRange(range)) => keys_visited(model, range),
        Some(Request::RequestTxn(nested)) => keys_visited_by(model, nested),
        _ => 0,
    });
    compared.chain(read).sum()
}

/// Checks the properties by which a member decides how to serve a transaction.
pub fn check_kind(txn: &TxnRequest) -> Result<(), String> {
    let (steps, mut serializable) = (steps_of(txn), Vec::new());
    let mut has_range = txn.compare.iter().any(|compare| !compare.range_end.is_empty());
    for step in &steps {
        if let Request::RequestRange(range) = step {
            serializable.push(range.serializable);
            has_range |= !range.range_end.is_empty() || range.revision != 0;
        }
        has_range |= matches!(step, Request::RequestDeleteRange(delete) if !delete.range_end.is_empty());
    }
    let nests = txn.success.iter().chain(&txn.failure).any(|step| matches!(step.request, Some(Request::RequestTxn(_))));
    same("whether a transaction is read-only", txn.is_read_only(), serializable.len() == steps.len())?;
    same("whether it is serializable", txn.is_serializable(), serializable.iter().min() == Some(&true))?;
    same("whether it names single keys", txn.names_single_keys(), !has_range && !nests)
}

pub fn check_read_only_txn(view: &View, model: &Model, txn: &TxnRequest) -> Result<(), String> {
    let header = Some(ResponseHeader { revision: model.state.revision, ..ResponseHeader::default() });
    let expected = Draft::new(&model.state, &model.applied_changes).txn(txn).map_err(StoreError::from);
    let expected = expected.map(|response| TxnResponse { header, ..response });
    same("the keys that a transaction visits", view.keys_visited_by_txn(txn), keys_visited_by(model, txn))?;
    same("a read-only transaction", &view.read_only_txn(txn), &expected)?;
    let bytes = expected.as_ref().map_or(0, |response| bytes_of(read_by(response)));
    if bytes > 0 {
        same("a transaction beyond its limit on bytes", view.read_only_txn_up_to(txn, bytes - 1), Ok(None))?;
        same("a transaction at its limit on bytes", view.read_only_txn_up_to(txn, bytes), expected.map(Some))?;
    }
    Ok(())
}
