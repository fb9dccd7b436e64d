//! A trained model as files that need no gradwell. See `docs/export.md`.

mod onnx;
mod state_dict;
mod weights;

use std::io::Write;

use anyhow::{Result, ensure};

use crate::data::{self, FeatureEncoding, Schema};
use crate::distributed::checkpoint::Reader;
use crate::distributed::variables::{Table, Variable};
use crate::engine::NOT_OF_THE_MODEL;
use crate::engine::native::Graph;
use crate::job::Job;
use crate::model::Record;
pub use onnx::check_onnx;

/// A table with at most this many weights is written whole, however few of its rows were trained.
const SMALL_TABLE_WEIGHTS: u64 = 1 << 18;

pub struct Export<'a> {
    graph: Graph,
    weights: &'a Reader,
    /// The rows that each table stores.
    counts: Vec<u64>,
    schema: Schema,
    features: Vec<FeatureEncoding>,
    job: &'a Job,
}

/// The rows of a table that a file holds.
#[derive(Clone, Copy, PartialEq)]
struct ExportedRows {
    table: usize,
    count: u64,
    /// There is a row for every id of the features, so row i belongs to id i.
    is_whole: bool,
}

impl<'a> Export<'a> {
    pub fn new(record: &'a Record, weights: &'a Reader) -> Result<Self> {
        let Record {
            job, survey, model, ..
        } = record;
        let schema = survey.schema(job)?;
        let graph = Graph::of_any_model(job, &schema, model.as_ref())?;
        model
            .iter()
            .try_for_each(|stored| graph.description.check_equals(stored))?;
        ensure!(graph.description.fits(weights.layout()), NOT_OF_THE_MODEL);
        let counts = (0..weights.layout().tables.len()).map(|table| weights.count(table));
        Ok(Self {
            graph,
            weights,
            counts: counts.collect::<Result<_>>()?,
            schema,
            features: data::feature_encodings(job, survey)?,
            job,
        })
    }

    fn variable(&self, index: usize) -> (&Variable, &[f32]) {
        let variable = &self.weights.layout().variables[index];
        (variable, &self.weights.dense()[variable.range()])
    }

    /// Whole if the table is small or mostly trained; otherwise only its trained rows.
    fn table(&self, index: usize) -> (&Table, ExportedRows) {
        let (table, trained) = (&self.weights.layout().tables[index], self.counts[index]);
        let most = (SMALL_TABLE_WEIGHTS / table.dim as u64).max(2 * trained);
        let limit = self.graph.description.tables[index].id_limit(&self.schema);
        let whole = limit.filter(|&size| size <= most);
        let rows = ExportedRows {
            table: index,
            count: whole.unwrap_or(trained),
            is_whole: whole.is_some(),
        };
        (table, rows)
    }

    /// The trained ids, ascending as signed numbers.
    fn write_ids(&self, rows: ExportedRows, out: &mut dyn Write) -> Result<()> {
        let mut trained = self.weights.rows(rows.table);
        while let Some(id) = trained.advance()? {
            out.write_all(&id.to_le_bytes())?;
        }
        Ok(())
    }

    fn write_rows(&self, rows: ExportedRows, out: &mut dyn Write) -> Result<()> {
        let table = &self.weights.layout().tables[rows.table];
        let (mut trained, mut first) = (self.weights.rows(rows.table), vec![0.0; table.dim]);
        let mut next = trained.advance()?;
        // A warm start from a feature without a size may have left them.
        while rows.is_whole && next.is_some_and(i64::is_negative) {
            next = trained.advance()?;
        }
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
