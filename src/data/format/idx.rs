//! IDX images, as MNIST has them, with the labels in a second file.

use std::io::{BufReader, ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::record::{MAX_RECORD_BYTES, Position, RawRecord};
use crate::data::source::{ByteReader, decompress, idx_labels_path, open_file};
use crate::job::saturating_len;

const BUFFER_BYTES: usize = 128 << 10;
const UNSIGNED_BYTES: u8 = 0x08;

/// One IDX file, after its header.
struct IdxFile {
    input: BufReader<ByteReader>,
    /// The number of items, and then the shape of one.
    sides: Vec<usize>,
}

impl IdxFile {
    fn open(path: &Path) -> Result<Self> {
        let mut input =
            BufReader::with_capacity(BUFFER_BYTES, decompress(&open_file(path)?)?.bytes);
        let mut word = || {
            let mut word = [0; 4];
            read_exact(&mut input, &mut word).map(|()| word)
        };
        let [0, 0, kind, rank @ 1..=4] = word()? else {
            bail!(
                "it is not an IDX file, which an image feature without a shape reads; for image files, give it a shape"
            );
        };
        ensure!(
            kind == UNSIGNED_BYTES,
            "its values have the IDX type {kind:#04x}; convert them to unsigned bytes (0x08)"
        );
        let sides = (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize));
        let sides = sides.collect::<Result<_>>()?;
        Ok(Self { input, sides })
    }

    /// Reading to the end also makes gzip check its checksum.
    fn finish(&mut self) -> Result<()> {
        ensure!(
            self.input.read(&mut [0])? == 0,
            "it goes on after the {} items that its header announces; copy the file again",
            self.sides[0]
        );
        Ok(())
    }
}

fn read_exact(input: &mut impl Read, buffer: &mut [u8]) -> Result<()> {
    match input.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            bail!("it is cut short; copy the file again")
        }
        result => Ok(result?),
    }
}

/// Yields records of two fields, the pixels and the label as text, or of the pixels alone.
pub struct IdxReader {
    images: IdxFile,
    labels: Option<(IdxFile, String)>,
    /// Of one image, channels last.
    pub shape: Vec<usize>,
    done: usize,
}

impl IdxReader {
    pub fn open(path: &Path, with_labels: bool) -> Result<Self> {
        let images = IdxFile::open(path)?;
        let mut shape = images.sides[1..].to_vec();
        ensure!(
            !shape.is_empty(),
            "it holds labels; name the images file instead"
        );
        if shape.len() == 2 {
            shape.push(1);
        }
        let pixels = saturating_len(&shape);
        ensure!(
            (1..=MAX_RECORD_BYTES).contains(&pixels),
            "its images have the shape {shape:?}; an image may have 1 to {MAX_RECORD_BYTES} values"
        );
        let mut labels = None;
        if with_labels {
            let path = idx_labels_path(path)?;
            let name = path.file_name().unwrap_or_default().display();
            let name = format!("its labels file {name}");
            let array = IdxFile::open(&path).with_context(|| name.clone())?;
            ensure!(
                array.sides == images.sides[..1],
                "it has {} images, but {name} has the shape {:?}; give one label for each image",
                images.sides[0],
                array.sides
            );
            labels = Some((array, name));
        }
        Ok(Self {
            images,
            labels,
            shape,
            done: 0,
        })
    }

    pub fn read(&mut self, record: &mut RawRecord) -> Result<bool> {
        if self.done == self.images.sides[0] {
            self.images.finish()?;
            if let Some((labels, name)) = &mut self.labels {
                labels.finish().with_context(|| name.clone())?;
            }
            return Ok(false);
        }
        let pixels = self.shape.iter().product();
        record.position = Position {
            offset: (self.done * pixels) as u64,
            line: self.done as u64 + 1,
        };
        self.done += 1;
        record.bytes.resize(pixels, 0);
        read_exact(&mut self.images.input, &mut record.bytes)?;
        record.fields.clear();
        record.fields.push(0..pixels);
        if let Some((labels, name)) = &mut self.labels {
            let mut label = [0];
            read_exact(&mut labels.input, &mut label).with_context(|| name.clone())?;
            record
                .bytes
                .extend(itoa::Buffer::new().format(label[0]).bytes());
            record.fields.push(pixels..record.bytes.len());
        }
        Ok(true)
    }
}
