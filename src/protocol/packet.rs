//! What a stream carries: a small head, and tensors as raw little-endian bytes.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use bytes::Bytes;
use half::bf16;

use crate::job::Wire;
use crate::kernels::recycle;

#[cfg(target_endian = "big")]
compile_error!("tensors are sent and stored as they lie in memory, which must be little-endian");

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub head: Bytes,
    pub blobs: Vec<Blob>,
}

/// Shared bytes that can be read as numbers without a copy.
#[derive(Clone, Default, PartialEq)]
pub struct Blob(Bytes);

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

impl Blob {
    pub fn new<T: Pod + Send>(values: Vec<T>) -> Self {
        Self(Bytes::from_owner(Numbers(values)))
    }

    /// Copies only if the bytes are not aligned for 64-bit values.
    pub fn from_bytes(bytes: Bytes) -> Self {
        if bytes.as_ptr().cast::<u64>().is_aligned() {
            return Self(bytes);
        }
        let mut words = vec![0_u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
        Self(Self::new(words).0.slice(..bytes.len()))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Empty if the bytes are not a whole number of values, which shape checks then refuse.
    pub fn values<T: Pod>(&self) -> &[T] {
        bytemuck::try_cast_slice(&self.0).unwrap_or_default()
    }

    pub fn encode(values: Vec<f32>, wire: Wire) -> Self {
        match wire {
            Wire::F32 => Self(Bytes::from_owner(Recycled(values))),
            Wire::Bf16 => Self::new(
                values
                    .iter()
                    .map(|&value| bf16::from_f32(value).to_bits())
                    .collect(),
            ),
        }
    }

    pub fn decode_into(&self, wire: Wire, out: &mut Vec<f32>) {
        match wire {
            Wire::F32 => out.extend_from_slice(self.values()),
            Wire::Bf16 => out.extend(
                self.values()
                    .iter()
                    .map(|&bits| bf16::from_bits(bits).to_f32()),
            ),
        }
    }

    /// Some of the encoded values, without a copy.
    pub fn floats(&self, range: Range<usize>, wire: Wire) -> Self {
        let size = match wire {
            Wire::F32 => size_of::<f32>(),
            Wire::Bf16 => size_of::<bf16>(),
        };
        Self(self.0.slice(range.start * size..range.end * size))
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}
