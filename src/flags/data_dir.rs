//! Chooses the data folder when flags or variables name one beside `--config-file`. Ignoring them could start an empty
//! store.

use std::path::Path;

use quorate_host::disk::staging::is_in_use;

/// The two settings that say where the data is.
pub struct DataDirSettings<'a> {
    pub data_dir: Option<&'a str>,
    pub name: Option<&'a str>,
}

impl DataDirSettings<'_> {
    fn folder(&self) -> Option<String> {
        self.data_dir.map(str::to_owned).or(self.name.map(|name| format!("{name}.etcd")))
    }
}

/// Whether the folder `given` by flags or variables is used despite the file. It is if the file sets no `data-dir`, and
/// the default folder is not in use.
pub fn is_kept(given: &DataDirSettings, file: &DataDirSettings) -> Result<bool, String> {
    let Some(asked) = given.folder() else { return Ok(false) };
    let other = file.folder().unwrap_or_else(|| "default.etcd".to_owned());
    let place = |folder| Path::new(folder).canonicalize().ok();
    if given.data_dir.is_some() && file.data_dir.is_none() && !is_in_use(other.as_ref()) {
        Ok(true)
    } else if is_in_use(asked.as_ref()) && place(&asked) != place(&other) {
        Err(format!(
            "{asked:?} holds a member's data, but --config-file leads to {other:?}; \
             set data-dir in the file, and give no other beside it"
        ))
    } else {
        Ok(false)
    }
}
