//! The changes in a snapshot file. Their rows stay in the file too, and memory holds only where each group of rows is.

use prost::Message;
use prost::encoding::message;
use quorate_log::checksum;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::SnapshotFile;

use super::{Link, StoredChange};
use crate::proto::store::ChangeRow;

/// A look-up verifies a whole group, so larger groups would save memory and cost time.
const ROWS_PER_GROUP: usize = if cfg!(test) { 2 } else { 32 };
/// The field of `IndexBlock` that holds the rows. It comes first in a block.
const CHANGES_FIELD: u32 = 1;

/// The changes in a snapshot file.
pub struct Archive {
    pub(in crate::keys) file: SnapshotFile,
    pub(in crate::keys) rows: RowIndex,
    pub(in crate::keys) last_change: u64,
}

/// Where a snapshot has the rows of its changes. They are in order of number, with gaps where compaction dropped some.
#[derive(Default)]
pub struct RowIndex {
    groups: Vec<Group>,
    len: usize,
}

struct Group {
    first_number: u64,
    offset: u64,
    checksum: u32,
    bytes: u16,
    has_gaps: bool,
}

impl RowIndex {
    pub fn memory_bytes_for(rows: usize) -> usize {
        rows / ROWS_PER_GROUP * size_of::<Group>()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn reserve(&mut self, rows: usize) {
        self.groups.reserve_exact(rows.div_ceil(ROWS_PER_GROUP));
    }

    pub fn shrink_to_fit(&mut self) {
        self.groups.shrink_to_fit();
    }

    /// Adds the rows of the index block whose message begins at `offset`.
    pub fn add_block(&mut self, rows: &[ChangeRow], mut offset: u64) {
        let mut encoded = Vec::new();
        for group in rows.chunks(ROWS_PER_GROUP) {
            encoded.clear();
            message::encode_repeated(CHANGES_FIELD, group, &mut encoded);
            let (first_number, last_number) = (group[0].number, group[group.len() - 1].number);
            let has_gaps = last_number.wrapping_sub(first_number) != group.len() as u64 - 1;
            let (checksum, bytes) = (checksum(&[&encoded]), encoded.len() as u16);
            self.groups.push(Group { first_number, offset, checksum, bytes, has_gaps });
            offset += u64::from(bytes);
        }
        self.len += rows.len();
    }
}

impl Archive {
    pub(super) fn get(&self, number: u64) -> Result<StoredChange<'_>, Damage> {
        let row = self.row(number)?.ok_or_else(|| self.file.inconsistent())?;
        let change = StoredChange::decode(self.file.data_bytes(row.offset)?);
        let change = change.filter(|it| it.mod_revision == row.revision()).ok_or_else(|| self.file.inconsistent())?;
        Ok(StoredChange { previous: row.previous, value_source: Some(self.file.bytes()), ..change })
    }

    pub(super) fn link(&self, number: u64) -> Result<Option<Link>, Damage> {
        Ok(self.row(number)?.map(|row| Link { revision: row.revision(), previous: row.previous }))
    }

    fn row(&self, number: u64) -> Result<Option<ChangeRow>, Damage> {
        let groups = &self.rows.groups;
        let Some(group) = groups[..groups.partition_point(|group| group.first_number <= number)].last() else {
            return Ok(None);
        };
        let mut rest = self.file.verified(group.offset, group.bytes.into(), group.checksum)?;
        // A row is under 128 bytes, so one byte for its field and one for its length come before it.
        let rows = std::iter::from_fn(|| rest.split_off(..2 + usize::from(*rest.get(1)?)).map(|field| &field[2..]));
        let passed = if group.has_gaps { 0 } else { (number - group.first_number) as usize };
        let mut decoded = rows.skip(passed).map_while(|row| ChangeRow::decode(row).ok());
        Ok(decoded.find(|row| row.number >= number).filter(|row| row.number == number))
    }
}
