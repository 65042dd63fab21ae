//! Records the hash of a member's state for the checker.

use futures_util::FutureExt;
use quorate_state::error::StoreError;

use crate::check::state_hash::{CHECKER, Sample};
use crate::env::Host;
use crate::env::runtime::elapsed;
use crate::journal;

/// Hashes the whole state of the host's member. Returns false if it has none to show just now.
pub fn take(host: Host) -> bool {
    let Some(node) = super::node(host) else { return false };
    let read = node.engine().read(|state| state.store().hash()).now_or_never();
    let (Some(Ok(hash)), Some(last)) = (read, node.engine().applied().last) else { return false };
    match hash {
        // A member that has halted may have stopped halfway through an entry.
        _ if node.engine().halt().is_requested() => return false,
        _ if journal::with(|journal| journal.consensus.altered == Some(host)) => return false,
        Ok(hash) => {
            let (source, indexes) = (format!("member {host}"), last.index()..=last.index());
            journal::with(|journal| {
                journal.samples.push(Sample { checker: CHECKER, source, at: elapsed(), indexes, hash })
            });
        }
        Err(StoreError::Damaged(_)) if journal::with(|journal| journal.consensus.corrupted.contains(&host)) => {}
        Err(error) => journal::violate(CHECKER, format!("member {host} cannot hash its state: {error}")),
    }
    true
}
