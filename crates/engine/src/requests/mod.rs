//! Proposals and linearizable reads, from the caller to the answer.

pub(crate) mod proposing;
pub(crate) mod reading;
pub(crate) mod reply_sender;
