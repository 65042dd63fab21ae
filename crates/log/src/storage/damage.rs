//! Errors for stored bytes that differ from what was written.

/// Where stored data is corrupt, and how. It is never the result of a command: the member repairs itself or stops.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file} is damaged at offset {offset}: {problem}")]
pub struct Damage {
    /// The path inside the data folder.
    pub file: String,
    pub offset: u64,
    pub problem: Problem,
}

/// What is wrong with a damaged file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("its checksum does not match")]
    Checksum,
    #[error("the file ends too early")]
    CutShort,
    #[error("the file is missing")]
    Missing,
    #[error("the snapshot that the log continues from is missing")]
    MissingSnapshot,
    #[error("a record cannot be decoded")]
    Undecodable,
    #[error("a record contradicts the others")]
    Inconsistent,
    /// The file has a later format, and is not known to be damaged. The engine stops, and repairs nothing.
    #[error("it has format {0}, which only a later release reads")]
    LaterFormat(u32),
    /// A change since the last snapshot fails its checksum. The store finds this, and does not know in which file it is.
    #[error("a value no longer matches its checksum")]
    RecentValue,
}

impl Damage {
    pub fn new(file: impl Into<String>, offset: usize, problem: Problem) -> Self {
        Self { file: file.into(), offset: offset as u64, problem }
    }
}
