//! Reads the files of service specs. A member validates their contents.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use quorate::flags::text_of;
use quorate_state::proto::own::SpecFile;

pub fn from_files(paths: &[PathBuf]) -> Result<Vec<SpecFile>, String> {
    let read = |path: &PathBuf| {
        let source = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        let text = text_of(source).map_err(|problem| format!("{path:?}: {problem}"))?;
        Ok(SpecFile { file: path.display().to_string(), text })
    };
    paths.iter().map(read).collect()
}

/// Reads the `.toml` files in a folder and its subfolders. It skips hidden names, which editors and Git use.
pub fn from_folder(folder: &Path, prunes: bool) -> Result<Vec<SpecFile>, String> {
    let is_spec = |path: &Path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
    let (mut folders, mut visited, mut files) = (vec![folder.to_owned()], BTreeSet::new(), Vec::new());
    while let Some(folder) = folders.pop() {
        let unreadable = |error| format!("cannot read the folder {folder:?}: {error}");
        // Symlinks are followed, or their services would be pruned. They can form a cycle, so visit each folder once.
        if !visited.insert(folder.canonicalize().map_err(unreadable)?) {
            continue;
        }
        for entry in fs::read_dir(&folder).map_err(unreadable)? {
            match entry.map_err(unreadable)?.path() {
                path if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) => {}
                // A dangling link may point to a folder of specs on a disk that is not mounted.
                path if prunes && !path.exists() => return Err(format!("{path:?} is a link that leads nowhere")),
                path if path.is_dir() => folders.push(path),
                path => files.extend(is_spec(&path).then_some(path)),
            }
        }
    }
    if prunes && files.is_empty() {
        return Err(format!(
            "{folder:?} has no .toml file, so pruning would remove every service; remove them by name"
        ));
    }
    files.sort();
    from_files(&files)
}
