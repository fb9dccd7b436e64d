//! Puts each tensor into the ONNX file, or streams it to the external data beside it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use anyhow::{Result, ensure};
use prost::Message;

use super::proto::{self, DataType, StringStringEntryProto};
use crate::export::{Export, ExportedRows};

const MAX_INLINE_TABLE_BYTES: u64 = 16 << 20;
/// Once the file has this much of tensors, further ones go beside it.
const MAX_INLINE_BYTES: u64 = 1 << 30;
/// Shapes and axes must be in the file, where shape inference can read them.
const ALWAYS_INLINE_BYTES: u64 = 1 << 10;
/// Protocol buffers allow no more.
const MAX_FILE_BYTES: usize = i32::MAX as usize;
/// So that a runtime can map each tensor into memory, on any system.
const ALIGNMENT: u64 = 1 << 16;

/// A table's tensor.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::export) enum TableTensor {
    Ids(ExportedRows),
    /// With a last row of zeros.
    Weights(ExportedRows),
}

/// A graph whose tables are yet to be read.
pub struct OnnxModel {
    pub(super) model: proto::ModelProto,
    /// By the tensor's name.
    pub(super) streamed: BTreeMap<String, TableTensor>,
}

impl OnnxModel {
    /// Reads the tables. Large tensors go to `beside`.
    pub fn place_tensors(&mut self, export: &Export, beside: &mut dyn Write) -> Result<()> {
        let Self { model, streamed } = self;
        let (mut inline, mut external) = (0, 0_u64);
        for tensor in model
            .graph
            .iter_mut()
            .flat_map(|graph| &mut graph.initializer)
        {
            let source = streamed.get(&tensor.name);
            let held = std::mem::take(&mut tensor.raw_data);
            let is_float = tensor.data_type() == DataType::Float;
            let element_bytes = if is_float { 4 } else { 8 };
            let bytes = match source {
                Some(_) => tensor.dims.iter().product::<i64>() as u64 * element_bytes,
                None => held.len() as u64,
            };
            let write = |out: &mut dyn Write| match source {
                None => Ok(out.write_all(&held)?),
                Some(&TableTensor::Ids(rows)) => export.write_ids(rows, out),
                Some(&TableTensor::Weights(rows)) => {
                    export.write_rows(rows, out)?;
                    write_zeros(bytes / (rows.count + 1), out)
                }
            };
            let is_large_table = source.is_some() && bytes > MAX_INLINE_TABLE_BYTES;
            if bytes <= ALWAYS_INLINE_BYTES
                || (!is_large_table && inline + bytes <= MAX_INLINE_BYTES)
            {
                write(&mut tensor.raw_data)?;
                inline += bytes;
                continue;
            }
            let offset = external.next_multiple_of(ALIGNMENT);
            write_zeros(offset - external, beside)?;
            write(beside)?;
            external = offset + bytes;
            let place = [
                ("offset", offset.to_string()),
                ("length", bytes.to_string()),
            ];
            tensor.external_data = place
                .map(|(key, value)| StringStringEntryProto {
                    key: key.into(),
                    value,
                })
                .into();
            tensor.data_location = 1;
        }
        Ok(())
    }

    /// The ONNX file, which knows the one beside it as `location`.
    pub fn encode(self, location: &str) -> Result<Vec<u8>> {
        let mut model = self.model;
        let tensors = model
            .graph
            .iter_mut()
            .flat_map(|graph| &mut graph.initializer);
        for tensor in tensors.filter(|tensor| !tensor.external_data.is_empty()) {
            let (key, value) = ("location".into(), location.into());
            tensor
                .external_data
                .push(StringStringEntryProto { key, value });
        }
        let bytes = model.encoded_len();
        ensure!(
            bytes <= MAX_FILE_BYTES,
            "the graph takes {bytes} bytes, but an ONNX file holds at most {MAX_FILE_BYTES}; hash the features with the largest vocabularies"
        );
        Ok(model.encode_to_vec())
    }
}

fn write_zeros(bytes: u64, out: &mut dyn Write) -> Result<()> {
    io::copy(&mut io::repeat(0).take(bytes), out)?;
    Ok(())
}
