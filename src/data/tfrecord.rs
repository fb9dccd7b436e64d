//! TFRecord files of `tf.train.Example`, whose keys are the columns.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, ErrorKind, Read};

use anyhow::{Result, bail, ensure};
use prost::Message;

use super::jsonl::Keys;
use super::list::ITEM_MARK;
use super::record::{MAX_RECORD_BYTES, Place, Record, push_float, push_integer};
use super::unpack::Bytes;

/// A length of 8 bytes and its checksum.
const HEADER_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;

#[derive(Message)]
struct Example {
    #[prost(message, optional, tag = "1")]
    features: Option<Features>,
    /// Only a `SequenceExample` has this.
    #[prost(bytes = "bytes", tag = "2")]
    feature_lists: bytes::Bytes,
}

#[derive(Message)]
struct Features {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
}

/// Its value is decoded only if a column wants it.
#[derive(Message)]
struct Entry {
    #[prost(bytes = "bytes", tag = "1")]
    key: bytes::Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    feature: bytes::Bytes,
}

#[derive(Message)]
struct Feature {
    #[prost(message, optional, tag = "1")]
    texts: Option<Texts>,
    #[prost(message, optional, tag = "2")]
    floats: Option<Floats>,
    #[prost(message, optional, tag = "3")]
    integers: Option<Integers>,
}

#[derive(Message)]
struct Texts {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    values: Vec<bytes::Bytes>,
}

#[derive(Message)]
struct Floats {
    #[prost(float, repeated, tag = "1")]
    values: Vec<f32>,
}

#[derive(Message)]
struct Integers {
    #[prost(int64, repeated, tag = "1")]
    values: Vec<i64>,
}

fn is_intact(bytes: &[u8], checksum: &[u8]) -> bool {
    let masked = crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8);
    masked.to_le_bytes() == checksum
}

pub(super) fn starts_a_record(head: &[u8]) -> bool {
    head.len() >= HEADER_BYTES && is_intact(&head[..8], &head[8..HEADER_BYTES])
}

/// Every key in the whole records of `head`, sorted, since writers keep no order.
pub(super) fn keys_in(head: bytes::Bytes) -> Vec<String> {
    let mut reader = ExampleReader::new(
        Box::new(std::io::Cursor::new(head)),
        Keys::default(),
        Place::default(),
    );
    let mut keys = BTreeSet::new();
    while let Ok(Some(entries)) = reader.next_entries() {
        keys.extend(entries.into_iter().flatten().map(|entry| entry.key));
    }
    keys.iter()
        .filter_map(|key| Some(str::from_utf8(key).ok()?.to_owned()))
        .collect()
}

pub(super) struct ExampleReader {
    input: BufReader<Bytes>,
    keys: Keys,
    place: Place,
}

impl ExampleReader {
    pub fn new(input: Bytes, keys: Keys, place: Place) -> Self {
        Self {
            input: BufReader::new(input),
            keys,
            place,
        }
    }

    /// False at the end. An absent key gives an empty field.
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        record.start_typed(self.place, self.keys.len());
        let Some(entries) = self.next_entries()? else {
            return Ok(false);
        };
        record.fault = entries
            .and_then(|entries| self.fill(entries, record).map_err(not_an_example))
            .err();
        record.finish_typed();
        Ok(true)
    }

    /// The inner error spoils one record. After the outer, no other can be found.
    fn next_entries(&mut self) -> Result<Option<Result<Vec<Entry>, String>>> {
        if self.input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (number, mut header) = (self.place.line, [0; HEADER_BYTES]);
        self.read_exact(&mut header)?;
        ensure!(
            starts_a_record(&header),
            "the length of record {number} fails its checksum; copy the file again"
        );
        let length = u64::from_le(bytemuck::pod_read_unaligned(&header[..8])) as usize;
        ensure!(
            length <= MAX_RECORD_BYTES,
            "record {number} is longer than {} MiB; leave out its largest features",
            MAX_RECORD_BYTES >> 20
        );
        let mut bytes = vec![0; length + CHECKSUM_BYTES];
        self.read_exact(&mut bytes)?;
        self.place.offset += (HEADER_BYTES + bytes.len()) as u64;
        self.place.line += 1;
        if !is_intact(&bytes[..length], &bytes[length..]) {
            return Ok(Some(Err(
                "it fails its checksum, so the file is damaged".into()
            )));
        }
        Ok(Some(
            match Example::decode(bytes::Bytes::from(bytes).slice(..length)) {
                Ok(example) if example.feature_lists.is_empty() => {
                    Ok(example.features.unwrap_or_default().entries)
                }
                Ok(_) => Err(
                    "it is a SequenceExample; write its feature lists as features of an Example"
                        .into(),
                ),
                Err(error) => Err(not_an_example(error)),
            },
        ))
    }

    fn read_exact(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.input.read_exact(bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(
                "it is cut short in record {}; copy the file again",
                self.place.line
            ),
            result => Ok(result?),
        }
    }

    fn fill(&self, entries: Vec<Entry>, record: &mut Record) -> Result<(), prost::DecodeError> {
        for Entry { key, feature } in entries {
            let Some(&field) = str::from_utf8(&key).ok().and_then(|key| self.keys.get(key)) else {
                continue;
            };
            let (feature, start) = (Feature::decode(feature)?, record.bytes.len());
            let out = &mut record.bytes;
            let items = join(
                out,
                feature.texts.unwrap_or_default().values,
                |out, text| out.extend_from_slice(text.trim_ascii()),
            ) + join(out, feature.floats.unwrap_or_default().values, push_float)
                + join(
                    out,
                    feature.integers.unwrap_or_default().values,
                    push_integer,
                );
            record.has_lists |= items > 1;
            record.fields[field] = start..record.bytes.len();
        }
        Ok(())
    }
}

/// Returns the number of items.
fn join<T>(out: &mut Vec<u8>, items: Vec<T>, push: impl Fn(&mut Vec<u8>, T)) -> usize {
    let count = items.len();
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(ITEM_MARK));
        push(out, item);
    }
    count
}

fn not_an_example(error: prost::DecodeError) -> String {
    format!("it is not a tf.train.Example ({error})")
}
