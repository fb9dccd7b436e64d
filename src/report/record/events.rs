//! TensorBoard's event files: one for each leader, named so that they sort in the leaders' order.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use prost::Message;

use super::histograms::Histogram;
use crate::data::masked_crc;
use crate::report::history::MetricRecord;

pub const PREFIX: &str = "events.out.tfevents.";
/// From this version on, readers take a session's start as the sign of a rollback.
const FILE_VERSION: &str = "brain.Event:2";
const SESSION_START: i32 = 1;

/// The fields that we use of TensorFlow's `event.proto` and `summary.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histogram: Option<Histogram>,
}

pub struct EventFile {
    path: PathBuf,
    /// With the length of its whole records.
    file: Option<(File, u64)>,
}

impl EventFile {
    /// Touches nothing until `restart`.
    pub fn new(folder: &Path, generation: u64) -> Self {
        let path = folder.join(format!("{PREFIX}{generation:010}.gradwell"));
        Self { path, file: None }
    }

    /// Makes readers forget the steps after `step`, in this file and in earlier ones.
    pub fn restart(&mut self, step: u64, wall_time: f64) -> Result<()> {
        if self.file.is_none() {
            let file = File::options().append(true).create(true).open(&self.path);
            let measured = file.and_then(|file| Ok((file.metadata()?.len(), file)));
            let (length, file) = measured.with_context(|| self.failure())?;
            self.file = Some((file, length));
            self.write(&Event {
                wall_time,
                file_version: Some(FILE_VERSION.into()),
                ..Event::default()
            })?;
        }
        let status = SESSION_START;
        self.write(&Event {
            wall_time,
            step: step + 1,
            session_log: Some(SessionLog { status }),
            ..Event::default()
        })
    }

    pub fn scalars(&mut self, record: &MetricRecord) -> Result<()> {
        let values = record.scalars().map(|(tag, value)| Value {
            tag,
            simple_value: Some(value as f32),
            histogram: None,
        });
        self.summary(record.step, record.time, values.collect())
    }

    pub fn histograms(
        &mut self,
        step: u64,
        time: f64,
        histograms: Vec<(String, Histogram)>,
    ) -> Result<()> {
        let values = histograms.into_iter().map(|(name, histogram)| Value {
            tag: format!("weights/{name}"),
            simple_value: None,
            histogram: Some(histogram),
        });
        self.summary(step, time, values.collect())
    }

    fn summary(&mut self, step: u64, wall_time: f64, values: Vec<Value>) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        self.write(&Event {
            wall_time,
            step,
            summary: Some(Summary { values }),
            ..Event::default()
        })
    }

    fn write(&mut self, event: &Event) -> Result<()> {
        let Some((file, length)) = &mut self.file else {
            return Ok(());
        };
        let written = append_whole(file, length, &framed(&event.encode_to_vec()));
        written.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

/// Readers stop for good at a torn record, so one is taken back.
fn append_whole(file: &mut File, length: &mut u64, framed: &[u8]) -> io::Result<()> {
    if let Err(error) = file.write_all(framed) {
        return file.set_len(*length).and(Err(error));
    }
    *length += framed.len() as u64;
    Ok(())
}

/// A TFRecord: the length, then the data, each followed by its masked checksum.
fn framed(data: &[u8]) -> Vec<u8> {
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked_crc(&length), data, &masked_crc(data)].concat()
}
