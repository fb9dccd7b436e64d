//! What the description of a Python model has besides, and how two of them are compared.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tracing::info;

use super::{ModelDescription, VariableDescription, WeightKind};
use crate::job::Job;

/// Of the size of a row's floats: far above rounding, and far below another row.
const SAMPLE_TOLERANCE: f64 = 1e-5;

/// What all workers of a job must agree on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PythonDescription {
    /// A hash of the file, and of the modules that it imports from its folder.
    pub code: String,
    /// PyTorch's version.
    pub torch: String,
    /// `cpu`, or the GPU's name.
    pub device: String,
    pub threads: usize,
    /// A few rows of each split of its dataset, by index.
    pub samples: BTreeMap<String, BTreeMap<u64, Sample>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Of all but its floats.
    hash: String,
    /// Of its floats, weighted by their places, and of their sizes.
    sum: f64,
    size: f64,
}

impl Sample {
    pub fn matches(&self, other: &Self) -> bool {
        let gap = (self.sum - other.sum).abs() + (self.size - other.size).abs();
        self.hash == other.hash && gap <= SAMPLE_TOLERANCE * self.size
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TorchVariable {
    pub dtype: TorchType,
    /// Its names in the module's `state_dict`: several if it is tied, and none if it is not persistent.
    pub keys: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TorchType {
    Float32,
    Float64,
    Float16,
    Bfloat16,
    Complex64,
    Bool,
    Uint8,
    Int8,
    Int16,
    Int32,
    Int64,
}

impl TorchType {
    pub fn in_safetensors(self) -> safetensors::Dtype {
        use safetensors::Dtype::*;
        [F32, F64, F16, BF16, C64, BOOL, U8, I8, I16, I32, I64][self as usize]
    }

    /// The shards hold a float for each of its bytes, which keeps it exact.
    pub fn is_integer(self) -> bool {
        self as u8 >= Self::Bool as u8
    }

    /// The floats that the shards hold for one value.
    pub fn floats(self) -> usize {
        match self {
            Self::Complex64 => 2,
            _ if self.is_integer() => self.in_safetensors().bitsize() / 8,
            _ => 1,
        }
    }

    /// Stored values as PyTorch has them in memory.
    pub fn to_bytes(self, stored: &[f32]) -> Vec<u8> {
        let values = stored.iter().copied();
        match self {
            Self::Float32 | Self::Complex64 => bytemuck::cast_slice(stored).into(),
            Self::Float64 => values.flat_map(|it| f64::from(it).to_le_bytes()).collect(),
            Self::Float16 => values
                .flat_map(|it| half::f16::from_f32(it).to_le_bytes())
                .collect(),
            Self::Bfloat16 => values
                .flat_map(|it| half::bf16::from_f32(it).to_le_bytes())
                .collect(),
            _ => values.map(|byte| byte as u8).collect(),
        }
    }

    /// The stored values of an integer type.
    pub fn to_integers(self, stored: &[f32]) -> Vec<i64> {
        let value = |bytes: &[f32]| {
            let top = bytes[bytes.len() - 1] as u8;
            let top = if self == Self::Uint8 {
                i64::from(top)
            } else {
                top.cast_signed().into()
            };
            bytes
                .iter()
                .rev()
                .skip(1)
                .fold(top, |value, &byte| value << 8 | byte as i64)
        };
        stored.chunks_exact(self.floats()).map(value).collect()
    }
}

impl VariableDescription {
    /// Such as `[2, 3] int64, buffer`.
    pub fn summary(&self) -> String {
        let mut text = format!("{:?}", self.shape);
        let Some(TorchVariable { dtype, keys }) = &self.torch else {
            return text;
        };
        if *dtype != TorchType::Float32 {
            text += &format!(" {dtype:?}").to_lowercase();
        }
        text += match self.kind {
            WeightKind::Buffer => ", buffer",
            WeightKind::Frozen => ", frozen",
            _ => "",
        };
        match &keys[..] {
            [] => text + ", not persistent",
            [_] => text,
            [_, others @ ..] => format!("{text}, tied to {}", others.join(", ")),
        }
    }
}

impl ModelDescription {
    /// Code may be edited, as long as it gives the model that the checkpoints hold.
    pub fn check_variables(&self, stored: &Self) -> Result<()> {
        let mut all = self.variables.iter().chain(&stored.variables);
        let summary = |model: &Self, name: &str| {
            let found = model.variable(name);
            found.map_or("absent".into(), VariableDescription::summary)
        };
        let cure =
            "undo that change to the Python file, or warm-start a new --model_dir from this one";
        if self.variables == stored.variables {
            return Ok(());
        }
        match all.find(|it| summary(self, &it.name) != summary(stored, &it.name)) {
            Some(VariableDescription { name, .. }) => {
                bail!(
                    "{name} is {} here, but {} in the job; {cure}",
                    summary(self, name),
                    summary(stored, name)
                )
            }
            None => {
                bail!("the module creates its variables in another order than in the job; {cure}")
            }
        }
    }

    /// `stored` is what the job's first worker described.
    pub fn check_worker(&self, stored: &Self, job: &Job) -> Result<()> {
        let Some((ours, theirs)) = self.python.as_ref().zip(stored.python.as_ref()) else {
            return self.check_equals(stored);
        };
        ensure!(
            ours.code == theirs.code,
            "{} or a module that it imports differs from the job's: its hash is {} here and {} there; give every worker the same files. To go on with edited code, stop all of the job's processes first",
            job.model.python.as_deref().unwrap_or_default(),
            ours.code,
            theirs.code
        );
        self.check_variables(stored)?;
        ours.check_bits(theirs, job)?;
        ours.check_samples(theirs)
    }

    pub fn check_reader(&self, stored: &Self) -> Result<()> {
        self.check_variables(stored)?;
        let both = self.python.as_ref().zip(stored.python.as_ref());
        both.map_or(Ok(()), |(ours, theirs)| ours.check_samples(theirs))
    }

    /// Whether a job that is not running may go on with this model.
    pub fn check_resume(&self, stored: &Self, job: &Job) -> Result<()> {
        let Some((ours, theirs)) = self.python.as_ref().zip(stored.python.as_ref()) else {
            return self.check_equals(stored);
        };
        self.check_variables(stored)?;
        ours.check_bits(theirs, job)?;
        if ours.code == theirs.code {
            return ours.check_samples(theirs);
        }
        let file = job.model.python.as_deref().unwrap_or_default();
        info!(
            "{file} was edited since the job last ran; its variables are the same, so the job resumes with the new code"
        );
        Ok(())
    }
}

impl PythonDescription {
    fn check_bits(&self, first: &Self, job: &Job) -> Result<()> {
        ensure!(
            (&self.torch, &self.device) == (&first.torch, &first.device) || !job.is_deterministic(),
            "this is PyTorch {} on {}, but the job began with PyTorch {} on {}, so the bits would differ; use the same, or give up the same bits with model.deterministic false",
            self.torch,
            self.device,
            first.torch,
            first.device
        );
        Ok(())
    }

    fn check_samples(&self, first: &Self) -> Result<()> {
        for (split, samples) in &self.samples {
            for (index, sample) in samples {
                let earlier = first.samples.get(split).and_then(|rows| rows.get(index));
                ensure!(
                    earlier.is_none_or(|earlier| earlier.matches(sample)),
                    "row {index} of dataset({split:?}) is not the one that the job began with; an index must mean the same row on every worker, so restore the data, and sort any list of files"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_come_back_from_their_bytes() {
        let stored = |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().map(f32::from));
        let values = [i64::MIN, -1, 0, (1 << 53) + 1, i64::MAX];
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        assert_eq!(TorchType::Int64.to_integers(&stored(bytes)), values);
        assert_eq!(TorchType::Int64.to_bytes(&stored(bytes)), bytes);
        assert_eq!(TorchType::Uint8.to_integers(&[200.0]), [200]);
        assert_eq!(TorchType::Int8.to_integers(&[200.0]), [-56]);
    }
}
