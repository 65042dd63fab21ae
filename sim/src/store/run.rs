//! Two stores and the model, which all apply the same drawn commands. The stores take turns at answering.

use bytes::Bytes;
use prost::Message;
use quorate_log::LogIndex;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_state::keys::validate;
use quorate_state::log_entry::LogEntry;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{CompactionRequest, RangeRequest};
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{Command, Identity};
use quorate_state::{Revision, Store};

use super::commands::{BULK_KEYS_MAX, Commands, draw_keys};
use super::totals::{Totals, changes_from};
use super::writes::{self, Unfinished};
use super::{contents, reads, snapshots};
use crate::auth::direct as auth;
use crate::check::expect::{brief, ensure, same};
use crate::check::model::{Model, validity};
use crate::dice::Dice;
use crate::probes::everything;
use crate::workload::Call;

/// Each command removes this many compacted deletions from the index.
const SWEPT_PER_COMMAND: usize = 256;
/// The history keeps this many bytes in memory for each group of this many changes.
const GROUP_BYTES: usize = 24;
const GROUP_CHANGES: usize = 32;

#[derive(Default)]
struct Replica {
    store: Store,
    /// The log entries and snapshots that the store may still hold views of.
    files: Vec<Bytes>,
    /// How many puts and how many changes there had been when the store was loaded.
    loaded_at: (usize, usize),
    /// The applied entries that are not in the WAL yet.
    unwritten: Vec<LogEntry>,
    last_index: LogIndex,
    /// The records that are being written to a spill file.
    spilling: Vec<Bytes>,
}

impl Replica {
    /// Does some of what the engine does between entries to move the history to files.
    fn move_to_files(&mut self, dice: &mut Dice) {
        if dice.percent(30) {
            let written = self.unwritten.drain(..dice.below(self.unwritten.len() + 1));
            let written =
                Vec::from_iter(written.map(|(index, entry)| (index, Bytes::from([&b"head"[..], &entry].concat()))));
            self.store.relocate(&written);
            self.files.extend(written.into_iter().map(|(_, entry)| entry));
        }
        if dice.percent(20) {
            self.store.spill(&self.spilling, &self.spilling.concat().into());
            self.spilling = self.store.view().history().spillable(dice.pick(&[1, 10_000]));
        }
    }
}

pub struct Run {
    pub commands: Commands,
    pub model: Model,
    replicas: [Replica; 2],
    unfinished: Option<Unfinished>,
    /// An upper bound on the compacted deletions that are still in the index.
    unswept: usize,
    /// How many changes the last snapshot left out.
    dropped_changes: usize,
    /// Whether a change of the state has left its hash as it was. Once in a run may be a collision.
    has_collided: bool,
}

impl Run {
    /// Makes stores that hold `count` keys, and in half of all runs users and roles.
    pub fn new(mut dice: Dice, count: usize, padding_bytes: usize, may_skip: bool) -> Result<Self, String> {
        let mut keys = draw_keys(&mut dice, count, padding_bytes);
        let (changes_auth, skips) = (dice.percent(50), may_skip && dice.percent(50));
        let (commands, (model, replicas)) =
            (Commands { dice, keys: keys.clone(), changes_auth, skips }, Default::default());
        let mut run =
            Self { commands, model, replicas, unfinished: None, unswept: 0, dropped_changes: 0, has_collided: false };
        match run.commands.dice.below(4) {
            0 => {}
            1 => keys.reverse(),
            _ => run.commands.dice.shuffle(&mut keys),
        }
        let chunks = keys.chunks(BULK_KEYS_MAX.min(count / 4));
        let mut actions = Vec::from_iter(chunks.map(|keys| run.commands.write_all(keys, true, 0)));
        if changes_auth {
            actions.extend(auth::set_up(&mut run.commands.dice, &keys).into_iter().map(auth::action_of));
        }
        actions.into_iter().try_for_each(|action| run.apply_as_member(action)).map(|()| run)
    }

    fn apply_as_member(&mut self, action: Action) -> Result<(), String> {
        let caller = Some(Identity::member());
        self.apply(&Command { action: Some(action), caller, quota_bytes: u64::MAX, ..Command::default() })
    }

