//! The bytes of one column chunk, fetched in pieces whose bounds every reader agrees on, so that a
//! cache of ranges serves them all.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::file::reader::{ChunkReader, Length};

use crate::storage::Input;

/// A reader holds one for each of its columns.
const PIECE_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct ChunkBytes {
    input: Input,
    chunk: Range<u64>,
    /// The latest piece, and where it starts.
    latest: Arc<Mutex<(u64, Bytes)>>,
}

impl ChunkBytes {
    pub fn new(input: &Input, chunk: Range<u64>) -> Self {
        Self {
            input: input.clone(),
            chunk,
            latest: Arc::default(),
        }
    }

    /// From `at` to the end of its piece.
    fn rest_of_piece(&self, at: u64) -> io::Result<Bytes> {
        if !self.chunk.contains(&at) {
            return Err(io::Error::other("a page lies outside its column"));
        }
        let start = at - (at - self.chunk.start) % PIECE_BYTES;
        let mut latest = self.latest.lock();
        if latest.0 != start || latest.1.is_empty() {
            *latest = (
                start,
                self.input
                    .read(start..self.chunk.end.min(start + PIECE_BYTES))?,
            );
        }
        Ok(latest.1.slice((at - start) as usize..))
    }
}

impl Length for ChunkBytes {
    fn len(&self) -> u64 {
        self.input.size()
    }
}

impl ChunkReader for ChunkBytes {
    type T = Cursor;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Cursor> {
        Ok(Cursor {
            pieces: self.clone(),
            at: start,
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let piece = self.rest_of_piece(start + bytes.len() as u64)?;
            if bytes.is_empty() && piece.len() >= length {
                return Ok(piece.slice(..length));
            }
            bytes.extend_from_slice(&piece[..piece.len().min(length - bytes.len())]);
        }
        Ok(bytes.into())
    }
}

pub struct Cursor {
    pieces: ChunkBytes,
    at: u64,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = (&self.pieces.rest_of_piece(self.at)?[..]).read(out)?;
        self.at += count as u64;
        Ok(count)
    }
}
