//! A blob's bytes are shared, and can be read as numbers without a copy.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;
use bytes::Bytes;
use half::bf16;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Blob;
use crate::job::Precision;
use crate::kernels::recycle;

#[cfg(target_endian = "big")]
compile_error!("tensors are sent and stored as they lie in memory, which must be little-endian");

struct Numbers<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Numbers<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Weights or gradients, whose buffer serves the next step too.
struct Recycled(Vec<f32>);

impl AsRef<[u8]> for Recycled {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        recycle(std::mem::take(&mut self.0));
    }
}

impl From<Bytes> for Blob {
    fn from(data: Bytes) -> Self {
        Self {
            data,
            ..Self::default()
        }
    }
}

impl Blob {
    pub fn new<T: Pod + Send>(values: Vec<T>) -> Self {
        match values.is_empty() {
            true => Self::default(),
            false => Bytes::from_owner(Numbers(values)).into(),
        }
    }

    /// Copies only if the bytes are not aligned for 64-bit values.
    pub fn aligned(bytes: Bytes) -> Self {
        if bytes.is_empty() || bytes.as_ptr().cast::<u64>().is_aligned() {
            return bytes.into();
        }
        let mut words = vec![0_u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
        Self::new(words).data.slice(..bytes.len()).into()
    }

    pub fn json(value: &impl Serialize) -> Self {
        Self::new(serde_json::to_vec(value).expect("our documents have only text keys"))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_slice(&self.data)?)
    }

    /// Empty if the bytes are not a whole number of values, which shape checks then refuse.
    pub fn values<T: Pod>(&self) -> &[T] {
        bytemuck::try_cast_slice(&self.data).unwrap_or_default()
    }

    /// For the dense vector, whose length is the same in every step.
    pub fn recycling(values: Vec<f32>) -> Self {
        Bytes::from_owner(Recycled(values)).into()
    }

    pub fn encode(values: Vec<f32>, wire: Precision) -> Self {
        match wire {
            Precision::F32 => Self::new(values),
            Precision::Bf16 => Self::bf16(&values, usize::MAX),
        }
    }

    /// The values after the first `rounded` keep all their bits.
    pub fn bf16(values: &[f32], rounded: usize) -> Self {
        let (rounded, exact) = values.split_at(rounded.min(values.len()));
        let mut halves = Vec::from_iter(rounded.iter().map(|&it| bf16::from_f32(it).to_bits()));
        halves.extend_from_slice(bytemuck::cast_slice(exact));
        Self::new(halves)
    }

    /// `rounded` is as for [`Self::bf16`].
    pub fn decode_into(&self, wire: Precision, rounded: usize, out: &mut Vec<f32>) {
        if wire == Precision::F32 {
            return out.extend_from_slice(self.values());
        }
        let halves = self.values::<u16>();
        let (rounded, exact) = halves.split_at(rounded.min(halves.len()));
        out.extend(rounded.iter().map(|&bits| bf16::from_bits(bits).to_f32()));
        let pairs = exact.as_chunks::<2>().0.iter();
        out.extend(pairs.map(|&pair| bytemuck::cast::<_, f32>(pair)));
    }

    /// Some of its `f32` values, without a copy.
    pub fn floats(&self, range: Range<usize>) -> Self {
        let size = size_of::<f32>();
        (self.data.slice(range.start * size..range.end * size)).into()
    }
}
