//! A part: one piece of a shard's snapshot, as a safetensors file.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{CheckpointId, Damaged, Part, checksum, file_in};
use crate::distributed::ps::{DenseSlice, PartContents, Rows, Store};
use crate::distributed::variables::{Layout, hash_of};
use crate::kernels;

pub(super) const EXTENSION: &str = ".safetensors";
/// Starts the names of the tensors for ids that are not yet admitted.
const WAITING: &str = "waiting_";
/// The same for ids that are gone.
const REMOVED: &str = "removed_";
const SKIPPED_STEPS: &str = "skipped_steps";

/// Drains the store's snapshot into part `number`, counted from 0. Gives `None` after the last.
pub fn next_part(store: &Store, name: CheckpointId, number: u32) -> Result<Option<(Part, Bytes)>> {
    next_part_within(store, name, number, store.budget().part_bytes())
}

pub(super) fn next_part_within(
    store: &Store,
    name: CheckpointId,
    number: u32,
    budget: usize,
) -> Result<Option<(Part, Bytes)>> {
    let Some(contents) = store.drain(name, number, budget)? else {
        return Ok(None);
    };
    encode_part(store.layout(), &contents, name, store.index(), number).map(Some)
}

/// The file for part `number` of `shard` in checkpoint `name`.
pub fn encode_part(
    layout: &Layout,
    contents: &PartContents,
    name: CheckpointId,
    shard: usize,
    number: u32,
) -> Result<(Part, Bytes)> {
    let bytes = encode(layout, contents)?;
    let file = format!("shard-{shard:03}-part-{number:04}{EXTENSION}");
    // Every shard needs the skipped steps.
    let is_bounded = contents.skipped_steps.is_empty();
    let dense = contents.dense.iter().flat_map(|slice| {
        let first = (layout.variables[slice.variable].offset + slice.start) as u64;
        [first, first + slice.len as u64 - 1]
    });
    let trained_len = layout.trained_len() as u64;
    let (trained, frozen): (Vec<_>, _) = dense
        .filter(|_| is_bounded)
        .partition(|&at| at < trained_len);
    let lists = [&contents.rows, &contents.waiting, &contents.removed];
    let ids = lists.into_iter().flatten().flat_map(|rows| &*rows.ids);
    let hashes = ids.map(|&id| (hash_of(id) >> 32) as u32);
    let part = Part {
        file: file_in(name, &file),
        size: bytes.len() as u64,
        checksum: checksum(&bytes),
        dense: [trained, frozen]
            .map(|places| bounds(places.into_iter()))
            .concat(),
        hashes: bounds(hashes.filter(|_| is_bounded)),
        delta: contents.delta,
        parity: None,
    };
    Ok((part, bytes.into()))
}

/// The least and the greatest, if there are any.
fn bounds<T: Copy + Ord>(values: impl Iterator<Item = T>) -> Vec<T> {
    let widen = |a: [T; 2], b: [T; 2]| [a[0].min(b[0]), a[1].max(b[1])];
    let bounds = values.map(|value| [value; 2]).reduce(widen);
    bounds.map_or_else(Vec::new, Vec::from)
}

/// Keeps what belongs to this shard, whichever shard of however many wrote the part.
pub fn load_part(store: &Store, part: &Part, bytes: &[u8]) -> Result<()> {
    verify(part, bytes)?;
    store.load(&decode(store.layout(), part, bytes)?)?;
    let budget = store.budget();
    ensure!(
        !budget.is_exceeded(),
        "the checkpoint does not fit: {}",
        budget.full_message()
    );
    Ok(())
}

pub(super) fn verify(part: &Part, bytes: &[u8]) -> Result<(), Damaged> {
    if bytes.len() as u64 != part.size {
        let reason = format!("it has {} bytes instead of {}", bytes.len(), part.size);
        return Err(Damaged::new(&part.file, reason));
    }
    if checksum(bytes) != part.checksum {
        return Err(Damaged::new(&part.file, "its checksum does not match"));
    }
    Ok(())
}

fn encode(layout: &Layout, contents: &PartContents) -> Result<Vec<u8>> {
    let mut tensors = Vec::new();
    for slice in &contents.dense {
        let variable = &layout.variables[slice.variable];
        let shape = vec![1 + variable.rule.slots(), slice.len];
        // Such as a mask, these may hold infinities from the start.
        let tensor = match variable.rule.is_buffer() || variable.rule.is_frozen() {
            true => view(Dtype::F32, shape, &slice.values)?,
            false => finite_tensor(&variable.name, shape, &slice.values)?,
        };
        tensors.push((format!("dense/{}/{}", variable.name, slice.start), tensor));
    }
    if let counts @ [_, ..] = &contents.skipped_steps[..] {
        tensors.push((
            SKIPPED_STEPS.into(),
            view(Dtype::U64, vec![counts.len()], counts)?,
        ));
    }
    for (prefix, list) in [
        ("", &contents.rows),
        (WAITING, &contents.waiting),
        (REMOVED, &contents.removed),
    ] {
        for rows in list {
            let (table, count) = (&layout.tables[rows.table], rows.ids.len());
            let ids = view(Dtype::U64, vec![count], &rows.ids)?;
            tensors.push((format!("{prefix}ids/{}", table.name), ids));
            if !rows.counts.is_empty() {
                let counts = view(Dtype::U32, vec![count, 2], &rows.counts)?;
                tensors.push((format!("{prefix}seen/{}", table.name), counts));
            }
            if prefix.is_empty() {
                let tensor =
                    finite_tensor(&table.name, vec![count, table.row_len()], &rows.values)?;
                tensors.push((format!("rows/{}", table.name), tensor));
            }
        }
    }
    Ok(safetensors::serialize(tensors, None)?)
}

