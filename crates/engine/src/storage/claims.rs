//! Counts the disk space that writes under way will take, so that no two of them count on the same free space.
//!
//! Entries, the member's own snapshot, the leader's and a rebuilt one can all be written at once. A measurement of the
//! free space shows none of the writes that have yet to finish.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The running totals of the claims on one disk.
#[derive(Default)]
pub struct Claims {
    claimed: AtomicU64,
    released: AtomicU64,
}

/// The space for one write. Drop it once the write has finished or been given up.
pub struct Claim {
    claims: Arc<Claims>,
    bytes: u64,
}

impl Claims {
    /// The total of the finished writes. Read it before measuring the free space, and the two add up to a `limit`.
    pub fn released(&self) -> u64 {
        self.released.load(SeqCst)
    }

    /// Claims `bytes`, unless that would take the total of all claims past `limit`.
    pub fn claim(self: &Arc<Self>, bytes: u64, limit: u64) -> Option<Claim> {
        let add = |total: u64| total.checked_add(bytes).filter(|&total| total <= limit);
        self.claimed.fetch_update(SeqCst, SeqCst, add).ok().map(|_| Claim { claims: self.clone(), bytes })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.released.fetch_add(self.bytes, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_counts_until_a_measurement_can_have_seen_it() {
        let claims = Arc::<Claims>::default();
        let first = claims.claim(70, claims.released() + 100).unwrap();
        let limit = claims.released() + 100;
        assert!(claims.claim(31, limit).is_none());
        drop(first);
        assert!(claims.claim(31, limit).is_none());
        assert!(claims.claim(30, limit).is_some());
        assert!(claims.claim(100, claims.released() + 100).is_some());
    }
}
