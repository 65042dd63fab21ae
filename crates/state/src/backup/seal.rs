//! The trailer that makes a snapshot a backup file. etcdctl wants whole sectors and then their SHA-256, so the snapshot
//! is followed by zeros, by its own length in the last sector's last eight bytes, and by that digest.

use bytes::Bytes;
use sha2::{Digest, Sha256};

pub const SECTOR_BYTES: usize = 512;
pub const DIGEST_BYTES: usize = 32;
const LENGTH_BYTES: usize = 8;

/// Hashes a snapshot piece by piece, and makes the trailer that follows it.
#[derive(Default)]
pub struct BackupTrailer {
    hasher: Sha256,
    length: usize,
}

impl BackupTrailer {
    pub fn update(&mut self, piece: &[u8]) {
        self.hasher.update(piece);
        self.length += piece.len();
    }

    pub fn finish(mut self) -> Bytes {
        let padded = (self.length + LENGTH_BYTES).next_multiple_of(SECTOR_BYTES);
        let mut end = vec![0; padded - self.length - LENGTH_BYTES];
        end.extend((self.length as u64).to_le_bytes());
        self.hasher.update(&end);
        end.extend(self.hasher.finalize());
        end.into()
    }
}

/// Hashes a backup of Quorate or etcd piece by piece, and tells whether it arrived whole.
#[derive(Default)]
pub struct DigestCheck {
    hasher: Sha256,
    length: usize,
    /// The last bytes seen, which are the digest if no more follow.
    held_back: Vec<u8>,
}

impl DigestCheck {
    pub fn update(&mut self, piece: &[u8]) {
        self.length += piece.len();
        self.held_back.extend(piece);
        let content = self.held_back.drain(..self.held_back.len().saturating_sub(DIGEST_BYTES));
        self.hasher.update(content.as_slice());
    }

    pub fn holds(self) -> bool {
        has_backup_length(self.length) && self.hasher.finalize()[..] == self.held_back[..]
    }
}

pub fn has_backup_length(length: usize) -> bool {
    length > SECTOR_BYTES && length % SECTOR_BYTES == DIGEST_BYTES
}

/// The snapshot inside a backup whose digest has been removed, without the padding and the length.
pub fn snapshot_in(sectors: &Bytes) -> Option<Bytes> {
    let (padded, length) = sectors.split_last_chunk::<LENGTH_BYTES>()?;
    padded.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?).map(|snapshot| sectors.slice_ref(snapshot))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_of_any_length_becomes_whole_sectors_and_their_digest() {
        for length in 1..3 * SECTOR_BYTES {
            let (snapshot, mut seal) = (vec![7; length], BackupTrailer::default());
            snapshot.chunks(100).for_each(|piece| seal.update(piece));
            let mut sectors = Bytes::from([&snapshot[..], &seal.finish()].concat());
            let digest = sectors.split_off(sectors.len() - DIGEST_BYTES);
            assert_eq!((sectors.len() % SECTOR_BYTES, &digest[..]), (0, &Sha256::digest(&sectors)[..]));
            assert_eq!(snapshot_in(&sectors), Some(snapshot.into()));
        }
        assert_eq!(snapshot_in(&vec![0xff; SECTOR_BYTES].into()), None);
    }

    #[test]
    fn only_a_whole_backup_passes_the_check_however_it_is_cut_up() {
        let holds = |backup: &[u8], piece_bytes| {
            let mut check = DigestCheck::default();
            backup.chunks(piece_bytes).for_each(|piece| check.update(piece));
            check.holds()
        };
        let (snapshot, mut seal) = ([7; 600], BackupTrailer::default());
        seal.update(&snapshot);
        let mut backup = [&snapshot[..], &seal.finish()].concat();
        assert!((1..100).all(|piece_bytes| holds(&backup, piece_bytes)));
        assert!((0..backup.len()).all(|length| !holds(&backup[..length], 100)));
        backup[3] ^= 1;
        assert!(!holds(&backup, 100));
    }
}