fn finite_tensor<'a>(name: &str, shape: Vec<usize>, values: &'a [f32]) -> Result<TensorView<'a>> {
    ensure!(
        kernels::all_finite(values),
        "{name} or its optimizer state holds NaN or infinity, so no checkpoint was saved; lower the learning rate or clip the gradients"
    );
    view(Dtype::F32, shape, values)
}

fn view<T: Pod>(dtype: Dtype, shape: Vec<usize>, values: &[T]) -> Result<TensorView<'_>> {
    Ok(TensorView::new(dtype, shape, bytemuck::cast_slice(values))?)
}

/// Checks every name and shape, so that the result fits `layout`.
pub(super) fn decode<'a>(
    layout: &Layout,
    part: &Part,
    bytes: &'a [u8],
) -> Result<PartContents<'a>> {
    let file = SafeTensors::deserialize(bytes).map_err(|error| Damaged::new(&part.file, error))?;
    let mut names = file.names();
    names.sort_unstable();
    let mut contents = PartContents {
        delta: part.delta,
        ..PartContents::default()
    };
    for name in names {
        decode_tensor(layout, &file, name, &mut contents)
            .with_context(|| format!("tensor {name} in {} does not fit the model", part.file))?;
    }
    contents
        .dense
        .sort_by_key(|slice| (slice.variable, slice.start));
    contents.rows.sort_by_key(|rows| rows.table);
    contents.waiting.sort_by_key(|rows| rows.table);
    Ok(contents)
}

fn decode_tensor<'a>(
    layout: &Layout,
    file: &SafeTensors<'a>,
    name: &str,
    contents: &mut PartContents<'a>,
) -> Result<()> {
    let tensor = file.tensor(name)?;
    match name.split_once('/') {
        Some(("dense", place)) => contents.dense.push(decode_slice(layout, place, &tensor)?),
        Some(("ids", table)) => contents.rows.push(decode_rows(layout, file, "", table)?),
        Some(("waiting_ids", table)) => contents
            .waiting
            .push(decode_rows(layout, file, WAITING, table)?),
        Some(("removed_ids", table)) => contents
            .removed
            .push(decode_rows(layout, file, REMOVED, table)?),
        Some(("rows" | "seen" | "waiting_seen", _)) => {}
        None if name == SKIPPED_STEPS => {
            contents.skipped_steps = values(&tensor, Dtype::U64, &[layout.variables.len()])?.into();
        }
        _ => bail!("no tensor of a part has such a name"),
    }
    Ok(())
}

fn decode_slice<'a>(
    layout: &Layout,
    place: &str,
    tensor: &TensorView<'a>,
) -> Result<DenseSlice<'a>> {
    let (name, start) = place.rsplit_once('/').context("its name has no position")?;
    let start: usize = start.parse()?;
    let number = layout.variable_named(name);
    let number = number.with_context(|| format!("there is no variable {name}"))?;
    let variable = &layout.variables[number];
    let len = tensor.shape().last().copied().unwrap_or_default();
    ensure!(
        len > 0 && start.saturating_add(len) <= variable.len(),
        "it has {len} elements from {start}, but {name} has {} in all",
        variable.len()
    );
    Ok(DenseSlice {
        variable: number,
        start,
        len,
        values: values(tensor, Dtype::F32, &[1 + variable.rule.slots(), len])?,
    })
}

fn decode_rows<'a>(
    layout: &Layout,
    file: &SafeTensors<'a>,
    prefix: &str,
    name: &str,
) -> Result<Rows<'a>> {
    let number = layout.table_named(name);
    let number = number.with_context(|| format!("there is no table {name}"))?;
    let table = &layout.tables[number];
    let tensor = |kind: &str| file.tensor(&format!("{prefix}{kind}/{name}"));
    let ids = tensor("ids")?;
    let count = ids.shape().first().copied().unwrap_or_default();
    let mut rows = Rows {
        table: number,
        ids: values(&ids, Dtype::U64, &[count])?,
        ..Rows::default()
    };
    if prefix.is_empty() {
        rows.values = values(&tensor("rows")?, Dtype::F32, &[count, table.row_len()])?;
    }
    if let Ok(counts) = tensor("seen") {
        rows.counts = values(&counts, Dtype::U32, &[count, 2])?;
    }
    Ok(rows)
}

/// Copies only if the bytes are not aligned.
fn values<'a, T: Pod>(
    tensor: &TensorView<'a>,
    dtype: Dtype,
    shape: &[usize],
) -> Result<Cow<'a, [T]>> {
    ensure!(
        tensor.dtype() == dtype && tensor.shape() == shape,
        "it is {:?} {:?} instead of {dtype:?} {shape:?}",
        tensor.dtype(),
        tensor.shape()
    );
    let bytes = tensor.data();
    Ok(match bytemuck::try_cast_slice(bytes) {
        Ok(values) => Cow::Borrowed(values),
        Err(_) => bytes
            .chunks_exact(size_of::<T>())
            .map(bytemuck::pod_read_unaligned)
            .collect(),
    })
}
