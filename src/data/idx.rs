//! IDX images, as MNIST has them, with the labels in a second file.

use std::io::{BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::files;
use super::record::{MAX_RECORD_BYTES, Place, Record};
use super::unpack::{self, Bytes};
use crate::job::{FeatureType, Job};

const BUFFER_BYTES: usize = 128 << 10;
const UNSIGNED_BYTES: u8 = 0x08;

pub(super) fn applies(job: &Job) -> bool {
    job.features
        .iter()
        .any(|f| f.kind == FeatureType::Image && !f.reads_picture_files())
}

pub(super) fn is_labels_file(path: &Path) -> bool {
    file_name(path).contains("labels")
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

fn labels_beside(images: &Path) -> Result<PathBuf> {
    let name = file_name(images);
    ensure!(
        name.contains("images"),
        "its labels are found by its name, which must contain \"images\", as in train-images-idx3-ubyte with train-labels-idx1-ubyte"
    );
    let name = name.replace("images", "labels");
    let name = name.replace("idx3", "idx1").replace("idx4", "idx1");
    let other_packing = match name.strip_suffix(".gz") {
        Some(plain) => plain.to_owned(),
        None => format!("{name}.gz"),
    };
    let paths = [&name, &other_packing].map(|name| images.with_file_name(name));
    let found = paths.into_iter().find(|path| files::size(path).is_ok());
    found.with_context(|| format!("its labels file {name} is missing; put it in the same folder"))
}

/// One IDX file, after its header.
struct Array {
    input: BufReader<Bytes>,
    /// The number of items, and then the shape of one.
    sides: Vec<usize>,
}

impl Array {
    fn open(path: &Path) -> Result<Self> {
        let mut input =
            BufReader::with_capacity(BUFFER_BYTES, unpack::binary(&files::open(path)?)?.bytes);
        let mut word = || {
            let mut word = [0; 4];
            read_exact(&mut input, &mut word).map(|()| word)
        };
        let [0, 0, kind, rank @ 1..=4] = word()? else {
            bail!(
                "it is not an IDX file, which an image feature without a shape reads; for picture files, give it a shape"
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
pub(super) struct IdxReader {
    images: Array,
    labels: Option<(Array, String)>,
    /// Of one image, channels last.
    pub shape: Vec<usize>,
    done: usize,
}

impl IdxReader {
    pub fn open(path: &Path, with_labels: bool) -> Result<Self> {
        let images = Array::open(path)?;
        let mut shape = images.sides[1..].to_vec();
        ensure!(
            !shape.is_empty(),
            "it holds labels; name the images file instead"
        );
        if shape.len() == 2 {
            shape.push(1);
        }
        let pixels = shape
            .iter()
            .fold(1, |len: usize, &side| len.saturating_mul(side));
        ensure!(
            (1..=MAX_RECORD_BYTES).contains(&pixels),
            "its images have the shape {shape:?}; an image may have 1 to {MAX_RECORD_BYTES} values"
        );
        let mut labels = None;
        if with_labels {
            let path = labels_beside(path)?;
            let name = format!("its labels file {}", file_name(&path));
            let array = Array::open(&path).with_context(|| name.clone())?;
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

    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        if self.done == self.images.sides[0] {
            self.images.finish()?;
            if let Some((labels, name)) = &mut self.labels {
                labels.finish().with_context(|| name.clone())?;
            }
            return Ok(false);
        }
        let pixels = self.shape.iter().product();
        record.place = Place {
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
