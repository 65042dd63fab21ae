//! Checks that the revisions, zxids, indexes and terms that one client sees never fall, even across a loss of data.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Numbers(BTreeMap<&'static str, i64>);

impl Numbers {
    /// The latest number seen of this kind, or 0 if there is none.
    pub fn last(&self, kind: &str) -> i64 {
        self.0.get(kind).copied().unwrap_or(0)
    }

    /// Records the number that a write was given, which must be higher than the last one of its kind.
    pub fn handle_given(&mut self, kind: &'static str, number: i64) -> Result<(), String> {
        match self.0.insert(kind, number) {
            Some(last) if number <= last => Err(format!("a write was given {kind} {number} after {last}")),
            _ => Ok(()),
        }
    }

    /// Records a number that a response showed, which must be no lower than the last one of its kind.
    pub fn handle_shown(&mut self, kind: &'static str, number: i64) -> Result<(), String> {
        match self.0.insert(kind, number) {
            Some(last) if number < last => Err(format!("an answer showed {kind} {number} after {last}")),
            _ => Ok(()),
        }
    }
}