    /// Deletes most keys and compacts, so that nodes of the index are merged. A few keys come back meanwhile.
    pub(super) fn delete_most_keys(&mut self) -> Result<(), String> {
        let percent = self.commands.dice.pick(&[75, 90, 97]);
        let keys = Vec::from_iter(self.model.keys.keys().filter(|_| self.commands.dice.percent(percent)).cloned());
        for keys in keys.chunks(BULK_KEYS_MAX) {
            let action = self.commands.write_all(keys, false, 0);
            self.apply_as_member(action)?;
        }
        let revision = self.model.state.revision;
        let returning = Vec::from_iter(keys.into_iter().step_by(40));
        let action = self.commands.write_all(&returning, true, 0);
        self.apply_as_member(action)?;
        self.apply_as_member(Action::Compact(CompactionRequest { revision, physical: false }))?;
        while self.unswept > 0 {
            self.apply_as_member(Action::ComparisonMark(0))?;
        }
        let (dice, view) = (&mut self.commands.dice, self.replicas[0].store.view());
        let count = RangeRequest { revision, count_only: true, ..everything() };
        reads::check_range(dice, view, &self.model, &count)
    }

    pub fn store(&self) -> &Store {
        &self.replicas[0].store
    }

    pub fn play(&mut self, steps: usize) -> Result<(), String> {
        for _ in 0..steps {
            let action = if self.commands.dice.percent(35) {
                Some(self.commands.other_action(&self.model))
            } else {
                self.serve()?
            };
            if let Some(action) = action {
                let command = self.commands.command(action, &self.model.state);
                self.apply(&command).map_err(|problem| format!("{problem}, at {}", brief(command)))?;
            }
        }
        Ok(())
    }

    /// Draws a request about keys, and answers it unless it is a valid write.
    fn serve(&mut self) -> Result<Option<Action>, String> {
        let (request, dice) = (self.commands.request(&self.model.state), &mut self.commands.dice);
        let (model, store) = (&self.model, &self.replicas[dice.below(2)].store);
        let operations_max = dice.pick(&[2, 3, 4, 5, 128, 128, 128, 128, 128, 128]);
        let (verdict, call) = match request {
            Request::RequestRange(range) => (validate::range(&range), Call::Range(range)),
            Request::RequestPut(put) => (validate::put(&put), Call::Put(put)),
            Request::RequestDeleteRange(delete) => (validate::delete_range(&delete), Call::Delete(delete)),
            Request::RequestTxn(txn) => (validate::txn(&txn, operations_max), Call::Txn(txn)),
        };
        let errors = validity::errors_in(&call, operations_max);
        if !verdict.as_ref().map_or_else(|error| errors.contains(error), |()| errors.is_empty()) {
            return Err(format!("validation gives {verdict:?} and not one of {errors:?}, for {}", brief(call)));
        }
        match call {
            _ if verdict.is_err() => {}
            Call::Put(put) => return Ok(Some(Action::Put(put))),
            Call::Delete(delete) => return Ok(Some(Action::DeleteRange(delete))),
            Call::Txn(txn) => {
                reads::check_kind(&txn)?;
                if !txn.is_read_only() {
                    return Ok(Some(Action::Txn(txn)));
                }
                reads::check_read_only_txn(store.view(), model, &txn)?;
            }
            Call::Range(range) => {
                auth::compare_rights(dice, store, &model.state.rights, &range)?;
                reads::check_range(dice, store.view(), model, &range)?;
            }
            _ => unreachable!("no other call is made above"),
        }
        Ok(None)
    }

    /// Applies a command to the model and to both stores. Its postponed reads are made only after the next command.
    fn apply(&mut self, command: &Command) -> Result<(), String> {
        let (before, dice) = (self.model.state.clone(), &mut self.commands.dice);
        let outcome = self.model.run(command, command.encoded_len() as u64);
        let (action, after) = (command.action.as_ref().expect("it is drawn"), &self.model.state);
        let outcome = outcome.map(|answer| writes::response_to(action, answer, after.revision));
        // Decoding makes keys and values views of the entry, as they are on a member.
        let mut replicas = self.replicas.each_mut().map(|replica| {
            replica.move_to_files(dice);
            let Replica { store, files, unwritten, last_index, .. } = replica;
            let entry = Bytes::from(command.encode_to_vec());
            *last_index += 1;
            files.push(entry.clone());
            unwritten.push((*last_index, entry.clone()));
            store.set_entry(unwritten.last().cloned());
            (store, Command::decode(entry).expect("it was just encoded"))
        });
        dice.shuffle(&mut replicas);
        let [(answering, for_answering), (silent, for_silent)] = replicas;
        if !matches!(action, Action::Txn(_)) || dice.percent(10) {
            writes::check_version(command)?;
        }
        writes::check_forecasts(answering, &before, command, &outcome)?;

        let (is_hashed, is_whole) = (dice.percent(20), before.size_bytes < 10_000 && dice.percent(20));
        let hash = |store: &Store| is_hashed.then(|| if is_whole { store.hash() } else { store.mark().hash(1) });
        let hash_before = hash(silent);
        writes::apply_silently(silent, &for_silent, &outcome)?;
        if is_hashed && (hash(silent) == hash_before) != (*after == before) {
            ensure(*after != before && !self.has_collided, "the state and its hash do not change together")?;
            self.has_collided = true;
        }
        let unfinished = writes::apply(dice, answering, &for_answering, outcome)?;
        std::mem::replace(&mut self.unfinished, unfinished).map_or(Ok(()), |earlier| earlier.finish(dice))?;

        answering.set_entry(None);
        silent.set_entry(None);

        self.unswept = self.unswept.saturating_sub(SWEPT_PER_COMMAND);
        if after.compacted != before.compacted {
            let passed =
                changes_from(&self.model, before.compacted + 1).take_while(|kv| kv.mod_revision <= after.compacted);
            self.unswept += passed.filter(|kv| kv.version == 0).count();
        }
        [answering, silent].into_iter().try_for_each(|store| contents::compare_counters(store, &self.model))
    }

