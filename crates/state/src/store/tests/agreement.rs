//! Tests the store against the model, and against a replica that answers no client and takes snapshots at other times.

use proptest::collection::vec;
use proptest::prelude::*;

use super::{Fingerprint, everything_at};
use crate::command::Response;
use crate::error::{ApiError, StoreError};
use crate::keys::{RangePieces, View};
use crate::proto::etcd::{AlarmType, RangeRequest, RangeResponse};
use crate::proto::store::Command;
use crate::proto::store::command::Action;
use crate::store::ImageWriter;
use crate::testing::model::{Model, weight};
use crate::testing::requests::{ValueKind, resolve_range_revisions, resolve_revisions};
use crate::testing::{cases, compact, put, rebase, reloaded};
use crate::{LeaseId, Revision, Store};

#[derive(Clone, Debug)]
enum Step {
    Apply { action: Action, proposer: u64 },
    Read { request: RangeRequest, piece_bytes: usize },
    Snapshot { replica: usize, stage: Stage },
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Freeze,
    Rebase,
    Restart,
}

fn steps(numbers: ValueKind) -> impl Strategy<Value = Vec<Step>> {
    let action = prop_oneof![50 => numbers.action(), 1 => numbers.alarm()];
    let stage = prop_oneof![2 => Just(Stage::Freeze), 2 => Just(Stage::Rebase), 1 => Just(Stage::Restart)];
    let step = prop_oneof![
        6 => (action, 1..3u64).prop_map(|(action, proposer)| Step::Apply { action, proposer }),
        3 => (numbers.range(), 1..300usize).prop_map(|(request, piece_bytes)| Step::Read { request, piece_bytes }),
        2 => (0..2usize, stage).prop_map(|(replica, stage)| Step::Snapshot { replica, stage }),
    ];
    vec(step, 1..250)
}

/// The quotas of two proposers, which may differ as their flags can.
fn quotas() -> impl Strategy<Value = [u64; 2]> {
    prop_oneof![2 => Just([u64::MAX; 2]), 1 => [5000..9000u64, 6000..12_000u64]]
}

#[derive(Default)]
struct Replica {
    store: Store,
    frozen: Option<(ImageWriter, Fingerprint)>,
}

impl Replica {
    fn snapshot(&mut self, stage: Stage) {
        let before = self.fingerprint();
        match (stage, self.frozen.take()) {
            (Stage::Rebase, Some((image, when_frozen))) => {
                let file = rebase(&mut self.store, image);
                assert_eq!(Fingerprint::of(&Store::load(&file).unwrap()).unwrap(), when_frozen);
            }
            (Stage::Restart, _) => self.store = reloaded(&self.store),
            _ => self.frozen = Some((self.store.freeze(), self.fingerprint())),
        }
        assert_eq!(self.fingerprint(), before);
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.store).unwrap()
    }
}

fn verdict<T>(result: Result<T, StoreError>) -> Result<T, ApiError> {
    result.map_err(|error| match error {
        StoreError::Refused(refusal) => refusal,
        StoreError::Damaged(damage) => panic!("{damage}"),
    })
}

fn apply_to_both([answering, silent]: &mut [Replica; 2], command: &Command) -> Result<Response, ApiError> {
    let nospace = |replica: &Replica| replica.store.alarms().list(AlarmType::Nospace);
    let (mut before, nospace_before) = (answering.fingerprint(), nospace(answering));
    let outcome = verdict(answering.store.apply(command, true));
    assert_eq!(verdict(silent.store.apply(command, false)).err(), outcome.clone().err());
    let after = answering.fingerprint();
    assert_eq!(silent.fingerprint(), after);
    assert_eq!(silent.store.alarms().rows(), answering.store.alarms().rows());
    if outcome.is_err() {
        // The check of the quota raises or clears NOSPACE even if the command is then refused.
        if nospace(answering) != nospace_before {
            before.all_sections = after.all_sections;
        }
        assert_eq!(after, before, "a refused command changed the store");
    }
    outcome
}

fn read_in_pieces(view: &View, request: &RangeRequest, piece_bytes: usize) -> Result<RangeResponse, ApiError> {
    let mut pieces = verdict(RangePieces::new(view.clone(), request.clone(), piece_bytes))?;
    let mut whole = RangeResponse::default();
    while let Some(piece) = pieces.next_piece().unwrap() {
        assert_eq!((whole.header, whole.more, whole.count), (None, false, 0), "only the last piece has these");
        assert!(piece.header.is_some() || !piece.kvs.is_empty(), "an empty piece");
        assert!(piece.kvs.iter().rev().skip(1).map(weight).sum::<usize>() < piece_bytes);
        whole = RangeResponse { kvs: [whole.kvs, piece.kvs].concat(), ..piece };
    }
    Ok(whole)
}

