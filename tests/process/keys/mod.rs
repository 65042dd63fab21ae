//! Keys and their history.

pub(crate) mod compaction;
pub(crate) mod range_stream;
