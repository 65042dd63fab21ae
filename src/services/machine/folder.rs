//! An agent's data folder, which holds the agent's identity.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quorate_state::services::host_key::HostKey;

use super::{create_folder, replace_file};

const IDENTITY: &str = "identity";
const SECRET: &str = "secret";
const DATACENTER: &str = "datacenter";

pub struct AgentFolder {
    pub(super) path: PathBuf,
    pub id: Arc<str>,
    name: String,
    secret: String,
    /// A hash of the folder's inode and the machine's boot id, which no copy of the folder shares: a copy on this
    /// machine has another inode, and one elsewhere another boot id.
    pub(super) location: String,
    _lock: File,
}

impl AgentFolder {
    pub fn open(path: &Path, name: &str) -> io::Result<Self> {
        create_folder(path, 0o711)?;
        let lock = OpenOptions::new().append(true).create(true).mode(0o600).open(path.join("agent.lock"))?;
        lock.try_lock().map_err(|_| io::Error::other("another agent is using it"))?;
        let (path, file) = (path.canonicalize()?, fs::metadata(path)?);
        let read = |file| fs::read_to_string(path.join(file)).unwrap_or_default();
        let id = match read(IDENTITY).split_whitespace().collect::<Vec<_>>()[..] {
            [id, known] if known == name => id.into(),
            [_, known] => {
                let advice = "give that --name, or on a cloned machine an empty --data-dir";
                return Err(io::Error::other(format!("it belongs to the host {known:?}; {advice}")));
            }
            _ => format!("{:016x}", rand::random::<u64>()).into(),
        };
        let secret = Some(read(SECRET)).filter(|secret| !secret.is_empty());
        let secret = secret.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let location =
            blake3::hash(format!("{boot} {} {}", file.dev(), file.ino()).as_bytes()).to_hex()[..16].to_owned();
        Ok(Self { path, id, name: name.to_owned(), secret, location, _lock: lock })
    }

    /// Creates the subfolders and identity files, which ties the folder to this host. It also restores any that were
    /// deleted while the agent runs.
    pub(super) fn create_layout(&self) -> io::Result<()> {
        // Instances that run as other users must be able to traverse `work` to reach their own folders.
        create_folder(&self.path.join("work"), 0o711)?;
        ["runs", "logs"].iter().try_for_each(|part| create_folder(&self.path.join(part), 0o700))?;
        for (file, text) in [(IDENTITY, format!("{} {}\n", self.id, self.name)), (SECRET, self.secret.clone())] {
            let path = self.path.join(file);
            if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
                let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
                file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
            }
        }
        Ok(())
    }

    pub fn key(&self) -> HostKey {
        HostKey::derive(&self.secret, &self.location)
    }

    pub fn last_datacenter(&self) -> Option<String> {
        fs::read_to_string(self.path.join(DATACENTER)).ok()
    }

    pub(super) fn note_datacenter(&self, datacenter: &str) -> io::Result<()> {
        replace_file(&self.path.join(DATACENTER), datacenter)
    }
}
