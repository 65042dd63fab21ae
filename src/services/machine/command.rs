//! A spec's command with its user, folder and environment. No shell is involved.

use std::ffi::{CStr, CString, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use quorate_state::services::supervision::launch::Launch;
use serde::{Deserialize, Serialize};

use super::create_folder;

/// The only variables that commands inherit. The rest of an agent's environment may hold its password.
const INHERITED: [&str; 7] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR"];

pub fn inherited() -> impl Iterator<Item = (&'static str, OsString)> {
    INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)))
}

#[derive(Serialize, Deserialize)]
pub struct CommandSpec {
    pub launch: Launch,
    pub user: Option<String>,
    /// The working folder that is created and used if the spec names none.
    pub own_folder: PathBuf,
}

impl CommandSpec {
    pub fn command(&self) -> io::Result<Command> {
        let (program, arguments) = self.launch.words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let (mut command, user) = (Command::new(program), self.user.as_deref().map(User::find).transpose()?);
        command.args(arguments).env_clear().envs(inherited()).stdin(Stdio::null());
        if let Some(User { uid, gid, name, home }) = &user {
            command.uid(*uid).gid(*gid).env("USER", name).env("HOME", home);
        }
        let folder = self.launch.folder.as_deref().map(Path::new);
        match folder {
            Some(folder) if !folder.is_dir() => return Err(io::Error::other(format!("there is no folder {folder:?}"))),
            Some(_) => {}
            None => {
                self.own_folder.parent().iter().try_for_each(|parent| create_folder(parent, 0o711))?;
                create_folder(&self.own_folder, 0o700)?;
                user.iter()
                    .try_for_each(|user| std::os::unix::fs::chown(&self.own_folder, Some(user.uid), Some(user.gid)))?;
            }
        }
        command.envs(&self.launch.variables).current_dir(folder.unwrap_or(&self.own_folder));
        Ok(command)
    }
}

struct User {
    uid: u32,
    gid: u32,
    name: OsString,
    home: OsString,
}

impl User {
    /// Looks up a user by name or by numeric id. A numeric id needs no account.
    fn find(text: &str) -> io::Result<Self> {
        let (name, number) = (CString::new(text)?, text.parse::<u32>().ok());
        let (mut entry, mut texts) = (std::mem::MaybeUninit::<libc::passwd>::uninit(), vec![0; 16 << 10]);
        let mut found = std::ptr::null_mut();
        // SAFETY: all pointers are to live values, and the length is the buffer's. If the call sets `found`, it has
        // filled in `entry`, whose strings end in zeros and lie in `texts`.
        let known = unsafe {
            match number {
                Some(uid) => libc::getpwuid_r(uid, entry.as_mut_ptr(), texts.as_mut_ptr(), texts.len(), &mut found),
                None => {
                    libc::getpwnam_r(name.as_ptr(), entry.as_mut_ptr(), texts.as_mut_ptr(), texts.len(), &mut found)
                }
            };
            let owned = |text| OsString::from_vec(CStr::from_ptr(text).to_bytes().to_vec());
            found.as_ref().map(|entry| Self {
                uid: entry.pw_uid,
                gid: entry.pw_gid,
                name: owned(entry.pw_name),
                home: owned(entry.pw_dir),
            })
        };
        let unlisted = number.map(|id| Self { uid: id, gid: id, name: text.into(), home: "/".into() });
        known.or(unlisted).ok_or_else(|| io::Error::other(format!("there is no user {text:?}")))
    }
}
