//! A backup, made piece by piece from a frozen store as its client takes it. It needs no room on the member's disk.

use bytes::Bytes;

use crate::core::backup::{DIGEST_BYTES, Seal};
use crate::core::damage::Damage;
use crate::core::proto::raft::SnapshotMeta;
use crate::core::snapshot::SnapshotWriter;
use crate::core::store::{ImageWriter, Store};

const PIECE_BYTES: usize = 256 << 10;

pub struct Backup {
    /// Until all of it is written.
    image: Option<ImageWriter>,
    writer: SnapshotWriter,
    seal: Seal,
    /// One large value makes more than a piece, and clients limit the size of a message.
    unsent: Bytes,
    digest: Option<Bytes>,
    expected_bytes: u64,
}

impl Backup {
    pub fn of(store: &Store) -> Self {
        let (writer, seal, unsent, digest) = Default::default();
        Self { image: Some(store.freeze()), writer, seal, unsent, digest, expected_bytes: store.size_bytes() }
    }

    /// As from etcd, the digest is a piece of its own.
    pub fn next_piece(&mut self) -> Result<Option<Bytes>, Damage> {
        if self.unsent.is_empty() {
            self.write_more()?;
        }
        if self.unsent.is_empty() {
            return Ok(self.digest.take());
        }
        let piece = self.unsent.split_to(self.unsent.len().min(PIECE_BYTES));
        self.expected_bytes = self.expected_bytes.saturating_sub(piece.len() as u64);
        Ok(Some(piece))
    }

    /// An estimate until the end is near. The digest does not count.
    pub fn remaining_bytes(&self) -> u64 {
        self.image.as_ref().map_or(0, |_| self.expected_bytes.max(1)).max(self.unsent.len() as u64)
    }

    fn write_more(&mut self) -> Result<(), Damage> {
        let Some(image) = &mut self.image else { return Ok(()) };
        let mut more = true;
        while more && self.writer.buffered_bytes() < PIECE_BYTES {
            more = image.write_more(&mut self.writer)?;
        }
        if !more {
            // A restore begins a new log with new members.
            self.writer.finish(SnapshotMeta::default());
        }
        self.unsent = self.writer.take();
        self.seal.update(&self.unsent);
        if !more {
            let mut end = std::mem::take(&mut self.seal).finish();
            self.digest = Some(end.split_off(end.len() - DIGEST_BYTES));
            (self.image, self.unsent) = (None, [&self.unsent[..], &end].concat().into());
        }
        Ok(())
    }
}
