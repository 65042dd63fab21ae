//! The whole state in a snapshot: each section's blocks in turn, and then one summary that they share.

use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};

use crate::Store;
use crate::error::StoreError;
use crate::keys::KeysImage;
use crate::proto::store::{IndexBlock, Summary};
use crate::section::{Image, Section, hash_of};
use crate::zookeeper::ZnodesImage;

/// Writes a frozen store, one block at a time.
pub struct ImageWriter {
    /// The images of keys and znodes stay to the end, since the live store then serves values from the finished file.
    keys: KeysImage,
    znodes: ZnodesImage,
    others: Vec<Box<dyn Image>>,
    finished_images: usize,
    /// The summary that the sections add to, or `None` once it has been written.
    summary: Option<Summary>,
}

impl Frozen for ImageWriter {
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        let Some(summary) = &mut self.summary else { return Ok(false) };
        let others = self.others.iter_mut().map(|image| &mut **image as &mut dyn Image);
        // The keys come first, since only they have data blocks.
        let images = [&mut self.keys as &mut dyn Image].into_iter().chain(others);
        match images.chain([&mut self.znodes as &mut dyn Image]).nth(self.finished_images) {
            Some(image) => self.finished_images += usize::from(!image.save_more(out, summary)?),
            None => out.index_block(&IndexBlock { summary: self.summary.take(), ..IndexBlock::default() }),
        }
        Ok(true)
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
        let [_keys, _znodes, others @ ..] = self.sections();
        ImageWriter {
            keys: KeysImage::of(&self.keys),
            znodes: ZnodesImage::of(&self.znodes),
            others: others.map(Section::freeze).into(),
            finished_images: 0,
            summary: Some(Summary::default()),
        }
    }

    pub fn mark(&self) -> FrozenSections {
        let [_keys, znodes, others @ ..] = self.sections();
        let frozen = |section: &dyn Section, image| FrozenSection { since_version: section.since_version(), image };
        let mut sections = Vec::from(others.map(|section| frozen(section, section.freeze())));
        sections.push(frozen(znodes, Box::new(ZnodesImage::of(&self.znodes).without_files())));
        FrozenSections { key_counters: self.keys.hash_of_counters(), sections }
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

    /// Switches to serving values from `file`, to which `image` of this same store has been written. Returns what is no
    /// longer needed, which can be slow to drop.
    pub fn rebase(&mut self, image: ImageWriter, file: SnapshotFile) -> impl Send + use<> {
        (self.keys.rebase(image.keys, file.clone()), self.znodes.rebase(image.znodes, file), image.others)
    }

    pub fn load(file: &SnapshotFile) -> Result<Self, Damage> {
        let (mut store, mut summary) = (Self::default(), None);
        let mut loaders = store.sections_mut().map(|section| section.loader());
        file.read_index_with_offsets(|mut block: IndexBlock, offset| {
            loaders.iter_mut().for_each(|loader| loader.read_block(&mut block, file, offset));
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
