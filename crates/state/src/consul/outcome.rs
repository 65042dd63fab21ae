//! The result of a command of the section.

use super::keys::TxnOutcome;
use crate::proto::consul::Session;

/// What a command returns if it is not refused.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    Txn(TxnOutcome),
    /// The session that was created or renewed.
    Session(Box<Session>),
}