    /// Picks the first few of all keys in a drawn order, which with thousands of keys is done in rounds.
    pub(super) fn check_sorting(&mut self) -> Result<(), String> {
        let (dice, view) = (&mut self.commands.dice, self.replicas[0].store.view());
        let (sort_order, sort_target) = (dice.pick(&[1, 2]), dice.below(5) as i32);
        let request = RangeRequest { sort_order, sort_target, limit: dice.pick(&[1, 2, 50]), ..everything() };
        reads::check_range(dice, view, &self.model, &request)
    }

    /// Has both stores write a snapshot while commands may go on, and switch to it. Then compares all of one store.
    pub(super) fn take_snapshot(&mut self) -> Result<SnapshotFile, String> {
        let (frozen, compacted) = (Totals::of(&self.model), self.model.state.compacted);
        let images = self.replicas.each_ref().map(|replica| replica.store.freeze());
        let key_hash = self.store().view().hash(Revision(0)).map_err(brief)?;
        let steps = self.commands.dice.pick(&[0, 0, 4, 16]);
        let covered = self.replicas.each_mut().map(|replica| {
            replica.unwritten.clear();
            std::mem::take(&mut replica.files)
        });
        self.play(steps)?;
        let mut written = Vec::new();
        for (replica, mut image) in self.replicas.iter_mut().zip(images) {
            let file = snapshots::open(snapshots::write(&mut image)?)?;
            if steps == 0 && self.commands.dice.percent(60) {
                replica.store = Store::load(&file).map_err(brief)?;
                replica.loaded_at = (frozen.puts, frozen.changes);
            } else {
                replica.store.rebase(image, file.clone());
            }
            replica.files.push(file.bytes().clone());
            written.push(file);
        }
        ensure(written[0].bytes() == written[1].bytes(), "two snapshots of one state differ")?;
        snapshots::check_index(&written[0], &frozen)?;
        self.unfinished.take().map_or(Ok(()), |unfinished| unfinished.finish(&mut self.commands.dice))?;
        ensure(covered.iter().flatten().all(Bytes::is_unique), "a store still holds a file that its snapshot covers")?;
        self.dropped_changes = frozen.changes - frozen.retained_changes;

        if self.model.state.compacted == compacted && key_hash.hash_revision > compacted {
            let again = self.replicas[1].store.view().hash(Revision(key_hash.hash_revision));
            same("the hash of an earlier revision", again.map(|response| response.hash), Ok(key_hash.hash))?;
        }
        let totals = if steps == 0 { frozen } else { Totals::of(&self.model) };
        self.replicas.iter().try_for_each(|replica| self.compare_accounts(replica, &totals))?;
        let (Commands { dice, keys, .. }, store) = (&mut self.commands, &self.replicas[0].store);
        if totals.changes < 1000 {
            contents::check_key_hashes(dice, store.view(), &self.model)?;
        }
        contents::compare_data(dice, store, &self.model, keys).map(|()| written.remove(0))
    }

    fn compare_accounts(&self, Replica { store, loaded_at, .. }: &Replica, totals: &Totals) -> Result<(), String> {
        totals.compare_estimates(store, self.unswept == 0)?;
        totals.compare_freed_bytes(store)?;
        let groups = (totals.changes - self.dropped_changes) / GROUP_CHANGES;
        same("the estimate of the history's memory", store.view().history().memory_bytes(), groups * GROUP_BYTES)?;
        let (puts, deletes) = (store.keys().puts_applied as usize, store.keys().deletes_applied as usize);
        same(
            "the puts and changes since loading",
            (puts, puts + deletes),
            (totals.puts - loaded_at.0, totals.changes - loaded_at.1),
        )
    }
}
