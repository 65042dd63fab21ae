//! A set of instance ids, stored as ranges so that consecutive ids take almost no memory.

use std::collections::BTreeMap;

/// Maps the start of each range of ids to its exclusive end.
#[derive(Default)]
pub struct IdRanges(BTreeMap<u32, u32>);

impl IdRanges {
    pub fn below(end: u32) -> Self {
        Self((end > 0).then_some((0, end)).into_iter().collect())
    }

    pub fn first(&self) -> Option<u32> {
        self.0.keys().next().copied()
    }

    pub fn set(&mut self, id: u32, belongs: bool) {
        let around = self.0.range(..=id).next_back().map(|(&start, &end)| start..end);
        match around.filter(|range| range.contains(&id)) {
            None if belongs => _ = self.0.insert(id, id + 1),
            Some(range) if !belongs => {
                self.0.remove(&range.start);
                self.0.extend([(range.start, id), (id + 1, range.end)].into_iter().filter(|(start, end)| start < end));
            }
            _ => {}
        }
    }
}