fn assert_same_accounts(store: &Store, model: &Model) {
    assert_eq!((store.view().revision().0, store.view().compacted().0), (model.revision(), model.compacted));
    assert_eq!(store.size_bytes(), model.size_bytes());
    assert_eq!(store.alarms().list(AlarmType::None), model.alarms(AlarmType::None));
    assert!(store.leases().rows().map(|row| row.id).eq(model.leases.keys().copied()));
    for (&id, expected) in &model.leases {
        let lease = store.leases().get(LeaseId(id)).unwrap();
        assert!(lease.keys.iter().map(|key| &key[..]).eq(model.keys_of(id).iter().map(|key| &key[..])));
        let left_ms = expected.left_ms.unwrap_or(expected.ttl * 1000);
        assert_eq!(store.leases().remaining_seconds(lease), (left_ms - 1).max(0) / 1000);
    }
}

fn assert_same_history(view: &View, model: &Model) {
    for revision in (model.compacted - 1).max(0)..=model.revision() + 1 {
        for count_only in [false, true] {
            let request = RangeRequest { count_only, ..everything_at(revision) };
            assert_eq!(verdict(view.range(&request)), model.range(&request));
        }
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn answers_as_the_model_does(steps in steps(ValueKind::Sensible), quotas in quotas()) {
        let (mut replicas, mut model) = (<[Replica; 2]>::default(), Model::default());
        let (halfway, mut kept) = (steps.len() / 2, None);
        for (at, step) in steps.into_iter().enumerate() {
            if at == halfway {
                kept = Some((replicas[0].store.view().clone(), model.clone()));
            }
            match step {
                Step::Apply { mut action, proposer } => {
                    resolve_revisions(&mut action, Revision(model.revision()).0);
                    let quota_bytes = quotas[proposer as usize - 1];
                    let command = Command { action: Some(action), quota_bytes, proposer, ..Command::default() };
                    let expected = model.apply(&command);
                    if let Some(Action::Txn(txn)) = &command.action
                        && txn.is_read_only()
                        && expected != Err(ApiError::Corrupt)
                    {
                        assert_eq!(verdict(replicas[1].store.view().read_only_txn(txn)).map(Response::Txn), expected);
                    }
                    assert_eq!(apply_to_both(&mut replicas, &command), expected, "{command:?}");
                    assert_same_accounts(&replicas[0].store, &model);
                }
                Step::Read { mut request, piece_bytes } => {
                    resolve_range_revisions(&mut request, Revision(model.revision()).0);
                    let expected = model.range(&request);
                    for view in replicas.iter().map(|replica| replica.store.view()) {
                        assert_eq!(verdict(view.range(&request)), expected, "{request:?}");
                        assert_eq!(read_in_pieces(view, &request, piece_bytes), expected, "{request:?}");
                    }
                }
                Step::Snapshot { replica, stage } => replicas[replica].snapshot(stage),
            }
        }
        replicas.iter().for_each(|replica| assert_same_history(replica.store.view(), &model));
        let (view, model_then) = kept.unwrap();
        assert_same_history(&view, &model_then);
    }
}

proptest! {
    #![proptest_config(cases(100))]

    #[test]
    fn unvalidated_commands_neither_panic_nor_divide_replicas(steps in steps(ValueKind::Wild), quotas in quotas()) {
        let mut replicas = <[Replica; 2]>::default();
        for step in steps {
            let current = replicas[0].store.view().revision();
            match step {
                Step::Apply { mut action, proposer } => {
                    resolve_revisions(&mut action, current.0);
                    let quota_bytes = quotas[proposer as usize - 1];
                    apply_to_both(&mut replicas, &Command { action: Some(action), quota_bytes, proposer, ..Command::default() }).ok();
                }
                Step::Read { mut request, piece_bytes } => {
                    resolve_range_revisions(&mut request, current.0);
                    let [first, second] = replicas.each_ref().map(|replica| replica.store.view());
                    assert_eq!(read_in_pieces(second, &request, piece_bytes), verdict(first.range(&request)));
                    assert_eq!(first.hash(Revision(request.revision)), second.hash(Revision(request.revision)));
                }
                Step::Snapshot { replica, stage } => replicas[replica].snapshot(stage),
            }
        }
    }
}

#[test]
fn a_command_of_an_unknown_kind_is_refused() {
    assert_eq!(apply_to_both(&mut Default::default(), &Command::default()), Err(ApiError::Invalid("unknown command")));
}

#[test]
fn the_hash_covers_history_until_it_is_compacted() {
    let [mut first, mut second] = ["one", "two"].map(|old_value| {
        let mut store = Store::default();
        store.apply(&put("key", old_value), false).unwrap();
        store.apply(&put("key", "new"), false).unwrap();
        store
    });
    assert_ne!(first.view().hash(Revision(0)), second.view().hash(Revision(0)));
    for store in [&mut first, &mut second] {
        store.apply(&compact(3), false).unwrap();
    }
    assert_eq!(first.view().hash(Revision(0)).unwrap(), second.view().hash(Revision(0)).unwrap());
}
