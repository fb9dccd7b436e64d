//! Disk space for encoded rows.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

/// One file without a name, so that the system frees it however the process ends.
#[derive(Default)]
pub(super) struct Scratch {
    file: Option<File>,
    pub len: u64,
}

impl Scratch {
    pub fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile().with_context(Self::trouble)?),
        };
        file.write_all(bytes).with_context(Self::trouble)?;
        self.len += bytes.len() as u64;
        Ok(self.len - bytes.len() as u64..self.len)
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let file = self.file.as_ref().with_context(Self::trouble)?;
        file.read_exact_at(&mut bytes, range.start)
            .with_context(Self::trouble)?;
        Ok(bytes)
    }

    fn trouble() -> String {
        format!(
            "cannot keep unpacked data in {}; point TMPDIR at a disk with room",
            std::env::temp_dir().display()
        )
    }
}
