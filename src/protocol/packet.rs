//! What a stream carries: a small head, and tensors as raw little-endian bytes.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use bytes::Bytes;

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

    pub fn slice<T: Pod>(&self, values: Range<usize>) -> Self {
        Self(
            self.0
                .slice(values.start * size_of::<T>()..values.end * size_of::<T>()),
        )
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}
