//! Arrays of numbers: NumPy's `.npy`, and NIfTI-1.

use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use ndarray::{ArrayD, Axis, IxDyn, ShapeBuilder};
use nifti::{NiftiHeader, NiftiType};
use npyz::{DType, NpyHeader, Order, TypeChar};

use super::depth::Depth;
use super::limits::check_size;
use super::orientation::closest_to_ras;
use super::pixels::{Image, Pixels, finite};
use super::resize;
use crate::job::VolumeOrientation;

const NIFTI_HEADER_BYTES: u64 = 348;
/// An array's last axis is taken for channels if it has at most this many.
const USUAL_CHANNELS: usize = 4;
const PIECE_BYTES: usize = 1 << 16;

/// An array whose header has been read.
pub struct RawArray<'a> {
    /// As stored.
    axes: Vec<usize>,
    /// The stored axes that become the first three, each with whether it is reversed.
    turn: Option<[(usize, bool); 3]>,
    kind: TypeChar,
    width: usize,
    is_big_endian: bool,
    is_fortran: bool,
    slope: f64,
    intercept: f64,
    data: Box<dyn Read + 'a>,
}

pub fn npy(mut bytes: &[u8]) -> Result<RawArray<'_>> {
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
    Ok(RawArray {
        axes: header.shape().iter().map(|&axis| axis as usize).collect(),
        turn: None,
        kind: dtype.type_char(),
        width: dtype.size_field() as usize,
        is_big_endian: dtype.endianness() == npyz::Endianness::Big,
        is_fortran: header.order() == Order::Fortran,
        slope: 1.0,
        intercept: 0.0,
        data: Box::new(bytes),
    })
}

pub fn nifti(bytes: &[u8], orientation: VolumeOrientation) -> Result<RawArray<'_>> {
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
    let slope = Some(header.scl_slope).filter(|slope| slope.is_finite() && *slope != 0.0);
    let intercept = Some(header.scl_inter).filter(|inter| slope.is_some() && inter.is_finite());
    let mut axes: Vec<usize> = header.dim()?.iter().map(|&axis| axis.into()).collect();
    let mut turn = None;
    if orientation == VolumeOrientation::Ras {
        axes.resize(axes.len().max(3), 1);
        let turn = turn.insert(closest_to_ras(&header)?);
        // A single slice stays a flat image, whichever way it faces.
        turn.sort_by_key(|&(axis, _)| axes[axis] == 1);
    }
    Ok(RawArray {
        axes,
        turn,
        kind,
        width,
        is_big_endian: header.endianness == nifti::Endianness::Big,
        is_fortran: true,
        slope: slope.map_or(1.0, f64::from),
        intercept: intercept.map_or(0.0, f64::from),
        data,
    })
}

impl RawArray<'_> {
    fn turned_axes(&self) -> Vec<usize> {
        let turned = self.turn.iter().flatten();
        let mut axes = Vec::from_iter(turned.map(|&(axis, _)| self.axes[axis]));
        axes.extend(&self.axes[axes.len()..]);
        axes
    }

    pub fn shape(&self) -> Result<Vec<usize>> {
        self.with_rank(match self.turned_axes()[..] {
            [_, _] | [_, _, ..=USUAL_CHANNELS] => 3,
            _ => 4,
        })
    }

    /// Adds or drops last axes of length 1.
    fn with_rank(&self, rank: usize) -> Result<Vec<usize>> {
        let mut axes = self.turned_axes();
        ensure!(
            axes.len() + 1 >= rank && axes.iter().skip(rank).all(|&axis| axis == 1),
            "its shape is {axes:?}, but {} axes are needed, with or without a last one for channels",
            rank - 1
        );
        axes.resize(rank, 1);
        Ok(axes)
    }

    pub fn decode(mut self, shape: &[usize], max_pixels: u64) -> Result<Image> {
        let (found, last) = (self.with_rank(shape.len())?, shape.len() - 1);
        ensure!(
            found[last] == shape[last],
            "its shape is {:?}, but the feature's shape {shape:?} needs {} channel(s) on the last axis",
            self.turned_axes(),
            shape[last]
        );
        check_size(&found[..last], max_pixels)?;
        let mut values = self.numbers(found.iter().product())?;
        if self.is_fortran {
            let mut array = ArrayD::from_shape_vec(IxDyn(&self.axes).f(), values)?;
            let mut order = Vec::from_iter(0..self.axes.len());
            for (place, &(axis, is_reversed)) in order.iter_mut().zip(self.turn.iter().flatten()) {
                *place = axis;
                if is_reversed {
                    array.invert_axis(Axis(axis));
                }
            }
            values = array.permuted_axes(order).iter().copied().collect();
        }
        Ok(Image {
            shape: shape.to_vec(),
            depth: Depth::of_numbers(&values),
            values: Pixels::Numbers(resize::numbers(values, &found, shape)),
        })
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
                (convert(bits) * self.slope + self.intercept) as f32
            }));
        }
        // Reaching the end makes gzip verify its checksum.
        self.data
            .read(&mut piece)
            .context("it is cut off or damaged")?;
        finite(values)
    }
}
