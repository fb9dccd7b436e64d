//! The one file in a zip archive.

use std::io::{self, BufReader, ErrorKind, PipeReader, Read, Seek, SeekFrom};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use zip::{CompressionMethod, ZipArchive};

use crate::storage::Input;

/// How many of an archive's files an error names.
const MAX_LISTED: usize = 3;

pub fn open_archive(input: &Input) -> Result<ZipArchive<impl Read + Seek + Send + use<>>> {
    let file = SeekableInput {
        input: input.clone(),
        position: 0,
        stream: Box::new(input.stream(0)),
    };
    ZipArchive::new(BufReader::new(file))
        .context("it is a zip archive or a workbook that is damaged or cut short; copy it again")
}

pub fn unzip(input: &Input) -> Result<impl Read + Send + use<>> {
    let mut archive = open_archive(input)?;
    let names = archive.file_names_raw().map(String::from_utf8_lossy);
    // macOS adds `.DS_Store` and `__MACOSX/._NAME`.
    let is_data = |name: &str| {
        name.rsplit('/')
            .next()
            .is_some_and(|last| !last.is_empty() && !last.starts_with('.'))
    };
    let files = Vec::from_iter(names.enumerate().filter(|(_, name)| is_data(name)));
    let [(index, _)] = files[..] else {
        let listed = Vec::from_iter(files.iter().take(MAX_LISTED).map(|(_, name)| name));
        bail!(
            "it is a zip archive of {} files, such as {listed:?}, and not of one table; unpack it, or save a spreadsheet as .xlsx or CSV",
            files.len()
        );
    };
    let method = (archive.by_index(index).map(|entry| entry.compression())).ok();
    ensure!(
        matches!(
            method,
            Some(CompressionMethod::Stored | CompressionMethod::Deflated)
        ),
        "it is a zip archive that is damaged, has a password, or uses another method than deflate; unpack it"
    );
    // An entry's reader borrows its archive, so a thread holds both.
    let (bytes, mut sink) = io::pipe()?;
    let copy = move || io::copy(&mut archive.by_index(index)?, &mut sink);
    let thread = Some(thread::Builder::new().spawn(copy)?);
    Ok(Entry { bytes, thread })
}

struct Entry {
    bytes: PipeReader,
    thread: Option<JoinHandle<io::Result<u64>>>,
}

impl Read for Entry {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        if let Some(thread) = self.thread.take_if(|_| count == 0 && !buffer.is_empty()) {
            thread.join().map_err(|_| ErrorKind::InvalidData)??;
        }
        Ok(count)
    }
}

struct SeekableInput {
    input: Input,
    position: u64,
    stream: Box<dyn Read + Send>,
}

impl Read for SeekableInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for SeekableInput {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.input.size().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        self.stream = Box::new(self.input.stream(self.position));
        Ok(self.position)
    }
}
