//! Tracks who leads an election, and which changes each listener has yet to receive.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::queue::Queue;
use crate::discovery::registry::Unreadable;
use crate::proto::mvcc::KeyValue;
use crate::zookeeper::master::Master;

/// How many standings are kept. A listener that is further behind misses the oldest changes, and never the latest.
pub const STANDINGS_KEPT: usize = 64;

/// A candidate in an election.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contender {
    /// The key that holds the contender's place in the election, or the name of its znode.
    pub key: Bytes,
    /// The value that the contender has published, such as its address.
    pub value: Bytes,
    /// The contender's sequence number. The lowest leads, and each leader's is higher than the previous leader's.
    pub token: i64,
    /// In an election of Mesos masters, the parsed `value`. It is `None` if the value is malformed.
    pub master: Option<Master>,
}

/// The state of an election at one moment: its contenders, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing(Arc<[Contender]>);

impl Standing {
    pub(crate) fn in_order(contenders: Vec<Contender>) -> Self {
        Self(contenders.into())
    }

    /// The leader, or `None` if there is no contender or the cluster cannot be reached.
    pub fn leader(&self) -> Option<&Contender> {
        self.0.first()
    }

    /// All contenders in order of succession, the leader first.
    pub fn contenders(&self) -> &[Contender] {
        &self.0
    }
}

/// Tracks an election's contenders from its keys. A key that is not a contender's is reported once, and ignored.
pub struct Contenders {
    queue: Queue,
    contenders: BTreeMap<Bytes, Contender>,
    ignored_keys: BTreeSet<Bytes>,
}

impl Contenders {
    pub fn new(queue: Queue) -> Self {
        Self { queue, contenders: BTreeMap::new(), ignored_keys: BTreeSet::new() }
    }

    pub fn handle_list(&mut self, kvs: &[KeyValue]) -> Vec<Unreadable> {
        let listed: BTreeSet<_> = kvs.iter().map(|kv| &kv.key).collect();
        self.ignored_keys.retain(|key| listed.contains(key));
        self.contenders.clear();
        self.handle_changes(kvs)
    }

    /// Applies changes to the keys, where version zero is a deletion. Returns the newly ignored keys.
    pub fn handle_changes(&mut self, kvs: &[KeyValue]) -> Vec<Unreadable> {
        let mut unreadable = Vec::new();
        for kv in kvs {
            let key = Bytes::copy_from_slice(&kv.key);
            if kv.version == 0 {
                self.contenders.remove(&key);
                self.ignored_keys.remove(&key);
            } else if self.queue.is_contender(&key) {
                let value = Bytes::copy_from_slice(&kv.value);
                self.contenders.insert(key.clone(), Contender { key, value, token: kv.create_revision, master: None });
            } else if self.ignored_keys.insert(key) {
                unreadable.push(Unreadable { key: kv.key.to_vec(), reason: "it does not end in a lease's id".into() });
            }
        }
        unreadable
    }

    pub fn standing(&self) -> Standing {
        let mut contenders: Vec<_> = self.contenders.values().cloned().collect();
        contenders.sort_by_key(|contender| contender.token);
        Standing(contenders.into())
    }
}

/// An election's latest standings. Listeners read them at their own pace, so none can hold up another.
#[derive(Default)]
pub struct StandingHistory {
    recent: VecDeque<Standing>,
    published: u64,
}

/// One listener's position in a `StandingHistory`.
pub struct Cursor {
    next: u64,
    told: Option<Standing>,
    wants_contenders: bool,
}

impl StandingHistory {
    /// Adds a standing unless it equals the latest one. Returns whether it was added.
    pub fn publish(&mut self, standing: Standing) -> bool {
        if self.recent.back() == Some(&standing) {
            return false;
        } else if self.recent.len() == STANDINGS_KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(standing);
        self.published += 1;
        true
    }

    pub fn latest(&self) -> Option<&Standing> {
        self.recent.back()
    }

    /// A new cursor, which begins with the latest standing. Without `wants_contenders` it gets only changes of leader.
    pub fn cursor(&self, wants_contenders: bool) -> Cursor {
        Cursor { next: self.published.saturating_sub(1), told: None, wants_contenders }
    }

    pub fn poll(&self, cursor: &mut Cursor) -> Option<Standing> {
        let oldest = self.published - self.recent.len() as u64;
        cursor.next = cursor.next.max(oldest);
        for standing in self.recent.range((cursor.next - oldest) as usize..) {
            cursor.next += 1;
            let differs = |told: &Standing| {
                if cursor.wants_contenders { told != standing } else { told.leader() != standing.leader() }
            };
            if cursor.told.as_ref().is_none_or(differs) {
                return Some(cursor.told.insert(standing.clone()).clone());
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kv(key: &'static str, create_revision: i64) -> KeyValue {
        KeyValue { key: key.into(), create_revision, version: create_revision.min(1), ..KeyValue::default() }
    }

    fn standing(tokens: &[i64]) -> Standing {
        Standing(
            tokens
                .iter()
                .map(|&token| Contender { key: Bytes::new(), value: Bytes::new(), token, master: None })
                .collect(),
        )
    }

    fn tokens(standing: Standing) -> Vec<i64> {
        standing.contenders().iter().map(|contender| contender.token).collect()
    }

    fn heard(history: &StandingHistory, cursor: &mut Cursor) -> Vec<Vec<i64>> {
        std::iter::from_fn(|| history.poll(cursor)).map(tokens).collect()
    }

    #[test]
    fn the_lowest_sequence_leads_and_other_keys_are_reported_once() {
        let (mut contenders_seen, kvs) =
            (Contenders::new(Queue::named(b"db")), [kv("db/1a", 9), kv("db/ff", 7), kv("db/shard/1", 2)]);
        assert_eq!([contenders_seen.handle_list(&kvs).len(), contenders_seen.handle_list(&kvs).len()], [1, 0]);
        assert_eq!(tokens(contenders_seen.standing()), [7, 9]);
        contenders_seen.handle_changes(&[kv("db/ff", 0)]);
        assert_eq!(tokens(contenders_seen.standing()), [9]);
    }

    #[test]
    fn every_listener_hears_each_change_that_it_asked_for_and_no_other() {
        let mut history = StandingHistory::default();
        let [mut one, mut other, mut curious] = [false, false, true].map(|all| history.cursor(all));
        for tokens in [&[1][..], &[1, 2], &[1, 2], &[], &[1, 2], &[2]] {
            history.publish(standing(tokens));
        }
        for cursor in [&mut one, &mut other] {
            assert_eq!(heard(&history, cursor), [&[1][..], &[], &[1, 2], &[2]]);
        }
        assert_eq!(heard(&history, &mut curious), [&[1][..], &[1, 2], &[], &[1, 2], &[2]]);
        assert_eq!(heard(&history, &mut history.cursor(false)), [[2]]);
    }

    #[test]
    fn a_listener_that_falls_far_behind_ends_with_the_latest() {
        let mut history = StandingHistory::default();
        let mut cursor = history.cursor(false);
        (1..=1000).for_each(|token| _ = history.publish(standing(&[token])));
        let heard = heard(&history, &mut cursor);
        assert_eq!((heard.len(), heard.last()), (STANDINGS_KEPT, Some(&vec![1000])));
    }
}
