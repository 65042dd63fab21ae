//! Turns a sector that cannot be read into damage that checksums find.
//!
//! Reading such a sector through a mapping raises SIGBUS, and the read cannot be made to fail. Nor may it be given other
//! bytes, since their checksum may have been verified already. So the handler leaves a mark in the data folder, and the
//! process starts again. A folder with that mark tries each page of a file before mapping it, and maps a filler in place
//! of those that fail.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, io, ptr};

use memmap2::MmapRaw;
use quorate_log::storage::wal::UNREADABLE_SECTOR;

const MARK: &CStr = c"unreadable";
const MESSAGE: &str =
    "quorate: a part of a data file cannot be read (SIGBUS); the next start looks for it, and repairs it\n";
const PROBE_BYTES: usize = 1 << 20;
const NO_FOLDER: c_int = -1;

/// The descriptors of this process's data folders. A signal handler can take no lock, so the number is fixed.
static FOLDERS: [AtomicI32; 64] = [const { AtomicI32::new(NO_FOLDER) }; 64];
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();
static COMMAND_LINE: OnceLock<CommandLine> = OnceLock::new();

struct CommandLine {
    program: CString,
    /// The addresses of the arguments, which are never freed, and then zero.
    arguments: Vec<usize>,
}

/// Has the process run its own command line again after an unreadable sector. Without this it dies of SIGBUS, and the
/// repair begins at its next start.
pub fn restart_on_unreadable_sector() -> io::Result<()> {
    let program = CString::new(std::env::current_exe()?.into_os_string().into_vec())?;
    let leak = |argument: std::ffi::OsString| Ok(CString::new(argument.into_vec())?.into_raw().expose_provenance());
    let arguments = std::env::args_os().map(leak).chain([Ok(0)]).collect::<io::Result<_>>()?;
    COMMAND_LINE.get_or_init(|| CommandLine { program, arguments });
    Ok(())
}

/// While this exists, SIGBUS leaves a mark in a data folder.
pub(super) struct Watched {
    folder: fs::File,
    /// Whether the folder had the mark, which has been removed. If the sector is hit again, the mark is made again.
    pub was_marked: bool,
}

impl Watched {
    pub fn new(path: &std::path::Path) -> io::Result<Self> {
        PREVIOUS_ACTION.get_or_init(install_handler);
        let folder = fs::File::open(path)?;
        let was_marked = rustix::fs::unlinkat(&folder, MARK, rustix::fs::AtFlags::empty()).is_ok();
        FOLDERS.iter().any(|slot| slot.compare_exchange(NO_FOLDER, folder.as_raw_fd(), SeqCst, SeqCst).is_ok());
        Ok(Self { folder, was_marked })
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        FOLDERS.iter().any(|slot| slot.compare_exchange(self.folder.as_raw_fd(), NO_FOLDER, SeqCst, SeqCst).is_ok());
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to live values, and the handler has the signature
    // that `SA_SIGINFO` calls for.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = handle_bus_error as *const () as usize;
        // Without `SA_NODEFER` the signal would stay blocked in the restarted process.
        action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn handle_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. Every call here is async-signal-safe, and each pointer is to a static or
    // to leaked memory. `arguments` ends with a null pointer, and a `usize` has the layout of one.
    unsafe {
        let mut is_marked = false;
        if (*info).si_code == libc::BUS_ADRERR {
            for folder in FOLDERS.iter().map(|slot| slot.load(SeqCst)).filter(|&folder| folder != NO_FOLDER) {
                let flags = libc::O_CREAT | libc::O_WRONLY | libc::O_CLOEXEC;
                is_marked |= libc::openat(folder, MARK.as_ptr(), flags, 0o600) >= 0;
            }
        }
        // Without a mark, a restart would meet the same sector again and again.
        if is_marked {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            if let Some(CommandLine { program, arguments }) = COMMAND_LINE.get() {
                libc::execv(program.as_ptr(), arguments.as_ptr().cast::<*const c_char>());
            }
        }
        let default = std::mem::zeroed();
        libc::sigaction(signal, PREVIOUS_ACTION.get().unwrap_or(&default), ptr::null_mut());
        // A faulting read raises the signal again by itself when this returns. One that a process sent does not.
        if (*info).si_code <= 0 {
            libc::raise(signal);
        }
    }
}

/// The offsets of the pages that `read` fails on, in a file of `length` bytes.
pub(super) fn find_pages(length: usize, mut read: impl FnMut(&mut [u8], u64) -> io::Result<()>) -> Vec<usize> {
    let (page_bytes, mut buffer) = (rustix::param::page_size(), vec![0; PROBE_BYTES.min(length)]);
    let mut fails = |start: usize, bytes: usize| read(&mut buffer[..bytes.min(length - start)], start as u64).is_err();
    let mut pages = Vec::new();
    for start in (0..length).step_by(PROBE_BYTES) {
        if fails(start, PROBE_BYTES) {
            let end = length.min(start + PROBE_BYTES);
            pages.extend((start..end).step_by(page_bytes).filter(|&page| fails(page, page_bytes)));
        }
    }
    pages
}

/// Maps the filler over those pages of a mapping that nothing has read yet.
pub(super) fn fill_pages(mapping: &mut MmapRaw, pages: &[usize]) -> io::Result<()> {
    let page_bytes = rustix::param::page_size();
    let filler = UNREADABLE_SECTOR.iter().cycle().take(page_bytes);
    for &offset in pages.iter().filter(|&&offset| offset < mapping.len()) {
        // SAFETY: the page is inside the mapping, which is borrowed exclusively and which unmaps it in the end.
        unsafe {
            let (page, protection) = (mapping.as_mut_ptr().add(offset), libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            if libc::mmap(page.cast(), page_bytes, protection, flags, -1, 0) == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            filler.clone().enumerate().for_each(|(at, &byte)| page.add(at).write(byte));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use memmap2::MmapOptions;

    use super::*;

    #[test]
    fn only_the_pages_that_cannot_be_read_are_replaced() {
        let (page, length) = (rustix::param::page_size(), 2 * PROBE_BYTES + 100);
        let bad_bytes = [page + 7, length - 1];
        let pages = find_pages(length, |buffer, offset| {
            let range = offset as usize..offset as usize + buffer.len();
            if bad_bytes.iter().any(|bad| range.contains(bad)) { Err(io::Error::other("EIO")) } else { Ok(()) }
        });
        assert_eq!(pages, [page, 2 * PROBE_BYTES]);

        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![1; length]).unwrap();
        let mut mapping = MmapOptions::new().map_raw_read_only(&file).unwrap();
        fill_pages(&mut mapping, &pages).unwrap();
        // SAFETY: the mapping is that long, and nothing changes the file.
        let bytes = unsafe { std::slice::from_raw_parts(mapping.as_ptr(), length) };
        let is_bad = |at: usize| (page..2 * page).contains(&at) || at >= 2 * PROBE_BYTES;
        let expected = |at: usize| if is_bad(at) { UNREADABLE_SECTOR[at % UNREADABLE_SECTOR.len()] } else { 1 };
        assert!(bytes.iter().enumerate().all(|(at, &byte)| byte == expected(at)));
    }
}
