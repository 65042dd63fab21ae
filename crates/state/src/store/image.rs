//! The whole state in a snapshot: each section's blocks in turn, and then one summary that they share.

use std::collections::VecDeque;

use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};

use crate::Store;
use crate::error::StoreError;
use crate::keys::{Archive, KeysImage, View};
use crate::proto::store::{IndexBlock, Summary};
use crate::section::{Image, hash_of};

/// Writes a frozen store, one block at a time.
pub struct ImageWriter {
    /// The keys' image. It is kept to the end, since the live store then serves values from the finished file.
    keys: KeysImage,
    has_more_keys: bool,
    others: VecDeque<Box<dyn Image>>,
    /// The summary that the sections add to, or `None` once it has been written.
    summary: Option<Summary>,
}

impl Frozen for ImageWriter {
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        let Some(summary) = &mut self.summary else { return Ok(false) };
        if self.has_more_keys {
            self.has_more_keys = self.keys.save_more(out, summary)?;
        } else if let Some(image) = self.others.front_mut() {
            if !image.save_more(out, summary)? {
                self.others.pop_front();
            }
        } else {
            out.index_block(&IndexBlock { summary: self.summary.take(), ..IndexBlock::default() });
        }
        Ok(true)
    }
}

impl ImageWriter {
    /// Returns the archive that lets the live store serve from the finished `file`. It also returns the frozen view,
    /// since that can be slow to drop.
    pub fn into_archive(self, file: SnapshotFile) -> (Archive, View) {
        self.keys.into_archive(file)
    }
}

/// All of the state but the keys' history, frozen at one point of the log for a comparison of members. Members can
/// compare that history at any revision, and holding it would keep its files on the disk.
pub struct FrozenSections {
    key_counters: u32,
    sections: Vec<FrozenSection>,
}

struct FrozenSection {
    since_version: u32,
    image: Box<dyn Image>,
}

impl FrozenSections {
    /// A checksum of the sections that every member of a cluster at `cluster_version` has.
    pub fn hash(self, cluster_version: u32) -> Result<u32, StoreError> {
        let shared = self.sections.into_iter().filter(|section| section.since_version <= cluster_version);
        Ok(hash_of([self.key_counters, hash_all(shared.map(|section| section.image))?]))
    }
}

fn hash_all(images: impl IntoIterator<Item = Box<dyn Image>>) -> Result<u32, StoreError> {
    images.into_iter().map(Image::hash).collect::<Result<Vec<_>, _>>().map(hash_of)
}

impl Store {
    pub fn freeze(&self) -> ImageWriter {
        let (keys, others) =
            (KeysImage::of(&self.keys), self.mark().sections.into_iter().map(|section| section.image).collect());
        ImageWriter { keys, has_more_keys: true, others, summary: Some(Summary::default()) }
    }

    pub fn mark(&self) -> FrozenSections {
        let [_keys, others @ ..] = self.sections();
        let sections =
            others.map(|section| FrozenSection { since_version: section.since_version(), image: section.freeze() });
        FrozenSections { key_counters: self.keys.hash_of_counters(), sections: sections.into() }
    }

    /// A checksum of every section. It reads all of the state.
    pub fn hash(&self) -> Result<u32, StoreError> {
        self.hash_later()()
    }

    /// Freezes every section. The result computes [`hash`](Self::hash) as of now, on any thread.
    pub fn hash_later(&self) -> impl FnOnce() -> Result<u32, StoreError> + Send + use<> {
        let images = self.sections().map(|section| section.freeze());
        || hash_all(images)
    }

    /// Switches to serving values from a snapshot of this same store. Returns the old view, which can be slow to drop.
    pub fn rebase(&mut self, archive: Archive) -> View {
        self.keys.rebase(archive)
    }

    pub fn load(file: &SnapshotFile) -> Result<Self, Damage> {
        let (mut store, mut summary) = (Self::default(), None);
        let mut loaders = store.sections_mut().map(|section| section.loader());
        file.read_index_with_offsets(|mut block: IndexBlock, offset| {
            loaders.iter_mut().for_each(|loader| loader.read_block(&mut block, offset));
            summary = block.summary;
        })?;
        let summary = summary.ok_or_else(|| file.inconsistent())?;
        loaders.into_iter().try_for_each(|loader| loader.finish(&summary, file)).ok_or_else(|| file.inconsistent())?;
        store.keys.attach_to(&mut store.leases);
        Ok(store)
    }
}

#[cfg(test)]
mod tests {
    use quorate_log::versions::PROTOCOL;

    use super::*;
    use crate::proto::store::AlarmRow;

    #[test]
    fn a_section_of_a_later_release_is_compared_only_once_all_members_have_it() {
        let later_release = || {
            let mut frozen = Store::default().mark();
            frozen
                .sections
                .push(FrozenSection { since_version: PROTOCOL + 1, image: Box::new(Vec::<AlarmRow>::new()) });
            frozen
        };
        let own = Store::default().mark().hash(PROTOCOL);
        assert_eq!(later_release().hash(PROTOCOL), own);
        assert_ne!(later_release().hash(PROTOCOL + 1), own);
    }

    #[test]
    fn no_section_needs_a_later_version_than_this_release_has() {
        assert!(Store::default().sections().iter().all(|section| section.since_version() <= PROTOCOL));
    }
}
