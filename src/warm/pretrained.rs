//! A source that is a safetensors file: PyTorch's, or one of gradwell's exports.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::hub::Hub;
use super::writer::Writer;
use super::{Choice, Design, Offer, table_named, variable_named};
use crate::job::{FeatureType, is_weights_file};
use crate::kernels;
use crate::model::TorchTensor;
use crate::storage::Input;

const LENGTH_BYTES: u64 = 8;
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Tables are read this many values at a time.
const PIECE_VALUES: usize = 1 << 20;

pub struct Pretrained {
    input: Input,
    header: Metadata,
    data_start: u64,
    /// The tensors that hold anything but finite, real numbers.
    unusable: BTreeSet<String>,
}

pub fn cautions(design: &Design) -> Vec<String> {
    let is_surveyed = |kind| matches!(kind, FeatureType::Numeric | FeatureType::Vocabulary);
    let applies = design
        .job
        .features
        .iter()
        .any(|feature| is_surveyed(feature.kind));
    Vec::from_iter(applies.then(|| "vocabularies and scaling come from today's data, not from the file; to keep them, use warm_start.from".into()))
}

fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

impl Pretrained {
    pub fn open(name: &str) -> Result<Self> {
        let path = match is_weights_file(name) {
            true => name.into(),
            false => Hub::new(|name| std::env::var(name).ok())?.weights(name)?,
        };
        let input = Input::open(&path).context("cannot read it")?;
        let first = input.read(0..input.size().min(LENGTH_BYTES))?;
        let length = first[..].try_into().map_or(u64::MAX, u64::from_le_bytes);
        match &first[..] {
            b"version " => bail!("it is a Git LFS pointer; run git lfs pull"),
            [b'P', b'K', 3, 4, ..] if length > MAX_HEADER_BYTES => {
                bail!("it is a PyTorch archive; convert it with safetensors.torch.save_file")
            }
            _ => ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file"),
        }
        let data_start = LENGTH_BYTES + length;
        let header = input
            .read(LENGTH_BYTES..data_start)
            .context("it is cut off")?;
        let header: Metadata = serde_json::from_slice(&header)
            .context("its header is not that of a safetensors file")?;
        let size = data_start.saturating_add(header.data_len() as u64);
        ensure!(
            input.size() >= size,
            "it has {} bytes instead of {size}; copy or download it again",
            input.size()
        );
        let mut file = Self {
            input,
            header,
            data_start,
            unusable: BTreeSet::new(),
        };
        for (name, tensor) in file.header.tensors() {
            let mut is_usable = matches!(
                tensor.dtype,
                Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64
            );
            for piece in pieces(tensor.shape.iter().product(), PIECE_VALUES) {
                is_usable = is_usable && kernels::all_finite(&file.floats(tensor, piece)?);
            }
            if !is_usable {
                file.unusable.insert(name);
            }
        }
        Ok(file)
    }

    fn bytes(&self, tensor: &TensorInfo, values: Range<usize>) -> Result<bytes::Bytes> {
        let place = |value: usize| {
            self.data_start + (tensor.data_offsets.0 + value * tensor.dtype.bitsize() / 8) as u64
        };
        Ok(self.input.read(place(values.start)..place(values.end))?)
    }

