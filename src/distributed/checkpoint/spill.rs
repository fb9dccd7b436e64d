//! Bytes that stay in memory while they are few, and then move to a nameless file.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

/// What is gathered for one write, once there is a file.
const WRITE_BYTES: usize = 1 << 20;

pub(super) struct SpillBuffer {
    limit: usize,
    file: Option<File>,
    in_file: u64,
    /// What follows the file's bytes.
    tail: Vec<u8>,
}

impl SpillBuffer {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            file: None,
            in_file: 0,
            tail: Vec::new(),
        }
    }

    pub fn len(&self) -> u64 {
        self.in_file + self.tail.len() as u64
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.tail.extend_from_slice(bytes);
        if self.tail.len() > self.limit {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile().with_context(spill_error)?),
            };
            file.write_all(&self.tail).with_context(spill_error)?;
            self.in_file += self.tail.len() as u64;
            self.limit = self.limit.min(WRITE_BYTES);
            self.tail.clear();
            self.tail.shrink_to(2 * WRITE_BYTES);
        }
        Ok(())
    }

    /// Replaces the contents of `out`.
    pub fn read(&self, range: Range<u64>, out: &mut Vec<u8>) -> Result<()> {
        out.resize(
            self.in_file.min(range.end).saturating_sub(range.start) as usize,
            0,
        );
        if let Some(file) = &self.file {
            file.read_exact_at(out, range.start)
                .with_context(spill_error)?;
        }
        let in_tail = |at: u64| at.saturating_sub(self.in_file) as usize;
        out.extend_from_slice(&self.tail[in_tail(range.start)..in_tail(range.end)]);
        Ok(())
    }

    /// Like [`Self::read`], but copies nothing that is in memory.
    pub fn view<'a>(&'a self, range: Range<u64>, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if self.file.is_none() {
            return Ok(&self.tail[range.start as usize..range.end as usize]);
        }
        self.read(range, buffer)?;
        Ok(buffer)
    }
}

fn spill_error() -> String {
    format!(
        "cannot keep the model's tables in {}; set TMPDIR to a folder with room for twice their checkpoint",
        std::env::temp_dir().display()
    )
}
