//! The lines of a format that has one row on each.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};

use super::record::{MAX_RECORD_BYTES, Position};
use crate::data::source::ByteReader;

pub struct Lines {
    input: BufReader<ByteReader>,
    position: Position,
    line: Vec<u8>,
}

impl Lines {
    pub fn new(input: ByteReader, position: Position) -> Self {
        Self {
            input: BufReader::new(input),
            position,
            line: Vec::new(),
        }
    }

    /// The next line that is not blank, and where it starts.
    pub fn next(&mut self) -> Result<Option<(Position, &[u8])>> {
        loop {
            self.line.clear();
            let mut input = (&mut self.input).take(MAX_RECORD_BYTES as u64 + 1);
            let (length, position) = (input.read_until(b'\n', &mut self.line)?, self.position);
            ensure!(
                length <= MAX_RECORD_BYTES,
                "line {} is longer than {} MiB; put each row on a line of its own",
                position.line,
                MAX_RECORD_BYTES >> 20
            );
            self.position.offset += length as u64;
            self.position.line += 1;
            if length == 0 {
                return Ok(None);
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some((position, &self.line)));
            }
        }
    }
}
