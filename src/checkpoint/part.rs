//! A part: one portion of a shard's snapshot, as a safetensors file.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Damaged, Name, Part, checksum, file_in};
use crate::kernels;
use crate::model::Layout;
use crate::shard::{Portion, Rows, Run, Store};

pub(super) const EXTENSION: &str = ".safetensors";
/// Starts the names of the tensors for ids that are not yet admitted.
const WAITING: &str = "waiting_";

/// Drains the store's snapshot into part `number`, counted from 0. Gives `None` after the last.
pub fn next_part(store: &Store, name: Name, number: u32) -> Result<Option<(Part, Bytes)>> {
    next_part_within(store, name, number, store.budget().part_bytes())
}

pub(super) fn next_part_within(
    store: &Store,
    name: Name,
    number: u32,
    budget: usize,
) -> Result<Option<(Part, Bytes)>> {
    let Some(portion) = store.drain(name, number, budget)? else {
        return Ok(None);
    };
    encode_part(store.layout(), &portion, name, store.index(), number).map(Some)
}

/// The file for part `number` of `shard` in checkpoint `name`.
pub fn encode_part(
    layout: &Layout,
    portion: &Portion,
    name: Name,
    shard: usize,
    number: u32,
) -> Result<(Part, Bytes)> {
    let bytes = encode(layout, portion)?;
    let part = Part {
        file: file_in(
            name,
            &format!("shard-{shard:03}-part-{number:04}{EXTENSION}"),
        ),
        size: bytes.len() as u64,
        checksum: checksum(&bytes),
    };
    Ok((part, bytes.into()))
}

/// Keeps what belongs to this shard, whichever shard of however many wrote the part.
pub fn load_part(store: &Store, part: &Part, bytes: &[u8]) -> Result<()> {
    verify(part, bytes)?;
    store.load(&decode(store.layout(), part, bytes)?);
    let budget = store.budget();
    ensure!(
        !budget.is_exceeded(),
        "the checkpoint does not fit: {}",
        budget.complaint()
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

fn encode(layout: &Layout, portion: &Portion) -> Result<Vec<u8>> {
    let mut tensors = Vec::new();
    for run in &portion.runs {
        let variable = &layout.variables[run.variable];
        let shape = vec![1 + variable.rule.slots(), run.len];
        let tensor = finite_tensor(&variable.name, shape, &run.values)?;
        tensors.push((format!("dense/{}/{}", variable.name, run.start), tensor));
    }
    for (prefix, list) in [("", &portion.rows), (WAITING, &portion.waiting)] {
        for rows in list {
            let (table, count) = (&layout.tables[rows.table], rows.ids.len());
            let ids = TensorView::new(Dtype::U64, vec![count], bytemuck::cast_slice(&rows.ids))?;
            tensors.push((format!("{prefix}ids/{}", table.name), ids));
            if !rows.sightings.is_empty() {
                let seen = TensorView::new(
                    Dtype::U32,
                    vec![count, 2],
                    bytemuck::cast_slice(&rows.sightings),
                )?;
                tensors.push((format!("{prefix}seen/{}", table.name), seen));
            }
            if prefix != WAITING {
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
    Ok(TensorView::new(
        Dtype::F32,
        shape,
        bytemuck::cast_slice(values),
    )?)
}

/// Checks every name and shape, so that the result fits `layout`.
pub(super) fn decode<'a>(layout: &Layout, part: &Part, bytes: &'a [u8]) -> Result<Portion<'a>> {
    let file = SafeTensors::deserialize(bytes).map_err(|error| Damaged::new(&part.file, error))?;
    let mut names = file.names();
    names.sort_unstable();
    let mut portion = Portion::default();
    for name in names {
        decode_tensor(layout, &file, name, &mut portion)
            .with_context(|| format!("tensor {name} in {} does not fit the model", part.file))?;
    }
    portion.runs.sort_by_key(|run| (run.variable, run.start));
    portion.rows.sort_by_key(|rows| rows.table);
    portion.waiting.sort_by_key(|rows| rows.table);
    Ok(portion)
}

fn decode_tensor<'a>(
    layout: &Layout,
    file: &SafeTensors<'a>,
    name: &str,
    portion: &mut Portion<'a>,
) -> Result<()> {
    let tensor = file.tensor(name)?;
    match name.split_once('/') {
        Some(("dense", place)) => portion.runs.push(decode_run(layout, place, &tensor)?),
        Some(("ids", table)) => portion.rows.push(decode_rows(layout, file, "", table)?),
        Some(("waiting_ids", table)) => portion
            .waiting
            .push(decode_rows(layout, file, WAITING, table)?),
        Some(("rows" | "seen" | "waiting_seen", _)) => {}
        _ => bail!("no tensor of a part has such a name"),
    }
    Ok(())
}

fn decode_run<'a>(layout: &Layout, place: &str, tensor: &TensorView<'a>) -> Result<Run<'a>> {
    let (name, start) = place.rsplit_once('/').context("its name has no position")?;
    let start: usize = start.parse()?;
    let number = layout
        .variables
        .iter()
        .position(|variable| variable.name == name);
    let number = number.with_context(|| format!("there is no variable {name}"))?;
    let variable = &layout.variables[number];
    let len = tensor.shape().last().copied().unwrap_or_default();
    ensure!(
        len > 0 && start.saturating_add(len) <= variable.len(),
        "it has {len} elements from {start}, but {name} has {} in all",
        variable.len()
    );
    Ok(Run {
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
    let number = layout.tables.iter().position(|table| table.name == name);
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
    if prefix != WAITING {
        rows.values = values(&tensor("rows")?, Dtype::F32, &[count, table.row_len()])?;
    }
    if let Ok(seen) = tensor("seen") {
        rows.sightings = values(&seen, Dtype::U32, &[count, 2])?;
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
