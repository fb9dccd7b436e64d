//! The lines of a format that has one row on each.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};

use super::record::{MAX_RECORD_BYTES, Place};
use super::unpack::Bytes;

pub(super) struct Lines {
    input: BufReader<Bytes>,
    place: Place,
    line: Vec<u8>,
}

impl Lines {
    pub fn new(input: Bytes, place: Place) -> Self {
        Self {
            input: BufReader::new(input),
            place,
            line: Vec::new(),
        }
    }

    /// The next line that is not blank, and where it starts.
    pub fn next(&mut self) -> Result<Option<(Place, &[u8])>> {
        loop {
            self.line.clear();
            let mut input = (&mut self.input).take(MAX_RECORD_BYTES as u64 + 1);
            let (length, place) = (input.read_until(b'\n', &mut self.line)?, self.place);
            ensure!(
                length <= MAX_RECORD_BYTES,
                "line {} is longer than {} MiB; put each row on a line of its own",
                place.line,
                MAX_RECORD_BYTES >> 20
            );
            self.place.offset += length as u64;
            self.place.line += 1;
            if length == 0 {
                return Ok(None);
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some((place, &self.line)));
            }
        }
    }
}
