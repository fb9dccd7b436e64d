//! The memory that a worker shares with its Python child. It has no name, so it goes with the two.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::FromRawFd;

use anyhow::{Context, Result};
use memmap2::MmapMut;
use serde::Serialize;

use crate::model::{Gradients, VariableDescription, WeightKind, Weights};

/// In floats. PyTorch's own tensors start on a cache line, and its kernels count on that for speed.
const ALIGNMENT: usize = 16;

/// Where a variable lies, in floats.
#[derive(Serialize)]
pub struct Place {
    name: String,
    weight: Range<usize>,
    /// For its gradient, or a buffer's new value. `None` if it is frozen.
    output: Option<Range<usize>>,
}

pub struct Memory {
    map: MmapMut,
    pub places: Vec<Place>,
    /// Where the frozen weights lay that it holds, or `None` while it holds the first values.
    frozen_from: Option<usize>,
    /// Of the weights that it holds, if they came with one.
    version: Option<u64>,
}

/// Which weights have been put in anew.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Copied {
    None,
    Trained,
    All,
}

pub fn empty_file() -> io::Result<File> {
    // SAFETY: a system call that only reads the name.
    match unsafe { libc::memfd_create(c"gradwell-python".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

impl Memory {
    pub fn new(file: &File, variables: &[VariableDescription]) -> Result<Self> {
        let mut end = 0_usize;
        let mut take = |len: usize| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + len;
            start..end
        };
        let places = Vec::from_iter(variables.iter().map(|variable| {
            let len = variable.stored_shape().iter().product();
            Place {
                name: variable.name.clone(),
                weight: take(len),
                output: (variable.kind != WeightKind::Frozen).then(|| take(len)),
            }
        }));
        let bytes = end.max(1) * size_of::<f32>();
        // SAFETY: the child touches it only while a call waits for its answer, and never resizes it.
        let map = (file.set_len(bytes as u64)).and_then(|()| unsafe { MmapMut::map_mut(file) });
        Ok(Self {
            map: map.with_context(|| {
                format!(
                    "cannot share {} MB with Python; raise the memory limit and ulimit -f",
                    bytes / 1_000_000
                )
            })?,
            places,
            frozen_from: None,
            version: None,
        })
    }

    fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(&self.map)
    }

    /// The flat vector, unless other weights have been put in.
    pub fn first_values(&self) -> Option<Vec<f32>> {
        let pieces = self
            .places
            .iter()
            .map(|place| &self.floats()[place.weight.clone()]);
        (self.frozen_from.is_none()).then(|| Vec::from_iter(pieces).concat())
    }

    /// Copies nothing if it holds this version. Without one, frozen weights are known by their
    /// address: they are pulled once in an era, and keep it as long.
    pub fn put(&mut self, weights: Weights, version: Option<u64>) -> Copied {
        if std::mem::replace(&mut self.version, version) == version && version.is_some() {
            return Copied::None;
        }
        let from = match weights.frozen {
            [] => weights.dense,
            frozen => frozen,
        };
        let from = Some(from.as_ptr().addr());
        let has_frozen =
            std::mem::replace(&mut self.frozen_from, from) != from || version.is_some();
        let floats: &mut [f32] = bytemuck::cast_slice_mut(&mut self.map);
        for (number, place) in self.places.iter().enumerate() {
            if has_frozen || place.output.is_some() {
                floats[place.weight.clone()].copy_from_slice(weights.values(number));
            }
        }
        match has_frozen {
            true => Copied::All,
            false => Copied::Trained,
        }
    }

    /// `skipped` are those for which the child wrote nothing.
    pub fn take(&self, skipped: &[u32], out: &mut Gradients) {
        out.skipped.clear();
        for ((number, place), variable) in (0..).zip(&self.places).zip(&out.layout.variables) {
            let Some(output) = &place.output else { break };
            let (before, after) = (
                &self.floats()[place.weight.clone()],
                &self.floats()[output.clone()],
            );
            let (values, is_buffer) = (&mut out.dense[variable.range()], variable.rule.is_buffer());
            let is_skipped =
                skipped.binary_search(&number).is_ok() || (is_buffer && before == after);
            match (is_skipped, is_buffer) {
                (false, _) => values.copy_from_slice(after),
                (true, true) => values.copy_from_slice(before),
                (true, false) => values.fill(0.0),
            }
            out.skipped.extend(is_skipped.then_some(number));
        }
    }
}
