//! A source that is a safetensors file: PyTorch's, or one of gradwell's exports.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::hub::Hub;
use super::writer::Writer;
use super::{JobModel, Match, WarmStartPlan};
use crate::engine::native::TorchTensor;
use crate::job::{FeatureType, is_weights_file};
use crate::kernels;
use crate::model::{TorchVariable, VariableDescription, WeightKind};
use crate::storage::Input;

const LENGTH_BYTES: u64 = 8;
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Tables are read this many values at a time.
const PIECE_VALUES: usize = 1 << 20;

pub struct FileSource {
    input: Input,
    header: Metadata,
    data_start: u64,
    /// The tensors that hold anything but finite, real numbers.
    unusable: BTreeSet<String>,
}

pub fn warnings(model: &JobModel) -> Vec<String> {
    let is_surveyed = |kind| matches!(kind, FeatureType::Numeric | FeatureType::Vocabulary);
    let mut features = model.job.features.iter();
    let applies = features.any(|feature| is_surveyed(feature.kind));
    Vec::from_iter(applies.then(|| "vocabularies and scaling come from today's data, not from the file; to keep them, use warm_start.from".into()))
}

fn each<const N: usize, T>(bytes: &[u8], convert: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(convert).collect()
}

fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

impl FileSource {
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
        let bytes = self.bytes(tensor, values)?;
        Ok(match tensor.dtype {
            Dtype::F16 => each(&bytes, |bytes| f16::from_le_bytes(bytes).into()),
            Dtype::BF16 => each(&bytes, |bytes| bf16::from_le_bytes(bytes).into()),
            Dtype::F64 => each(&bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            Dtype::F32 | Dtype::C64 => each(&bytes, f32::from_le_bytes),
            // As the shards hold the integers of a Python model.
            _ => each(&bytes, |[byte]| byte.into()),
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

    /// A file may have a tied tensor under any one of its names.
    fn find_in_state_dict<'a>(&self, torch: &'a TorchVariable) -> Option<(&'a str, &TensorInfo)> {
        torch
            .keys
            .iter()
            .find_map(|key| Some((&**key, self.header.info(key)?)))
    }

    fn matches_module(&self, variable: &VariableDescription, torch: &TorchVariable) -> Match {
        let Some((found, tensor)) = self.find_in_state_dict(torch) else {
            return Match::Missing;
        };
        let is_real = matches!(
            tensor.dtype,
            Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64
        );
        let wanted = torch.dtype.in_safetensors();
        if tensor.shape != variable.shape {
            Match::Differs(format!(
                "{found} has the shape {:?} there and {:?} here",
                tensor.shape, variable.shape
            ))
        } else if tensor.dtype != wanted
            && !(is_real && variable.stored_shape() == variable.shape && !torch.dtype.is_integer())
        {
            Match::Differs(format!(
                "{found} holds {:?} there and {wanted:?} here",
                tensor.dtype
            ))
        } else if is_real && variable.kind == WeightKind::Trainable && self.unusable.contains(found)
        {
            Match::Differs(format!("{found} holds values that are not finite"))
        } else {
            Match::Fits
        }
    }

    pub fn matches(&self, model: &JobModel, name: &str) -> Match {
        let layout = &model.layout;
        if let (Some(number), Some(torch)) = (layout.variable_named(name), model.torch(name)) {
            return self.matches_module(&model.graph.description.variables[number], torch);
        }
        let torch = layout
            .variable_named(name)
            .map(|number| (number, model.graph.torch_tensors().swap_remove(number)));
        let torch_name = torch
            .as_ref()
            .map_or_else(|| format!("{name}.weight"), |(_, torch)| torch.name.clone());
        let Some((found, tensor)) = self.find([&torch_name, name]) else {
            return Match::Missing;
        };
        // The shape that is needed, and which of its axes counts the outputs.
        let (shape, outputs) = match (torch, layout.table_named(name)) {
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
                    return Match::Differs(format!("{name}:ids is not one 64-bit id for each row"));
                }
                (
                    vec![rows, table.map_or(0, |table| layout.tables[table].dim)],
                    1,
                )
            }
        };
        match tensor.shape.get(outputs) {
            Some(&count) if count != shape[outputs] => Match::OtherOutputs(format!(
                "it has {count} outputs there and {} here",
                shape[outputs]
            )),
            _ if tensor.shape != shape => Match::Differs(format!(
                "{found} has the shape {:?} there and {shape:?} here",
                tensor.shape
            )),
            _ if self.unusable.contains(found) => Match::Differs(format!(
                "{found} holds {:?} values that are not all finite floats",
                tensor.dtype
            )),
            _ => Match::Fits,
        }
    }

    pub fn write(&self, plan: &WarmStartPlan, writer: &mut Writer) -> Result<()> {
        let (layout, tensors) = (&plan.model.layout, plan.model.graph.torch_tensors());
        for (number, (variable, torch)) in layout.variables.iter().zip(tensors).enumerate() {
            let found = match &plan.model.graph.description.variables[number].torch {
                Some(torch) => self.find_in_state_dict(torch),
                None => self.find([&torch.name, &variable.name]),
            };
            let Some((name, tensor)) = found.filter(|_| plan.taken.contains(&variable.name)) else {
                writer.fresh_variable(number)?;
                continue;
            };
            let mut values = self.floats(tensor, 0..tensor.shape.iter().product())?;
            if name == torch.name && !plan.model.job.is_python() {
                values = torch.import(&values);
            }
            writer.variable(number, values)?;
        }
        let tables = layout.tables.iter().enumerate();
        for (number, table) in tables.filter(|(_, table)| plan.taken.contains(&table.name)) {
            let Some((_, tensor)) = self.find([&format!("{}.weight", table.name), &table.name])
            else {
                continue;
            };
            for rows in pieces(tensor.shape[0], PIECE_VALUES.div_ceil(table.dim)) {
                let weights = self.floats(tensor, rows.start * table.dim..rows.end * table.dim)?;
                let ids: Vec<u64> = match self.ids(&table.name) {
                    Some(ids) => each(&self.bytes(ids, rows)?, u64::from_le_bytes),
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
