//! TFRecord files of `tf.train.Example`, whose keys are the columns.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, ErrorKind, Read};

use anyhow::{Result, bail, ensure};
use prost::Message;

use super::record::{Keys, MAX_RECORD_BYTES, Position, RawRecord};
use super::value::{Datum, append, is_text};
use crate::data::source::{ByteReader, TFRECORD_HEADER_BYTES, is_tfrecord_header, masked_crc};

const CHECKSUM_BYTES: usize = 4;

/// The size of the first record with its frame, if the file is TFRecord.
pub fn first_record_bytes(head: &[u8]) -> Option<u64> {
    let length = head.first_chunk().filter(|_| is_tfrecord_header(head))?;
    let frame = (TFRECORD_HEADER_BYTES + CHECKSUM_BYTES) as u64;
    Some(u64::from_le_bytes(*length).saturating_add(frame))
}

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

/// Every key in the whole records of `head`, sorted, since writers keep no order.
pub fn keys_in(head: bytes::Bytes) -> Vec<String> {
    let head = Box::new(std::io::Cursor::new(head));
    let mut reader = ExampleReader::new(head, Keys::default(), Position::default());
    let mut keys = BTreeSet::new();
    while let Ok(Some(entries)) = reader.next_entries() {
        keys.extend(entries.into_iter().flatten().map(|entry| entry.key));
    }
    keys.iter()
        .filter_map(|key| Some(str::from_utf8(key).ok()?.to_owned()))
        .collect()
}

pub struct ExampleReader {
    input: BufReader<ByteReader>,
    keys: Keys,
    position: Position,
}

impl ExampleReader {
    pub fn new(input: ByteReader, keys: Keys, position: Position) -> Self {
        Self {
            input: BufReader::new(input),
            keys,
            position,
        }
    }

    /// False at the end. An absent key gives a null.
    pub fn read(&mut self, record: &mut RawRecord) -> Result<bool> {
        record.start_typed(self.position, self.keys.len());
        let Some(entries) = self.next_entries()? else {
            return Ok(false);
        };
        record.error = entries
            .and_then(|entries| self.fill(entries, record).map_err(not_an_example))
            .err();
        Ok(true)
    }

    /// The inner error spoils one record. After the outer, no other can be found.
    fn next_entries(&mut self) -> Result<Option<Result<Vec<Entry>, String>>> {
        if self.input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (number, mut header) = (self.position.line, [0; TFRECORD_HEADER_BYTES]);
        self.read_exact(&mut header)?;
        ensure!(
            is_tfrecord_header(&header),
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
        self.position.offset += (TFRECORD_HEADER_BYTES + bytes.len()) as u64;
        self.position.line += 1;
        Ok(Some(decode_entries(bytes.into(), length)))
    }

    fn read_exact(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.input.read_exact(bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(
                "it is cut short in record {}; copy the file again",
                self.position.line
            ),
            result => Ok(result?),
        }
    }

    fn fill(&self, entries: Vec<Entry>, record: &mut RawRecord) -> Result<(), prost::DecodeError> {
        for Entry { key, feature } in entries {
            let Some(&field) = str::from_utf8(&key).ok().and_then(|key| self.keys.get(key)) else {
                continue;
            };
            let (feature, first) = (Feature::decode(feature)?, record.items.len());
            // The format has one type for text and for bytes.
            for bytes in feature.texts.unwrap_or_default().values {
                let item = match is_text(&bytes) {
                    true => record.add_text(field, &bytes),
                    false => Datum::Bytes(append(&mut record.bytes, bytes)),
                };
                record.items.push(item);
            }
            let floats = feature.floats.unwrap_or_default().values;
            let integers = feature.integers.unwrap_or_default().values;
            record.items.extend(floats.into_iter().map(Datum::Single));
            record.items.extend(integers.into_iter().map(Datum::Int));
            record.data[field] = match record.items[first..] {
                [one] => one,
                _ => record.list_from(first),
            };
        }
        Ok(())
    }
}

/// `bytes` are an example of this length, and then its checksum.
fn decode_entries(bytes: bytes::Bytes, length: usize) -> Result<Vec<Entry>, String> {
    if masked_crc(&bytes[..length]) != bytes[length..] {
        return Err("it fails its checksum, so the file is damaged".into());
    }
    let example = Example::decode(bytes.slice(..length)).map_err(not_an_example)?;
    if !example.feature_lists.is_empty() {
        let advice = "write its feature lists as features of an Example";
        return Err(format!("it is a SequenceExample; {advice}"));
    }
    Ok(example.features.unwrap_or_default().entries)
}

fn not_an_example(error: prost::DecodeError) -> String {
    format!("it is not a tf.train.Example ({error})")
}
