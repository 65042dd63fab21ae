//! Quorate against the real programs that it replaces or serves. `just interop` installs them and runs this.

#[path = "../support/mod.rs"]
mod support;

mod differential;
mod etcdctl;
mod gateway;
mod jwt;
mod locks;

use std::env::var_os;
use std::path::PathBuf;

/// Where `scripts/install-peers` puts a program. A missing one fails the test.
fn peer(program: &str) -> PathBuf {
    let set = |name| var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")));
    let folder = set("QUORATE_PEERS").or_else(|| Some(cache()?.join("quorate-peers")));
    let path = folder.expect("set QUORATE_PEERS or HOME").join("bin").join(program);
    assert!(path.is_file(), "{} is missing; `just interop` installs it", path.display());
    path
}
