//! Divides the process's file descriptors, so that no number of clients can keep a member from its disk or its peers.

use std::io;

use crate::memory;

/// The descriptors kept for the data folder, the WAL, the runtime, and connections to other members.
const OWN_USE: usize = 128;
const DESCRIPTORS_MIN: usize = 256;
/// The limit that is assumed if the real one is higher, or unlimited.
const DESCRIPTORS_MAX: usize = 1 << 20;

/// The most connections that each kind of port holds at once.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub clients: usize,
    pub peers: usize,
    pub metrics: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum BudgetError {
    #[error(
        "this process may open only {0} files, and a member needs {DESCRIPTORS_MIN}; \
         raise the limit with `ulimit -n`, or LimitNOFILE under systemd"
    )]
    TooLow(usize),
    #[error("cannot read the limit on open files: {0}")]
    Unknown(#[from] io::Error),
}

impl Budget {
    pub fn of_this_process() -> Result<Self, BudgetError> {
        let limit = descriptor_limit()?.rlim_cur.min(DESCRIPTORS_MAX as libc::rlim_t) as usize;
        if limit < DESCRIPTORS_MIN {
            return Err(BudgetError::TooLow(limit));
        }
        let (peers, metrics) = ((limit / 16).max(64), (limit / 64).max(16));
        let clients = (limit - OWN_USE - peers - metrics).min(memory::budgets().connections());
        Ok(Self { clients, peers, metrics })
    }

    /// Keeps `descriptors` from the clients for another use, but leaves them at least half of theirs.
    pub fn keeping(self, descriptors: usize) -> Self {
        Self { clients: self.clients - descriptors.min(self.clients / 2), ..self }
    }
}

fn descriptor_limit() -> io::Result<libc::rlimit> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live value of the type that the call fills in.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0 {
        Ok(limit)
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Raises the soft limit on open files to the hard one, as Go does for etcd.
/// If the system refuses, the old limit holds.
pub fn raise_descriptor_limit() {
    if let Ok(limit) = descriptor_limit() {
        let raised = libc::rlimit { rlim_cur: limit.rlim_max, ..limit };
        // SAFETY: the call only reads the value, which outlives it.
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raised) };
    }
}
