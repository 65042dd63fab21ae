//! Stores an instance's output in rotating files, each named by its offset in all that the instance has ever written.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use quorate_state::proto::own::LogPiece;

use super::create_folder;

const FILE_BYTES: u64 = if cfg!(test) { 100 } else { 8 << 20 };
const FILES_KEPT: usize = 4;
const PIECE_BYTES: usize = 64 << 10;

fn path_of(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("{start:020}.log"))
}

fn starts(folder: &Path) -> io::Result<Vec<u64>> {
    let start = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok();
    let mut starts: Vec<u64> = fs::read_dir(folder)?.flatten().filter_map(start).collect();
    starts.sort_unstable();
    Ok(starts)
}

pub struct LogWriter {
    folder: PathBuf,
    file: File,
    start: u64,
    bytes: u64,
    is_at_line_start: bool,
}

impl LogWriter {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Self::at(folder, starts(folder).unwrap_or_default().last().copied().unwrap_or(0))
    }

    fn at(folder: &Path, start: u64) -> io::Result<Self> {
        create_folder(folder, 0o700)?;
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path_of(folder, start))?;
        starts(folder)?.iter().rev().skip(FILES_KEPT).try_for_each(|&old| fs::remove_file(path_of(folder, old)))?;
        Ok(Self { folder: folder.to_owned(), bytes: file.metadata()?.len(), file, start, is_at_line_start: true })
    }
}

impl Write for LogWriter {
    /// Appends to the log, and rotates a full file at the end of a line, or mid-line once it is twice its size.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_deleted = self.file.metadata()?.nlink() == 0;
        if is_deleted || self.bytes >= FILE_BYTES * if self.is_at_line_start { 1 } else { 2 } {
            *self = Self::at(&self.folder, self.start + self.bytes)?;
        }
        let line_end = bytes.iter().position(|&byte| byte == b'\n').filter(|_| self.bytes >= FILE_BYTES);
        let written = self.file.write(&bytes[..line_end.map_or(bytes.len(), |end| end + 1)])?;
        (self.bytes, self.is_at_line_start) = (self.bytes + written as u64, bytes[..written].ends_with(b"\n"));
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a piece from offset `from`, or from the oldest byte kept. A full piece ends at a line break, if it has one.
pub fn read(folder: &Path, from: u64) -> io::Result<LogPiece> {
    let starts = starts(folder)?;
    let at = starts.partition_point(|&start| start <= from).saturating_sub(1);
    let start = *starts.get(at).ok_or(io::ErrorKind::NotFound)?;
    let (from, mut bytes) = (from.max(start), vec![0; PIECE_BYTES]);
    let read = File::open(path_of(folder, start))?.read_at(&mut bytes, from - start)?;
    let line_end = bytes.iter().rposition(|&byte| byte == b'\n').filter(|_| read == PIECE_BYTES);
    bytes.truncate(line_end.map_or(read, |end| end + 1));
    let (end, has_more) = (from + bytes.len() as u64, read == PIECE_BYTES || at + 1 < starts.len());
    Ok(LogPiece { bytes: bytes.into(), end, has_more, host: String::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_files_go_and_a_reader_gets_the_rest_in_whole_lines_across_runs() {
        let folder = tempfile::tempdir().unwrap();
        let all: String = (0..200).map(|number| format!("line {number}\n")).collect();
        for run in <[&[u8]; 2]>::from(all.as_bytes().split_at(all.find("line 190").unwrap())) {
            let mut log = LogWriter::open(folder.path()).unwrap();
            run.chunks(13).for_each(|chunk| log.write_all(chunk).unwrap());
        }
        let (mut kept, mut piece) = (Vec::new(), LogPiece { has_more: true, ..LogPiece::default() });
        while piece.has_more {
            piece = read(folder.path(), piece.end).unwrap();
            assert!(piece.bytes.starts_with(b"line "));
            kept.extend(&piece.bytes);
        }
        assert!(all.as_bytes().ends_with(&kept) && (300..500).contains(&kept.len()), "{}", kept.len());
        assert_eq!((starts(folder.path()).unwrap().len(), piece.end), (FILES_KEPT, all.len() as u64));
    }
}
