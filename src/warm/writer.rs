//! Gathers variables and rows into the parts of a checkpoint, and gives them the state they lack.

use anyhow::Result;

use crate::checkpoint::{Manifest, ModelDir, Name, Part, encode_part};
use crate::model::Layout;
use crate::optim::Rule;
use crate::protocol::Ledger;
use crate::shard::{Portion, Rows, Run};

/// Small enough for a ps on a tight budget to load.
const PART_BYTES: usize = 4 << 20;
const RUN_WEIGHTS: usize = 1 << 16;
/// An id and its sightings.
const ID_BYTES: usize = 16;

pub struct Writer<'a> {
    dir: &'a ModelDir,
    layout: &'a Layout,
    name: Name,
    parts: Vec<Part>,
    /// With a place for each table, by number.
    portion: Portion<'static>,
    bytes: usize,
}

fn empty(layout: &Layout) -> Portion<'static> {
    let lists = || {
        (0..layout.tables.len())
            .map(|table| Rows {
                table,
                ..Rows::default()
            })
            .collect()
    };
    Portion {
        runs: Vec::new(),
        rows: lists(),
        waiting: lists(),
    }
}

/// Extends `weights` weights, and any state after them, from `start` on to `len` values.
fn complete(rule: &Rule, values: &mut Vec<f32>, start: usize, weights: usize, len: usize) {
    values.extend((values.len() - start..len).map(|at| rule.initial_slot(at / weights - 1)));
    let (weights, state) = values[start..].split_at_mut(weights);
    rule.fit_state(weights, state);
}

impl<'a> Writer<'a> {
    pub fn new(dir: &'a ModelDir, layout: &'a Layout, name: Name) -> Self {
        Self {
            dir,
            layout,
            name,
            parts: Vec::new(),
            portion: empty(layout),
            bytes: 0,
        }
    }

    /// Variables come in order. `values` are the weights, then perhaps each slot of state.
    pub fn variable(&mut self, number: usize, mut values: Vec<f32>) -> Result<()> {
        let (rule, len) = (
            &self.layout.variables[number].rule,
            self.layout.variables[number].len(),
        );
        complete(rule, &mut values, 0, len, len * (1 + rule.slots()));
        for start in (0..len).step_by(RUN_WEIGHTS) {
            let end = len.min(start + RUN_WEIGHTS);
            let values =
                Vec::from_iter(values.chunks_exact(len).map(|slot| &slot[start..end])).concat();
            let bytes = size_of_val(&values[..]);
            self.portion.runs.push(Run {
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
        variable.init.fill(0, &mut weights);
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
        let (table, rows) = (&self.layout.tables[number], &mut self.portion.rows[number]);
        let start = rows.values.len();
        rows.ids.to_mut().push(id);
        rows.values.to_mut().extend_from_slice(values);
        complete(
            &table.rule,
            rows.values.to_mut(),
            start,
            table.dim,
            table.row_len(),
        );
        if let Some(retention) = table.retention {
            rows.sightings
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
        let rows = &mut self.portion.waiting[number];
        rows.ids.to_mut().push(id);
        rows.sightings.to_mut().push(seen);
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
        let mut portion = std::mem::replace(&mut self.portion, empty(self.layout));
        portion.rows.retain(|rows| !rows.ids.is_empty());
        portion.waiting.retain(|rows| !rows.ids.is_empty());
        let (part, bytes) =
            encode_part(self.layout, &portion, self.name, 0, self.parts.len() as u32)?;
        self.dir.put_part(&part, &bytes)?;
        self.parts.push(part);
        Ok(())
    }

    pub fn commit(mut self) -> Result<Manifest> {
        self.flush()?;
        let manifest = Manifest::new(
            self.name,
            self.layout.clone(),
            Ledger::default(),
            serde_json::Value::Null,
            self.parts,
        );
        self.dir.commit(&manifest, usize::MAX)?;
        Ok(manifest)
    }
}
