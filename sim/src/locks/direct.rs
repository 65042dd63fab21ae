//! Drives the queue of an election, its detector and the detector's listeners directly, against a list of the keys.

use std::collections::BTreeSet;

use bytes::Bytes;
use quorate_state::locks::detector::{Contenders, Cursor, Standing, StandingHistory};
use quorate_state::locks::queue::Queue;
use quorate_state::proto::etcd::{DeleteRangeRequest, PutRequest, RangeRequest};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::command::Action;
use quorate_state::{LeaseId, Revision, Store};

use crate::check::expect::same;
use crate::dice::Dice;
use crate::zookeeper::direct::apply;

const STEPS: usize = 300;
/// The documented number of changes by which a listener may fall behind.
const CHANGES_KEPT: usize = 64;
/// Leases, and the keys that etcd's clients give them.
const CONTENDERS: [(i64, &str); 5] = [
    (0, "db/0"),
    (26, "db/1a"),
    (-26, "db/-1a"),
    (i64::MAX, "db/7fffffffffffffff"),
    (i64::MIN, "db/-8000000000000000"),
];
const OTHER_KEYS: [&str; 5] = ["db/", "db/-", "db/1g", "db/1/2", "db/10000000000000000"];

struct Listener {
    cursor: Cursor,
    wants_contenders: bool,
    /// The chance in percent that it polls after a step.
    pace: u64,
    /// The position of the first standing that it has not passed.
    next: usize,
    told: Option<Standing>,
}

pub fn check(seed: u64) -> Result<(), String> {
    let (dice, queue, mut store) = (&mut Dice::new(seed), Queue::named(b"db"), Store::default());
    let (mut contenders, mut history) = (Contenders::new(queue.clone()), StandingHistory::default());
    let (mut keys, mut reported, mut published, mut listeners) = (Vec::new(), BTreeSet::new(), Vec::new(), Vec::new());
    for neighbour in ["db", "db0"] {
        write(&mut store, neighbour.into(), Some("neighbour".into()))?;
    }
    for step in 0..STEPS {
        let (lease, key) = dice.pick(&CONTENDERS);
        same("a lease's key", queue.key_of(LeaseId(lease)), key.into())?;
        let key = Bytes::from(if dice.percent(25) { dice.pick(&OTHER_KEYS) } else { key });
        let kv = write(&mut store, key, dice.pick(&[None, None, Some("x"), Some("y")]).map(Bytes::from))?;
        // The keys are kept in the order of their creation.
        match keys.iter().position(|old: &KeyValue| old.key == kv.key) {
            Some(at) if kv.version == 0 => drop(keys.remove(at)),
            Some(at) => keys[at] = kv.clone(),
            None => keys.extend((kv.version > 0).then(|| kv.clone())),
        }
        check_queue(dice, &queue, &store, &keys)?;

        let warnings = if dice.percent(15) { contenders.handle_list(&keys) } else { contenders.handle_changes(&[kv]) };
        let (others, queued): (Vec<_>, Vec<_>) = keys.iter().partition(|kv| OTHER_KEYS.iter().any(|it| kv.key == it));
        let others = BTreeSet::from_iter(others.iter().map(|kv| kv.key.to_vec()));
        let unreported = others.difference(&reported).cloned().collect();
        same("the keys reported", Vec::from_iter(warnings.into_iter().map(|it| it.key)), unreported)?;
        reported = others;
        let standing = contenders.standing();
        let actual = Vec::from_iter(standing.contenders().iter().map(|it| (&it.key, &it.value, it.token)));
        same("the contenders", actual, queued.iter().map(|kv| (&kv.key, &kv.value, kv.create_revision)).collect())?;
        same("the leader", standing.leader().map(|it| &it.key), queued.first().map(|kv| &kv.key))?;

        if step % 40 == 0 {
            let (wants_contenders, pace) = (dice.percent(50), dice.pick(&[1, 20, 100]));
            let (cursor, next) = (history.cursor(wants_contenders), published.len().saturating_sub(1));
            listeners.push(Listener { cursor, wants_contenders, pace, next, told: None });
        }
        let is_new = published.last() != Some(&standing);
        same("the standing is new", history.publish(standing.clone()), is_new)?;
        same("the latest standing", history.latest(), Some(&standing))?;
        published.extend(is_new.then_some(standing));
        listeners.iter_mut().filter(|it| dice.percent(it.pace)).try_for_each(|it| it.poll(&history, &published))?;
    }
    Ok(())
}

/// Puts or deletes a key, and returns it as a watch would show it.
fn write(store: &mut Store, key: Bytes, value: Option<Bytes>) -> Result<KeyValue, String> {
    let action = match value {
        Some(value) => Action::Put(PutRequest { key: key.clone(), value, ..PutRequest::default() }),
        None => Action::DeleteRange(DeleteRangeRequest { key: key.clone(), ..DeleteRangeRequest::default() }),
    };
    apply(store, action, u64::MAX).map_err(|error| error.to_string())?;
    let found = read(store, &RangeRequest { key: key.clone(), ..RangeRequest::default() })?.pop();
    Ok(found.unwrap_or(KeyValue { key, ..KeyValue::default() }))
}

fn read(store: &Store, request: &RangeRequest) -> Result<Vec<KeyValue>, String> {
    store.view().range(request).map(|response| response.kvs).map_err(|error| error.to_string())
}

fn check_queue(dice: &mut Dice, queue: &Queue, store: &Store, keys: &[KeyValue]) -> Result<(), String> {
    same("the head of the queue", &read(store, &queue.head())?[..], &keys[..keys.len().min(1)])?;
    let at = dice.below(keys.len() + 1);
    let Some(own) = keys.get(at) else { return Ok(()) };
    let ahead = read(store, &queue.last_before(Revision(own.create_revision)))?;
    same("the key ahead", &ahead[..], &keys[at.saturating_sub(1)..at])
}

impl Listener {
    fn poll(&mut self, history: &StandingHistory, published: &[Standing]) -> Result<(), String> {
        let length = if self.wants_contenders { usize::MAX } else { 1 };
        let is_news = |standing: &Standing| {
            let shown = standing.contenders().iter().take(length);
            self.told.as_ref().is_none_or(|told| told.contenders().iter().take(length).ne(shown))
        };
        let oldest = self.next.max(published.len().saturating_sub(CHANGES_KEPT));
        let news = (oldest..published.len()).find(|&at| is_news(&published[at]));
        self.next = news.map_or(published.len(), |at| at + 1);
        let expected = news.map(|at| published[at].clone());
        self.told = expected.clone().or(self.told.take());
        same("what a listener is told", history.poll(&mut self.cursor), expected)
    }
}
