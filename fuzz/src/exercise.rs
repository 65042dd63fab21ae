//! Uses a store as a member does: validates, applies, reads, watches and takes snapshots.

use prost::Message;
use quorate_log::storage::damage::Damage;
use quorate_state::Revision;
use quorate_state::Store;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::keys::{RangePieces, validate};
use quorate_state::proto::etcd::RangeRequest;
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;
use quorate_state::store::ImageWriter;
use quorate_state::watch::{Limits, Polled, StreamId, Watches};

use crate::input::Input;
use crate::snapshots::write_out;

const SMALL: Limits = Limits {
    outbox_bytes: 400,
    all_outboxes_bytes: 400,
    response_bytes: 200,
    catch_up_changes: 2,
    watches_per_stream: 6,
    all_watches_bytes: 8000,
};

pub struct Exercise {
    store: Store,
    /// A second replica, which answers no client and takes no snapshots. It must agree with `store`. A store from a
    /// forged snapshot has none.
    twin: Option<Store>,
    frozen: Option<ImageWriter>,
    watches: Watches,
    stream: StreamId,
}

/// Separates damage, which ends the run, from a refusal, which is a normal response.
fn verdict<T>(result: Result<T, StoreError>) -> Result<Result<T, ApiError>, Damage> {
    match result {
        Ok(answer) => Ok(Ok(answer)),
        Err(StoreError::Refused(refusal)) => Ok(Err(refusal)),
        Err(StoreError::Damaged(damage)) => Err(damage),
    }
}

fn passes_validation(command: &Command) -> bool {
    match &command.action {
        Some(Action::Put(put)) => validate::put(put).is_ok(),
        Some(Action::DeleteRange(delete)) => validate::delete_range(delete).is_ok(),
        Some(Action::Txn(txn)) => validate::txn(txn, 128).is_ok(),
        _ => true,
    }
}

impl Exercise {
    pub fn new(store: Store, twin: Option<Store>) -> Self {
        let mut watches = Watches::new(SMALL, store.view());
        Self { stream: watches.open(), store, twin, frozen: None, watches }
    }

    pub fn run(mut self, input: &mut Input) -> Result<(), Damage> {
        while !input.is_empty() {
            match input.below(12) {
                0..5 => self.apply(&input.command())?,
                5 => self.read(&input.range())?,
                6 => self.hash(input.signed())?,
                7 => self.watches.handle_request(self.stream, input.watch_request(), self.store.view()),
                8 => drop(self.watches.poll(self.stream, self.store.view())?),
                9 => self.watches.handle_progress_timer(self.stream, self.store.view()),
                10 => self.snapshot()?,
                _ => self.restore()?,
            }
        }
        for _ in 0..100_000 {
            if matches!(self.watches.poll(self.stream, self.store.view())?, Polled::Idle | Polled::Broken) {
                return self.hash(0);
            }
        }
        panic!("a watch never catches up");
    }

    /// Applies the command even if validation would refuse it, since a peer can propose such a command.
    fn apply(&mut self, command: &Command) -> Result<(), Damage> {
        if passes_validation(command) {
            assert_eq!(Command::decode(&command.encode_to_vec()[..]).as_ref(), Ok(command));
        }
        if let Some(Action::Txn(txn)) = &command.action {
            verdict(self.store.view().read_only_txn(txn))?.ok();
        }
        let accounts = |store: &Store| (store.view().revision(), store.size_bytes(), store.leases().len());
        let before = accounts(&self.store);
        let refusal = verdict(self.store.apply(command, true))?.err();
        assert!(refusal.is_none() || accounts(&self.store) == before, "a refused command changed the store");
        if let Some(twin) = &mut self.twin {
            assert_eq!(verdict(twin.apply(command, false))?.err(), refusal);
            assert_eq!(accounts(twin), accounts(&self.store));
        }
        self.watches.publish(self.store.view()).map(drop)
    }

    fn read(&self, request: &RangeRequest) -> Result<(), Damage> {
        let view = self.store.view();
        let whole = verdict(view.range(request))?;
        let mut streamed = Vec::new();
        if let Ok(mut pieces) = verdict(RangePieces::new(view.clone(), request.clone(), 100))? {
            while let Some(piece) = pieces.next_piece()? {
                streamed.extend(piece.kvs);
            }
        }
        if let Some(twin) = &self.twin {
            assert_eq!(verdict(twin.view().range(request))?, whole);
            assert_eq!(whole.unwrap_or_default().kvs, streamed);
        }
        Ok(())
    }

    fn hash(&self, revision: i64) -> Result<(), Damage> {
        let hash = verdict(self.store.view().hash(Revision(revision)))?;
        if let Some(twin) = &self.twin {
            assert_eq!(verdict(twin.view().hash(Revision(revision)))?, hash);
        }
        Ok(())
    }

    /// Begins a snapshot, or finishes the one in progress.
    fn snapshot(&mut self) -> Result<(), Damage> {
        match self.frozen.take() {
            None => self.frozen = Some(self.store.freeze()),
            Some(mut image) => {
                let file = write_out(&mut image)?;
                self.store.rebase(image, file);
            }
        }
        Ok(())
    }

    fn restore(&mut self) -> Result<(), Damage> {
        (self.store, self.frozen) = (Store::load(&write_out(&mut self.store.freeze())?)?, None);
        self.watches.handle_restore(self.store.view());
        Ok(())
    }
}
