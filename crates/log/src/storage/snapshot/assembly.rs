//! Puts a snapshot together from the intact blocks of several members' copies.

use bytes::Bytes;
use prost::Message;

use super::{BLOCK_HEADER_BYTES, PREAMBLE_BYTES, TRAILER_BYTES, first_block, preamble};
use crate::proto::raft::SnapshotFooter;

/// Copies the intact blocks of `file` from `offset` on, up to the one that reaches `bytes_max`.
pub fn intact_blocks(file: &[u8], offset: usize, bytes_max: usize) -> Bytes {
    let mut blocks = Vec::new();
    while blocks.len() < bytes_max
        && let at = offset.saturating_add(blocks.len())
        && let Some(block) = file.get(at..).and_then(|rest| first_block(rest, at))
    {
        blocks.extend_from_slice(block);
    }
    blocks.into()
}

/// Checks the blocks of a snapshot of known length as they come, in order. The caller stores them.
pub struct Assembly {
    length: usize,
    offset: usize,
    digest: Box<blake3::Hasher>,
    footer: Option<(usize, SnapshotFooter)>,
}

impl Assembly {
    pub fn new(length: usize) -> Self {
        Self { length, offset: PREAMBLE_BYTES, digest: Box::default(), footer: None }
    }

    /// The offset of the next block, or `None` once the last has come.
    pub fn wanted(&self) -> Option<usize> {
        (self.offset + TRAILER_BYTES < self.length).then_some(self.offset)
    }

    /// Takes the blocks that `bytes` begin with, as far as they are intact and wanted, and returns them.
    pub fn accept(&mut self, bytes: &Bytes) -> Bytes {
        let start = self.offset;
        while let Some(offset) = self.wanted()
            && let Some(block) = first_block(&bytes[offset - start..], offset)
        {
            let (header, payload) = block.split_at(BLOCK_HEADER_BYTES);
            self.offset += block.len();
            if self.offset + TRAILER_BYTES == self.length {
                self.footer = SnapshotFooter::decode(payload).ok().map(|footer| (offset, footer));
            } else {
                self.digest.update(header);
            }
        }
        bytes.slice(..self.offset - start)
    }

    /// The bytes around the blocks, each with its offset. Returns `None` unless the blocks are known to be of one file:
    /// its digest shows that, or else they all came `from_one_file`.
    pub fn finish(self, from_one_file: bool) -> Option<[(usize, Bytes); 2]> {
        let (footer_offset, footer) = self.footer?;
        let is_whole =
            if footer.digest.is_empty() { from_one_file } else { self.digest.finalize() == footer.digest[..] };
        let trailer = Bytes::copy_from_slice(&(footer_offset as u64).to_le_bytes());
        is_whole.then(|| [(0, preamble(footer.format.max(1)).into()), (self.offset, trailer)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::raft::{SnapshotMeta, StatePiece};
    use crate::storage::snapshot::SnapshotWriter;

    fn snapshot(format: u32, pieces: [&'static str; 3]) -> Vec<u8> {
        let mut writer = SnapshotWriter::new(format);
        pieces.into_iter().for_each(|piece| writer.index_block(&StatePiece { bytes: piece.into() }));
        writer.finish(SnapshotMeta::default());
        writer.take().into()
    }

    fn flipped(mut file: Vec<u8>, offset: usize) -> Vec<u8> {
        file[offset] ^= 4;
        file
    }

    /// Takes each block from the first of `copies` that has it intact.
    fn assemble(copies: &[Vec<u8>]) -> Option<Vec<u8>> {
        let (mut assembly, mut file) = (Assembly::new(copies[0].len()), vec![0; copies[0].len()]);
        while let Some(offset) = assembly.wanted() {
            let mut offers = copies.iter().map(|copy| assembly.accept(&intact_blocks(copy, offset, 1)));
            let blocks = offers.find(|blocks| !blocks.is_empty())?;
            file[offset..][..blocks.len()].copy_from_slice(&blocks);
        }
        for (offset, bytes) in assembly.finish(copies.len() == 1)? {
            file[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        Some(file)
    }

    #[test]
    fn two_copies_make_a_whole_unless_both_lack_the_same_block() {
        let sound = snapshot(2, ["one", "two", "six"]);
        let first_block = PREAMBLE_BYTES..PREAMBLE_BYTES + BLOCK_HEADER_BYTES + 5;
        for offset in 0..sound.len() {
            let copies = [flipped(sound.clone(), offset), flipped(sound.clone(), first_block.end - 1)];
            assert_eq!(assemble(&copies), (!first_block.contains(&offset)).then(|| sound.clone()), "at {offset}");
        }
    }

    #[test]
    fn blocks_of_different_files_are_never_mixed() {
        for format in [1, 2] {
            let (own, other) = (snapshot(format, ["one", "two", "six"]), snapshot(format, ["ten", "two", "one"]));
            assert_eq!(assemble(&[flipped(own, PREAMBLE_BYTES), other.clone()]), None);
            assert_eq!(assemble(std::slice::from_ref(&other)), Some(other));
        }
    }
}
