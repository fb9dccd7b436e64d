//! Which files are being written on this machine.

use std::collections::BTreeSet;
use std::fs::read_dir;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// The real paths that a process holds open for writing, as far as `/proc` shows them to this user.
pub fn open_for_writing() -> BTreeSet<PathBuf> {
    let entries = |folder| read_dir(folder).into_iter().flatten().flatten();
    let processes = entries(PathBuf::from("/proc"))
        .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    let descriptors = processes.flat_map(|process| entries(process.path().join("fd")));
    // The link's own permissions give the mode in which its file was opened.
    let writers = descriptors
        .filter(|link| (link.metadata()).is_ok_and(|it| it.permissions().mode() & 0o200 != 0));
    (writers.filter_map(|link| link.path().read_link().ok())).collect()
}
