//! Keeps the member's secret key on disk.

use bytes::Bytes;
use quorate_log::peers::keys::file::COPIES;
use quorate_log::peers::keys::{SecretKey, file};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_rt::{Durability, Runtime};

use super::Storage;
use super::folder::Folder;
use crate::fault::Fault;

/// Reads the secret key, or creates it if the folder has none. Rewrites a copy that is missing or damaged.
pub async fn open_secret_key<R: Runtime>(storage: &Storage) -> Result<SecretKey, Fault> {
    let folder = &Folder(storage.disk.clone());
    let (names, mut sound, mut unsound) = (folder.list("").await?, None, Vec::new());
    let exists = |copy: &str| names.iter().any(|name| name == copy);
    for copy in COPIES {
        match if exists(copy) { file::decode(&folder.open(copy).await?.1) } else { None } {
            Some(key) => sound = Some(key),
            None => unsound.push(copy),
        }
    }
    let key = match (sound, COPIES.into_iter().find(|copy| exists(copy))) {
        (Some(key), _) => key,
        (None, Some(copy)) => return Err(Fault::IdentityLost(Damage::new(copy, 0, Problem::Checksum))),
        (None, None) => SecretKey::from_random(std::array::from_fn(|_| R::random())),
    };
    if unsound.is_empty() {
        // The copies are durable: opening the storage has synced the folder, in case the last process did not.
        return Ok(key);
    }
    let bytes = Bytes::from(file::encode(&key));
    let writes = unsound.into_iter().map(async |copy| {
        let temporary = format!("{copy}.tmp");
        folder.create(&temporary).await?.write(0, bytes.clone(), Durability::Synced).await?;
        folder.rename(&temporary, copy).await
    });
    futures_util::future::try_join_all(writes.collect::<Vec<_>>()).await?;
    folder.sync("").await?;
    Ok(key)
}
