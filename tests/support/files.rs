//! Looks into data folders, and damages them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Every file under `folder`, by its path from there.
pub fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            files.extend(contents(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// Flips a bit where `marker` first appears in a file with that extension. Returns the file and the offset.
pub fn damage(folder: &Path, extension: &str, marker: &str) -> (PathBuf, usize) {
    for (path, mut bytes) in contents(folder) {
        let found = bytes.windows(marker.len()).position(|window| window == marker.as_bytes());
        if let Some(offset) = found.filter(|_| path.extension().is_some_and(|actual| actual == extension)) {
            bytes[offset] ^= 1;
            fs::write(folder.join(&path), bytes).unwrap();
            return (path, offset);
        }
    }
    panic!("no .{extension} file in {folder:?} holds {marker:?}");
}

/// Copies a data folder, except for the disk space reserve, which holds no data.
pub fn copy(from: &Path, to: &Path) {
    for (path, bytes) in contents(from).into_iter().filter(|(path, _)| !path.ends_with("reserve")) {
        fs::create_dir_all(to.join(&path).parent().unwrap()).unwrap();
        fs::write(to.join(path), bytes).unwrap();
    }
}
