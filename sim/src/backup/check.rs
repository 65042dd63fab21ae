//! The numbers that one client was given, one after another, across losses of data.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Numbers(BTreeMap<&'static str, i64>);

impl Numbers {
    /// The highest of that kind so far.
    pub fn last(&self, kind: &str) -> i64 {
        self.0.get(kind).copied().unwrap_or(0)
    }

    /// Each write gets a higher one.
    pub fn handle_given(&mut self, kind: &'static str, number: i64) -> Result<(), String> {
        match self.0.insert(kind, number) {
            Some(last) if number <= last => Err(format!("a write was given {kind} {number} after {last}")),
            _ => Ok(()),
        }
    }

    /// An answer may show the last one again.
    pub fn handle_shown(&mut self, kind: &'static str, number: i64) -> Result<(), String> {
        match self.0.insert(kind, number) {
            Some(last) if number < last => Err(format!("an answer showed {kind} {number} after {last}")),
            _ => Ok(()),
        }
    }
}
