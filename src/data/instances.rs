//! Encodes the instances of a request, for `serve`. It opens no file, whatever they say.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use serde_json::Value;
use tracing::warn;

use super::batch::Batch;
use super::encode::Encoder;
use super::format::{InstanceParser, ParsedRow, Picture, RawRecord, Room, show};
use super::images::{DecodeOptions, Image};
use super::source::data_of;
use super::survey::Survey;
use crate::job::{FeatureType, Job};

/// Of a batch whose rows are all as long as its longest, as a Python model's lists are padded.
const MAX_PADDED_BYTES: usize = 64 << 20;
/// Stands in the cell of an image that is decoded already.
const DECODED: &[u8] = b"<decoded>";

/// The caller's mistake, in the instance with this index.
#[derive(Debug)]
pub struct BadInstance(pub usize, pub String);

impl fmt::Display for BadInstance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "instance {}: {}", self.0, self.1)
    }
}

impl std::error::Error for BadInstance {}

pub struct InstanceEncoder {
    parser: InstanceParser,
    encoder: Encoder,
    batch_size: usize,
    /// For a job on IDX files: the shape of their images, and how a picture is made one of them.
    idx: Option<(Vec<usize>, DecodeOptions)>,
    /// By feature, how many values its vocabulary has lacked.
    unseen: Vec<AtomicU64>,
}

impl InstanceEncoder {
    pub fn new(job: &Job, survey: &Survey) -> Result<Self> {
        let job = &job.taking_every_image_format();
        let (data, mut features) = (data_of(job)?, job.features.iter());
        let idx = features.find(|it| it.kind == FeatureType::Image && !it.reads_image_files());
        let options = |feature| DecodeOptions {
            rounds_to_8_bits: true,
            ..DecodeOptions::new(data, feature)
        };
        Ok(Self {
            parser: InstanceParser::new(job, survey.new_text_may_have_points())?,
            encoder: Encoder::new(job, survey)?,
            batch_size: job.train.batch_size as usize,
            idx: idx.map(|feature| (survey.image_shape.clone(), options(feature))),
            unseen: job.features.iter().map(|_| AtomicU64::new(0)).collect(),
        })
    }

    /// Also takes what Python writes beyond JSON, as a file may have it.
    pub fn read_json(&self, text: &str) -> serde_json::Result<Value> {
        self.parser.read_json(text)
    }

    /// Hands their batches to `take`, in order. They were read from a text of `text_bytes`.
    pub fn each_batch(
        &self,
        instances: Vec<Value>,
        text_bytes: usize,
        take: &mut dyn FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        let (mut record, mut row) = (RawRecord::default(), ParsedRow::default());
        let (mut encoded, mut images) = (Vec::new(), Vec::new());
        let (count, mut room) = (instances.len(), Room::for_text(text_bytes));
        for (index, instance) in instances.into_iter().enumerate() {
            let take_picture = &mut |picture| self.cell_of(picture, &mut images);
            (self.parser)
                .parse(instance, &mut room, take_picture, &mut record, &mut row)
                .map_err(|problem| BadInstance(index, problem))?;
            self.encoder.encode(&row, &record.bytes, &mut encoded);
            for (feature, text) in self.encoder.unseen(&row, &record.bytes) {
                if self.unseen[feature].fetch_add(1, Relaxed) == 0 {
                    let (name, text) = (&self.encoder.schema.inputs[feature].name, show(text));
                    warn!("{name}: training never saw the value {text}; /metrics counts any more");
                }
            }
            if (index + 1) % self.batch_size == 0 || index + 1 == count {
                self.hand_over(&encoded, &images, take)?;
                encoded.clear();
                images.clear();
            }
        }
        Ok(())
    }

    fn hand_over(
        &self,
        encoded: &[u8],
        images: &[Arc<Image>],
        take: &mut dyn FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        let rows = Vec::from_iter(self.encoder.rows(encoded));
        let longest = rows.iter().map(|row| row.len()).fold(1, usize::max);
        let size = (MAX_PADDED_BYTES / longest).max(1);
        let mut images = images.chunks(size);
        for rows in rows.chunks(size) {
            let images = images.next().unwrap_or_default();
            take(self.encoder.batch_to_predict(rows, Some(images))?)?;
        }
        Ok(())
    }

    fn cell_of(&self, picture: Picture, images: &mut Vec<Arc<Image>>) -> Result<Vec<u8>, String> {
        let decoded = |image: Result<Image>| image.map_err(|error| format!("{error:#}"));
        let Some((shape, options)) = &self.idx else {
            let (Picture::File(bytes), Some(cache)) = (picture, self.encoder.image_cache()) else {
                return Err(
                    r#"it holds a list; send an image file's bytes as {"b64": "..."}"#.into(),
                );
            };
            images.push(decoded(cache.decode_bytes(&bytes))?.into());
            return Ok(DECODED.into());
        };
        let pixels = match picture {
            Picture::Pixels(pixels) => pixels,
            Picture::File(bytes) => decoded(Image::decode(&bytes, shape, options))?
                .bytes()
                .into(),
        };
        match pixels.len() == shape.iter().product::<usize>() {
            true => Ok(pixels),
            false => Err(format!(
                "it has {} bytes of pixels, but the model takes the shape {shape:?}; send that, or an 8-bit photo",
                pixels.len()
            )),
        }
    }

    /// Each feature whose vocabulary has lacked a value, and how many.
    pub fn unseen(&self) -> impl Iterator<Item = (&str, u64)> {
        let names = self.encoder.schema.inputs.iter().map(|it| &*it.name);
        let counts = self.unseen.iter().map(|count| count.load(Relaxed));
        names.zip(counts).filter(|&(_, count)| count > 0)
    }
}
