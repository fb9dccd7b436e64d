//! Disk space for encoded rows.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};

/// One file without a name, so that the system frees it however the process ends.
#[derive(Default)]
pub struct SpillFile {
    file: OnceLock<File>,
    len: AtomicU64,
}

impl SpillFile {
    pub fn len(&self) -> u64 {
        self.len.load(Relaxed)
    }

    pub fn append(&self, bytes: &[u8]) -> Result<Range<u64>> {
        let start = self.len.fetch_add(bytes.len() as u64, Relaxed);
        (self.file()?.write_all_at(bytes, start)).with_context(Self::error_context)?;
        Ok(start..start + bytes.len() as u64)
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        (self.file()?.read_exact_at(&mut bytes, range.start)).with_context(Self::error_context)?;
        Ok(bytes)
    }

    fn file(&self) -> Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let new = tempfile::tempfile().with_context(Self::error_context)?;
        Ok(self.file.get_or_init(|| new))
    }

    fn error_context() -> String {
        format!(
            "cannot keep unpacked data in {}; point TMPDIR at a disk with room",
            std::env::temp_dir().display()
        )
    }
}
