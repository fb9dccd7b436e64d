//! Arrays of numbers: NumPy's `.npy`, and NIfTI-1, whose axes are taken as nibabel gives them.

use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use ndarray::{ArrayD, IxDyn, ShapeBuilder};
use nifti::{NiftiHeader, NiftiType};
use npyz::{DType, NpyHeader, Order, TypeChar};

use super::{check_size, resize};

const NIFTI_HEADER_BYTES: u64 = 348;
/// An array's last axis is taken for channels if it has at most this many.
const USUAL_CHANNELS: usize = 4;
const PIECE_BYTES: usize = 1 << 16;

/// An array whose header has been read.
pub struct Array<'a> {
    axes: Vec<usize>,
    kind: TypeChar,
    width: usize,
    is_big_endian: bool,
    is_fortran: bool,
    slope: f64,
    intercept: f64,
    data: Box<dyn Read + 'a>,
}

pub fn npy(mut bytes: &[u8]) -> Result<Array<'_>> {
    // The library would allocate whatever length the header claims, and multiply its axes.
    let length = match *bytes.get(6..).unwrap_or_default() {
        [1, _, a, b, ..] => u32::from_le_bytes([a, b, 0, 0]),
        [_, _, a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]),
        _ => u32::MAX,
    };
    ensure!(
        length as usize <= bytes.len(),
        "it is cut off in its header"
    );
    let header = NpyHeader::from_reader(&mut bytes).context("its header is damaged")?;
    let DType::Plain(dtype) = header.dtype() else {
        bail!("it holds records, not numbers; save a plain array");
    };
    Ok(Array {
        axes: header.shape().iter().map(|&axis| axis as usize).collect(),
        kind: dtype.type_char(),
        width: dtype.size_field() as usize,
        is_big_endian: dtype.endianness() == npyz::Endianness::Big,
        is_fortran: header.order() == Order::Fortran,
        slope: 1.0,
        intercept: 0.0,
        data: Box::new(bytes),
    })
}

pub fn nifti(bytes: &[u8]) -> Result<Array<'_>> {
    let mut data: Box<dyn Read> = match bytes {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(bytes)),
        _ => Box::new(bytes),
    };
    let header = NiftiHeader::from_reader(&mut data)
        .map_err(|error| anyhow!("it has no NIfTI-1 header ({error})"))?;
    ensure!(
        &header.magic == b"n+1\0",
        "it is a header without its data; save it as one .nii file"
    );
    let (kind, width) = match header.data_type()? {
        NiftiType::Uint8 => (TypeChar::Uint, 1),
        NiftiType::Uint16 => (TypeChar::Uint, 2),
        NiftiType::Uint32 => (TypeChar::Uint, 4),
        NiftiType::Uint64 => (TypeChar::Uint, 8),
        NiftiType::Int8 => (TypeChar::Int, 1),
        NiftiType::Int16 => (TypeChar::Int, 2),
        NiftiType::Int32 => (TypeChar::Int, 4),
        NiftiType::Int64 => (TypeChar::Int, 8),
        NiftiType::Float32 => (TypeChar::Float, 4),
        NiftiType::Float64 => (TypeChar::Float, 8),
        other => bail!("its voxels are {other:?}; save them as whole or real numbers"),
    };
    // Four bytes that announce extensions always follow the header.
    let extensions = (header.vox_offset as u64)
        .saturating_sub(NIFTI_HEADER_BYTES)
        .max(4);
    io::copy(&mut data.by_ref().take(extensions), &mut io::sink()).context("it is damaged")?;
    let is_scaled = header.scl_slope.is_finite() && header.scl_slope != 0.0;
    Ok(Array {
        axes: header.dim()?.iter().map(|&axis| axis.into()).collect(),
        kind,
        width,
        is_big_endian: header.endianness == nifti::Endianness::Big,
        is_fortran: true,
        slope: if is_scaled {
            header.scl_slope.into()
        } else {
            1.0
        },
        intercept: if is_scaled && header.scl_inter.is_finite() {
            header.scl_inter.into()
        } else {
            0.0
        },
        data,
    })
}

impl Array<'_> {
    pub fn shape(&self) -> Result<Vec<usize>> {
        self.with_rank(match self.axes[..] {
            [_, _] | [_, _, ..=USUAL_CHANNELS] => 3,
            _ => 4,
        })
    }

    /// Adds or drops last axes of length 1.
    fn with_rank(&self, rank: usize) -> Result<Vec<usize>> {
        let mut axes = self.axes.clone();
        ensure!(
            axes.len() + 1 >= rank && axes.iter().skip(rank).all(|&axis| axis == 1),
            "its shape is {axes:?}, but {} axes are needed, with or without a last one for channels",
            rank - 1
        );
        axes.resize(rank, 1);
        Ok(axes)
    }

    pub fn decode(mut self, shape: &[usize], max_pixels: u64) -> Result<Vec<f32>> {
        let (found, last) = (self.with_rank(shape.len())?, shape.len() - 1);
        ensure!(
            found[last] == shape[last],
            "its shape is {:?}, but the feature's shape {shape:?} needs {} channel(s) on the last axis",
            self.axes,
            shape[last]
        );
        check_size(&found[..last], max_pixels)?;
        let mut values = self.numbers(found.iter().product())?;
        if self.is_fortran {
            values = ArrayD::from_shape_vec(IxDyn(&found).f(), values)?
                .iter()
                .copied()
                .collect();
        }
        Ok(resize::numbers(values, &found, shape))
    }

    fn numbers(&mut self, count: usize) -> Result<Vec<f32>> {
        let convert: fn(u64) -> f64 = match (self.kind, self.width) {
            (TypeChar::Bool | TypeChar::Uint, 1 | 2 | 4 | 8) => |bits| bits as f64,
            (TypeChar::Int, 1) => |bits| (bits as i8).into(),
            (TypeChar::Int, 2) => |bits| (bits as i16).into(),
            (TypeChar::Int, 4) => |bits| (bits as i32).into(),
            (TypeChar::Int, 8) => |bits| bits as i64 as f64,
            (TypeChar::Float, 2) => |bits| half::f16::from_bits(bits as u16).into(),
            (TypeChar::Float, 4) => |bits| f32::from_bits(bits as u32).into(),
            (TypeChar::Float, 8) => f64::from_bits,
            (kind, width) => {
                bail!("its values are {kind:?} of {width} bytes; save them as float32")
            }
        };
        let (mut values, mut piece) = (Vec::new(), vec![0; PIECE_BYTES]);
        while values.len() < count {
            let piece = &mut piece[..PIECE_BYTES.min((count - values.len()) * self.width)];
            self.data
                .read_exact(piece)
                .context("it is cut off or damaged")?;
            values.extend(piece.chunks_exact(self.width).map(|bytes| {
                let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
                let bits = if self.is_big_endian {
                    bytes.iter().fold(0, append)
                } else {
                    bytes.iter().rfold(0, append)
                };
                let value = (convert(bits) * self.slope + self.intercept) as f32;
                // Scanners' tools mark what lies outside a mask with NaN.
                if value.is_nan() { 0.0 } else { value }
            }));
        }
        // Reaching the end makes gzip verify its checksum.
        self.data
            .read(&mut piece)
            .context("it is cut off or damaged")?;
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "it holds a value that is infinite or beyond float32"
        );
        Ok(values)
    }
}
