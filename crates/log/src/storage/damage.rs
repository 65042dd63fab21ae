//! Stored bytes that are not what was written.

/// Where stored data is wrong, and how. It is never a command's verdict: the member repairs itself or stops.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file} is damaged at offset {offset}: {problem}")]
pub struct Damage {
    /// The path inside the data folder.
    pub file: String,
    pub offset: u64,
    pub problem: Problem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("its checksum does not match")]
    Checksum,
    #[error("the file ends too early")]
    CutShort,
    #[error("the file is missing")]
    Missing,
    #[error("a record cannot be decoded")]
    Undecodable,
    #[error("a record contradicts the others")]
    Inconsistent,
    /// No damage, as far as anyone can tell. The engine stops at it, and repairs nothing.
    #[error("it has format {0}, which only a later release reads")]
    LaterFormat(u32),
    /// Found by the store, which does not know where in the WAL the value lies.
    #[error("a value no longer matches its checksum")]
    RecentValue,
}

impl Damage {
    pub fn new(file: impl Into<String>, offset: usize, problem: Problem) -> Self {
        Self { file: file.into(), offset: offset as u64, problem }
    }
}
