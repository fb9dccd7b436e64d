//! Gathers variables and rows into the parts of a checkpoint, and gives them the state they lack.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::distributed::checkpoint::{CheckpointId, Manifest, ModelDir, Part, encode_part};
use crate::distributed::protocol::Ledger;
use crate::distributed::ps::{DenseSlice, PartContents, Rows};
use crate::distributed::variables::Layout;
use crate::optim::Rule;

/// Small enough for a ps on a tight budget to load.
const PART_BYTES: usize = 4 << 20;
const SLICE_WEIGHTS: usize = 1 << 16;
/// An id, its count and its age.
const ID_BYTES: usize = 16;

pub struct Writer<'a> {
    dir: &'a ModelDir,
    layout: &'a Layout,
    name: CheckpointId,
    /// The flat vector, unless it follows from the seed.
    first_values: Option<&'a [f32]>,
    parts: Vec<Part>,
    /// With a place for each table, by number.
    contents: PartContents<'static>,
    bytes: usize,
}

fn empty(layout: &Layout) -> PartContents<'static> {
    let lists = || {
        (0..layout.tables.len())
            .map(|table| Rows {
                table,
                ..Rows::default()
            })
            .collect()
    };
    PartContents {
        rows: lists(),
        waiting: lists(),
        ..PartContents::default()
    }
}

/// Extends `weights` weights, and any state after them, from `start` on to `len` values.
fn add_missing_state(rule: &Rule, values: &mut Vec<f32>, start: usize, weights: usize, len: usize) {
    values.extend((values.len() - start..len).map(|at| rule.initial_slot(at / weights - 1)));
    let (weights, state) = values[start..].split_at_mut(weights);
    rule.fit_state(weights, state);
}

impl<'a> Writer<'a> {
    pub fn new(
        dir: &'a ModelDir,
        layout: &'a Layout,
        name: CheckpointId,
        first_values: Option<&'a [f32]>,
    ) -> Result<Self> {
        ensure!(
            first_values.is_none_or(|values| values.len() == layout.dense_len()),
            "a worker sent first values of another model than the job's"
        );
        Ok(Self {
            first_values,
            dir,
            layout,
            name,
            parts: Vec::new(),
            contents: empty(layout),
            bytes: 0,
        })
    }

    /// Variables come in order. `values` are the weights, then perhaps each slot of state.
    pub fn variable(&mut self, number: usize, mut values: Vec<f32>) -> Result<()> {
        let variable = &self.layout.variables[number];
        let (rule, len) = (&variable.rule, variable.len());
        add_missing_state(rule, &mut values, 0, len, len * (1 + rule.slots()));
        for start in (0..len).step_by(SLICE_WEIGHTS) {
            let end = len.min(start + SLICE_WEIGHTS);
            let values =
                Vec::from_iter(values.chunks_exact(len).map(|slot| &slot[start..end])).concat();
            let bytes = size_of_val(&values[..]);
            self.contents.dense.push(DenseSlice {
                variable: number,
                start,
                len: end - start,
                values: values.into(),
            });
            self.added(bytes)?;
        }
        Ok(())
    }

    pub fn fresh_variable(&mut self, number: usize) -> Result<()> {
        let variable = &self.layout.variables[number];
        let mut weights = vec![0.0; variable.len()];
        match self.first_values {
            Some(values) => weights.copy_from_slice(&values[variable.range()]),
            None => variable.init.fill(0, &mut weights),
        }
        self.variable(number, weights)
    }

    /// `values` are the weights, then perhaps the state. A row that was never counted is admitted.
    pub fn row(
        &mut self,
        number: usize,
        id: u64,
        values: &[f32],
        seen: Option<[u32; 2]>,
    ) -> Result<()> {
        let (table, rows) = (&self.layout.tables[number], &mut self.contents.rows[number]);
        let start = rows.values.len();
        rows.ids.to_mut().push(id);
        rows.values.to_mut().extend_from_slice(values);
        add_missing_state(
            &table.rule,
            rows.values.to_mut(),
            start,
            table.dim,
            table.row_len(),
        );
        if let Some(retention) = table.retention {
            rows.counts
                .to_mut()
                .push(seen.unwrap_or([retention.admit_after, 0]));
        }
        self.added(ID_BYTES + table.row_len() * size_of::<f32>())
    }

    /// An id needs no row for the weights that it would read without one.
    pub fn row_unless_seeded(&mut self, number: usize, id: u64, weights: &[f32]) -> Result<()> {
        let mut seeded = vec![0.0; weights.len()];
        self.layout.tables[number].init.fill_row(id, &mut seeded);
        if seeded == weights {
            Ok(())
        } else {
            self.row(number, id, weights, None)
        }
    }

    /// An id that is counted but not yet admitted.
    pub fn waiting(&mut self, number: usize, id: u64, seen: [u32; 2]) -> Result<()> {
        if self.layout.tables[number].retention.is_none() {
            return Ok(());
        }
        let rows = &mut self.contents.waiting[number];
        rows.ids.to_mut().push(id);
        rows.counts.to_mut().push(seen);
        self.added(ID_BYTES)
    }

    fn added(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes < PART_BYTES {
            Ok(())
        } else {
            self.flush()
        }
    }

    fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.bytes) == 0 {
            return Ok(());
        }
        let mut contents = std::mem::replace(&mut self.contents, empty(self.layout));
        contents.rows.retain(|rows| !rows.ids.is_empty());
        contents.waiting.retain(|rows| !rows.ids.is_empty());
        let number = self.parts.len() as u32;
        let (part, bytes) = encode_part(self.layout, &contents, self.name, 0, number)?;
        self.dir.put_part(&part, &bytes)?;
        self.parts.push(part);
        Ok(())
    }

    pub fn commit(mut self) -> Result<Manifest> {
        self.flush()?;
        let (layout, ledger) = (self.layout.clone(), Ledger::default());
        let manifest = Manifest::new(self.name, layout, ledger, Value::Null, self.parts);
        self.dir.commit(&manifest, usize::MAX)?;
        Ok(manifest)
    }
}
