//! The blocking queries that wait on this member. All that wait on one scope share a signal.

use std::sync::Arc;

use parking_lot::Mutex;
use quorate_rt::signal::Signal;
use quorate_state::consul::Refusal;
use quorate_state::consul::waiting::Waiting;
use quorate_state::proto::consul::Scope;

const BLOCKED_QUERIES_MAX: usize = 100_000;

type Changed = Arc<Signal<bool>>;

#[derive(Default)]
struct Table {
    by_scope: Waiting<Changed>,
    queries: usize,
}

#[derive(Clone, Default)]
pub struct BlockedQueries(Arc<Mutex<Table>>);

/// Queries that are to be woken once the state can be read again.
#[derive(Default)]
pub struct DueQueries(Vec<Changed>);

impl DueQueries {
    pub fn wake(&mut self) {
        self.0.drain(..).for_each(|changed| _ = changed.update(|changed| *changed = true));
    }
}

impl BlockedQueries {
    pub fn is_empty(&self) -> bool {
        self.0.lock().queries == 0
    }

    /// Call it while reading the state, so that no change falls between that read and the wait.
    pub fn add(&self, scope: &Scope) -> Result<BlockedQuery, Refusal> {
        let mut table = self.0.lock();
        if table.queries >= BLOCKED_QUERIES_MAX {
            return Err(Refusal::new(
                429,
                format!("this member has {BLOCKED_QUERIES_MAX} blocked queries, which is the limit"),
            ));
        }
        table.queries += 1;
        let changed = table.by_scope.get(scope).cloned().unwrap_or_else(|| {
            let changed = Changed::default();
            table.by_scope.insert(scope.clone(), changed.clone());
            changed
        });
        Ok(BlockedQuery { all: self.clone(), scope: scope.clone(), changed: Some(changed) })
    }

    pub fn take_concerned(&self, changed: &[Scope], due: &mut DueQueries) {
        if !changed.is_empty() {
            let by_scope = &mut self.0.lock().by_scope;
            if !by_scope.is_empty() {
                changed.iter().for_each(|scope| by_scope.take_concerned(scope, &mut due.0));
            }
        }
    }

    pub fn wake_all(&self) {
        let mut all = DueQueries(self.0.lock().by_scope.take_all().collect());
        all.wake();
    }
}

/// One query's place among the blocked ones.
pub struct BlockedQuery {
    all: BlockedQueries,
    scope: Scope,
    /// It is `None` only while the query is dropped.
    changed: Option<Changed>,
}

impl BlockedQuery {
    pub async fn changed(&self) {
        if let Some(changed) = &self.changed {
            changed.wait_until(|&changed| changed).await;
        }
    }
}

impl Drop for BlockedQuery {
    fn drop(&mut self) {
        let mut table = self.all.0.lock();
        table.queries -= 1;
        // The signal is let go under the lock, so that the last query of a scope sees that it is the last.
        self.changed = None;
        if table.by_scope.get(&self.scope).is_some_and(|changed| Arc::strong_count(changed) == 1) {
            table.by_scope.remove(&self.scope);
        }
    }
}