    fn floats(&self, tensor: &TensorInfo, values: Range<usize>) -> Result<Vec<f32>> {
        fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| convert(bytes))
                .collect()
        }
        let bytes = self.bytes(tensor, values)?;
        Ok(match tensor.dtype {
            Dtype::F16 => each(&bytes, |bytes| f16::from_le_bytes(bytes).into()),
            Dtype::BF16 => each(&bytes, |bytes| bf16::from_le_bytes(bytes).into()),
            Dtype::F64 => each(&bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            _ => each(&bytes, f32::from_le_bytes),
        })
    }

    /// The first of these names that the file has.
    fn find<'a>(&self, names: [&'a str; 2]) -> Option<(&'a str, &TensorInfo)> {
        names
            .into_iter()
            .find_map(|name| Some((name, self.header.info(name)?)))
    }

    /// An export lists a table's ids, unless its rows are those of 0, 1, 2 and so on.
    fn ids(&self, table: &str) -> Option<&TensorInfo> {
        self.header.info(&format!("{table}:ids"))
    }

    pub fn offer(&self, design: &Design, name: &str) -> Offer {
        let layout = &design.graph.layout;
        let torch = variable_named(layout, name)
            .map(|number| (number, design.graph.torch_tensors().swap_remove(number)));
        let torch_name = torch
            .as_ref()
            .map_or_else(|| format!("{name}.weight"), |(_, torch)| torch.name.clone());
        let Some((found, tensor)) = self.find([&torch_name, name]) else {
            return Offer::Missing;
        };
        // The shape that is needed, and which of its axes counts the outputs.
        let (shape, outputs) = match (torch, table_named(layout, name)) {
            (Some((_, TorchTensor { name, shape, .. })), _) if name == found => (shape, 0),
            (Some((number, _)), _) => (
                layout.variables[number].shape.clone(),
                layout.variables[number].shape.len() - 1,
            ),
            (None, table) => {
                let rows = tensor.shape.first().copied().unwrap_or_default();
                if self
                    .ids(name)
                    .is_some_and(|ids| ids.dtype != Dtype::I64 || ids.shape != [rows])
                {
                    return Offer::Differs(format!("{name}:ids is not one 64-bit id for each row"));
                }
                (
                    vec![rows, table.map_or(0, |table| layout.tables[table].dim)],
                    1,
                )
            }
        };
        match tensor.shape.get(outputs) {
            Some(&count) if count != shape[outputs] => Offer::OtherOutputs(format!(
                "it has {count} outputs there and {} here",
                shape[outputs]
            )),
            _ if tensor.shape != shape => Offer::Differs(format!(
                "{found} has the shape {:?} there and {shape:?} here",
                tensor.shape
            )),
            _ if self.unusable.contains(found) => Offer::Differs(format!(
                "{found} holds {:?} values that are not all finite floats",
                tensor.dtype
            )),
            _ => Offer::Fits,
        }
    }

    pub fn write(&self, choice: &Choice, writer: &mut Writer) -> Result<()> {
        let graph = &choice.design.graph;
        for (number, (variable, torch)) in graph
            .layout
            .variables
            .iter()
            .zip(graph.torch_tensors())
            .enumerate()
        {
            match self
                .find([&torch.name, &variable.name])
                .filter(|_| choice.taken.contains(&variable.name))
            {
                Some((found, tensor)) => {
                    let values = self.floats(tensor, 0..variable.len())?;
                    writer.variable(
                        number,
                        if found == torch.name {
                            torch.import(&values)
                        } else {
                            values
                        },
                    )?;
                }
                None => writer.fresh_variable(number)?,
            }
        }
        for (number, table) in graph
            .layout
            .tables
            .iter()
            .enumerate()
            .filter(|(_, table)| choice.taken.contains(&table.name))
        {
            let Some((_, tensor)) = self.find([&format!("{}.weight", table.name), &table.name])
            else {
                continue;
            };
            for rows in pieces(tensor.shape[0], PIECE_VALUES.div_ceil(table.dim)) {
                let weights = self.floats(tensor, rows.start * table.dim..rows.end * table.dim)?;
                let ids: Vec<u64> = match self.ids(&table.name) {
                    Some(ids) => self
                        .bytes(ids, rows)?
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&id| u64::from_le_bytes(id))
                        .collect(),
                    None => rows.map(|row| row as u64).collect(),
                };
                for (id, row) in ids.into_iter().zip(weights.chunks_exact(table.dim)) {
                    writer.row_unless_seeded(number, id, row)?;
                }
            }
        }
        Ok(())
    }
}
