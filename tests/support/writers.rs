//! Clients that write without pause and remember what was acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use quorate_log::url::Url;
use quorate_state::methods::{PUT, RANGE};
use tokio::task::JoinSet;

use super::cluster::Member;
use super::connection::Connection;
use super::requests::{pair, prefix};
use super::wait::{POLL_INTERVAL, until};

const WRITERS_PER_MEMBER: usize = 4;
pub const PREFIX: &str = "written/";

/// The outcomes of the writers' puts. Each key is sent once, whatever the outcome, so a second version of a key means
/// that the cluster applied a write twice.
#[derive(Default)]
pub struct WriteOutcomes {
    /// The revision at which each key was put.
    pub acknowledged: BTreeMap<String, i64>,
    pub errors: Vec<tonic::Status>,
}

pub struct Writers {
    tasks: JoinSet<()>,
    ledger: Arc<Mutex<WriteOutcomes>>,
}

impl Writers {
    pub fn start<'a>(members: impl IntoIterator<Item = &'a Member>) -> Self {
        let (mut tasks, ledger) = (JoinSet::new(), Arc::default());
        for member in members {
            for _ in 0..WRITERS_PER_MEMBER {
                tasks.spawn(keep_writing(tasks.len(), member.client_port.url(), Arc::clone(&ledger)));
            }
        }
        Self { tasks, ledger }
    }

    pub async fn await_more(&self, count: usize) {
        let acknowledged = || self.ledger.lock().acknowledged.len();
        let goal = acknowledged() + count;
        until("writes to be acknowledged", || acknowledged() >= goal).await;
    }

    pub async fn finish(mut self) -> WriteOutcomes {
        self.tasks.shutdown().await;
        std::mem::take(&mut self.ledger.lock())
    }
}

fn value_of(key: &str) -> String {
    key.repeat(4)
}

async fn keep_writing(writer: usize, url: Url, ledger: Arc<Mutex<WriteOutcomes>>) {
    let mut keys = (0..).map(|sequence: u64| format!("{PREFIX}{writer}/{sequence}"));
    loop {
        if let Ok(client) = Connection::open(&url).await {
            for key in &mut keys {
                match client.call(PUT, pair(&key, value_of(&key))).await {
                    Ok(response) => _ = ledger.lock().acknowledged.insert(key, response.header.unwrap().revision),
                    Err(status) => {
                        ledger.lock().errors.push(status);
                        break;
                    }
                }
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl WriteOutcomes {
    /// Asserts that the member has every acknowledged write at its revision, and no write twice.
    pub async fn assert_kept_by(&self, member: &Member) {
        assert!(!self.acknowledged.is_empty(), "nothing was written");
        let mut stored = BTreeMap::new();
        for kv in member.client().await.call(RANGE, prefix(PREFIX)).await.unwrap().kvs {
            let key = String::from_utf8(kv.key.into()).unwrap();
            assert_eq!(kv.version, 1, "{} applied {key} more than once", member.name);
            assert_eq!(kv.value, value_of(&key));
            stored.insert(key, kv.mod_revision);
        }
        for (key, revision) in &self.acknowledged {
            assert_eq!(stored.get(key), Some(revision), "{} lost or moved {key}", member.name);
        }
    }
}
