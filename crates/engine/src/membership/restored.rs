//! Keeps apart the members of two clusters restored from one backup.
//! They have the same ids, and only the term of their first entry differs.

use quorate_log::Term;
use quorate_log::proto::peer::Frame;
use quorate_log::proto::peer::frame::Body;
use quorate_rt::Runtime;

use crate::machine::StateMachine;
use crate::{Engine, Rejected};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// The term of the first entry after a restore. Zero if the cluster was not restored, or no entry is applied yet.
    pub fn first_term(&self) -> Term {
        self.shared.storage.identity.record().first_term()
    }

    pub(crate) fn check_same_restore(&self, frame: &Frame) -> Result<(), Rejected> {
        let hello = if let Some(Body::Hello(hello)) = &frame.body { Some(hello) } else { None };
        match (self.first_term(), frame.first_term()) {
            (own, other) if own == other || other == 0 => Ok(()),
            (Term(1..), _) => Err(Rejected::OtherRestore),
            // This member either lags, or is from a later restore. The folder ids that the sender knows tell which.
            (Term(0), _) => {
                let record = self.shared.storage.identity.record();
                if record.restored.is_none() || record.peer_folders.contains_key(&frame.from) {
                    return Ok(());
                }
                let known =
                    |id| if id == record.member_id { Some(&record.folder_id) } else { record.peer_folders.get(&id) };
                let mut folders = hello.ok_or(Rejected::UnknownSender(frame.from()))?.peer_folders.iter();
                let agrees = folders.all(|(&id, folder)| known(id).is_none_or(|own| own == folder));
                if agrees { Ok(()) } else { Err(Rejected::OtherRestore) }
            }
        }
    }
}
