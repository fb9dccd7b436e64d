//! A file to read, on a disk or on S3.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::is_remote;
use super::s3::Object;

/// A remote stream's pieces double in size, so that a short read fetches little and a long one
/// makes few requests. Streams from one place ask for the same ranges, which the cache then has.
const FIRST_PIECE: u64 = 64 << 10;
const LARGEST_PIECE: u64 = 8 << 20;

/// Clones share the open file, and any number of threads may read it.
#[derive(Clone)]
pub struct Input {
    source: Source,
    size: u64,
}

#[derive(Clone)]
enum Source {
    Local(Arc<File>),
    Remote(Arc<Object>),
}

impl Input {
    /// Errors do not repeat the path. A missing file is `NotFound`, and so is a remote folder.
    pub fn open(path: &Path) -> io::Result<Self> {
        if is_remote(path) {
            let object = Object::open(path)?;
            return Ok(Self {
                size: object.size,
                source: Source::Remote(object),
            });
        }
        let file = File::open(path)?;
        let found = file.metadata()?;
        if found.is_dir() {
            return Err(ErrorKind::IsADirectory.into());
        }
        Ok(Self {
            size: found.len(),
            source: Source::Local(Arc::new(file)),
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Exactly these bytes; a range beyond the end is `UnexpectedEof`.
    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.start > range.end || range.end > self.size {
            let message = format!("bytes {range:?} are wanted, but the file has {}", self.size);
            return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
        }
        match &self.source {
            Source::Remote(object) => object.read(range),
            Source::Local(file) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start)?;
                Ok(bytes.into())
            }
        }
    }

    /// The bytes from this place on. A local stream has no buffer.
    pub fn stream(&self, from: u64) -> impl Read + Send + Sync + use<> {
        Stream {
            source: self.source.clone(),
            next: from,
            piece: Bytes::new(),
            piece_size: FIRST_PIECE,
        }
    }
}

struct Stream {
    source: Source,
    next: u64,
    piece: Bytes,
    piece_size: u64,
}

impl Read for Stream {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let object = match &self.source {
            Source::Remote(object) => object,
            Source::Local(file) => {
                return file
                    .read_at(out, self.next)
                    .inspect(|&count| self.next += count as u64);
            }
        };
        if self.piece.is_empty() && self.next < object.size {
            let end = object.size.min(self.next + self.piece_size);
            self.piece = object.read(self.next..end)?;
            (self.next, self.piece_size) = (end, LARGEST_PIECE.min(2 * self.piece_size));
        }
        let count = out.len().min(self.piece.len());
        self.piece.copy_to_slice(&mut out[..count]);
        Ok(count)
    }
}
