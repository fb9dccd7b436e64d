//! A trained model as files that need no gradwell. See `docs/export.md`.

mod onnx;
mod weights;

use std::io::Write;

use anyhow::Result;

use crate::checkpoint::Reader;
use crate::data::{self, InputKind, Recipe, Schema, Survey};
use crate::job::Job;
use crate::model::{Graph, Model, Op, Table, Variable};

/// A table with at most this many weights is written whole, however few of its rows were trained.
const SMALL_TABLE_WEIGHTS: u64 = 1 << 18;

pub struct Export<'a> {
    graph: &'a Graph,
    weights: &'a Reader,
    schema: Schema,
    features: Vec<Recipe>,
    /// The spellings of a missing value, besides the empty one.
    missing: &'a [String],
}

/// The rows of a table that a file holds.
#[derive(Clone, Copy, PartialEq)]
struct Rows {
    table: usize,
    count: u64,
    /// There is a row for every id of the features, so row i belongs to id i.
    is_whole: bool,
}

impl<'a> Export<'a> {
    pub fn new(
        job: &'a Job,
        survey: &Survey,
        model: &'a Model,
        weights: &'a Reader,
    ) -> Result<Self> {
        Ok(Self {
            graph: model.graph(),
            weights,
            schema: survey.schema(job)?,
            features: data::recipes(job, survey)?,
            missing: job.data.as_ref().map_or(&[], |data| &data.missing),
        })
    }

    fn variable(&self, index: usize) -> (&Variable, &[f32]) {
        let variable = &self.graph.layout.variables[index];
        (variable, &self.weights.dense()[variable.range()])
    }

    /// Whole if the table is small or mostly trained; otherwise only its trained rows.
    fn table(&self, index: usize) -> (&Table, Rows) {
        let (table, trained) = (&self.graph.layout.tables[index], self.weights.count(index));
        let most = (SMALL_TABLE_WEIGHTS / table.dim as u64).max(2 * trained);
        let whole = self.ids_of_table(index).filter(|&size| size <= most);
        (
            table,
            Rows {
                table: index,
                count: whole.unwrap_or(trained),
                is_whole: whole.is_some(),
            },
        )
    }

    /// How many ids the table's features have, if that is bounded.
    fn ids_of_table(&self, index: usize) -> Option<u64> {
        let mut features = self.graph.nodes.iter().filter_map(|node| match node.op {
            Op::Embedding { feature, table, .. } if table == index => Some(feature),
            _ => None,
        });
        features.try_fold(0, |most: u64, feature| {
            match self.schema.inputs[feature].kind {
                InputKind::Categorical { size, .. } => Some(most.max(size?)),
                InputKind::Dense { .. } => None,
            }
        })
    }

    /// The trained ids, ascending as signed numbers.
    fn write_ids(&self, rows: Rows, out: &mut dyn Write) -> Result<()> {
        let mut trained = self.weights.rows(rows.table);
        while let Some(id) = trained.advance()? {
            out.write_all(&id.to_le_bytes())?;
        }
        Ok(())
    }

    fn write_rows(&self, rows: Rows, out: &mut dyn Write) -> Result<()> {
        let table = &self.graph.layout.tables[rows.table];
        let (mut trained, mut first) = (self.weights.rows(rows.table), vec![0.0; table.dim]);
        let mut next = trained.advance()?;
        for place in 0..rows.count {
            if rows.is_whole && next != Some(place.cast_signed()) {
                table.init.fill_row(place, &mut first);
                out.write_all(bytemuck::cast_slice(&first))?;
            } else {
                out.write_all(trained.weights())?;
                next = trained.advance()?;
            }
        }
        Ok(())
    }
}
