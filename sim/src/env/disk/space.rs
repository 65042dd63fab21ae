//! The free and the reserved space on a disk's volumes.

use std::io::{self, ErrorKind};

use quorate_log::storage::wal;
use quorate_rt::{Disk, Space, Volume};

use super::contents::{InodeId, parent};
use super::{SimDisk, State};

impl State {
    pub(super) fn free_bytes(&self, volume: Volume) -> u64 {
        let capacity = if volume == Volume::Log { self.condition.log_capacity } else { self.condition.capacity };
        capacity.map_or(Space::PLENTY.free_bytes, |capacity| capacity.saturating_sub(self.contents.used_bytes(volume)))
    }
}

impl SimDisk {
    pub fn volume_of(&self, path: &str) -> Volume {
        if parent(path) == wal::FOLDER && self.has_separate_wal_volume() { Volume::Log } else { Volume::Data }
    }

    pub fn space_on(&self, volume: Volume) -> Space {
        let state = self.state.lock();
        Space { free_bytes: state.free_bytes(volume), reserved_bytes: state.contents.reserved_bytes[volume as usize] }
    }

    /// Takes all free disk space, as another program might.
    pub fn fill_up(&self) {
        let State { contents, condition, times_filled, .. } = &mut *self.state.lock();
        condition.capacity = Some(contents.used_bytes(Volume::Data));
        condition.log_capacity = condition.has_log_volume.then(|| contents.used_bytes(Volume::Log));
        *times_filled += 1;
    }

    pub fn make_unlimited(&self) {
        self.condition(|condition| (condition.capacity, condition.log_capacity) = (None, None));
    }

    pub fn resize_reserve(&self, volume: Volume, bytes: u64) -> io::Result<()> {
        let Space { free_bytes, reserved_bytes } = self.space_on(volume);
        if bytes > reserved_bytes + free_bytes {
            return Err(ErrorKind::StorageFull.into());
        }
        self.state.lock().contents.reserved_bytes[volume as usize] = bytes;
        Ok(())
    }

    /// Fails if the file cannot grow to `end`. A member can see the free disk space, so running out is a valid reason
    /// to stop only if the space was taken during the write, or the member never got a reserve or has used it up.
    pub(super) fn check_space(&self, inode: InodeId, end: usize, times_filled_before: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let file = &state.contents.inodes[inode];
        let (volume, growth) = (file.volume(), end.saturating_sub(file.cached.len()) as u64);
        if growth == 0 || growth <= state.free_bytes(volume) {
            return Ok(());
        }
        let is_filled_by_others = state.times_filled > 0 && state.contents.reserved_bytes[volume as usize] == 0;
        state.condition.failed |= is_filled_by_others || state.times_filled != times_filled_before;
        Err(ErrorKind::StorageFull.into())
    }
}
