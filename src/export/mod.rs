//! A trained model as one file that needs no gradwell. See `docs/export.md`.

mod onnx;
mod weights;

use anyhow::Result;

use crate::data::{self, InputKind, Recipe, Schema, Survey};
use crate::job::Job;
use crate::model::{Graph, Model, Op, Table, Variable};
use crate::shard::Store;

/// A table with at most this many weights is written whole, however few of its rows were trained.
const SMALL_TABLE_WEIGHTS: u64 = 1 << 18;

pub struct Export<'a> {
    graph: &'a Graph,
    /// The only shard.
    store: &'a Store,
    dense: Vec<f32>,
    schema: Schema,
    features: Vec<Recipe>,
    /// The spellings of a missing value, besides the empty one.
    missing: &'a [String],
}

/// The rows of a table that a file holds.
struct Rows {
    /// Ascending. `None` when there is a row for every id of the feature.
    ids: Option<Vec<u64>>,
    values: Vec<f32>,
}

impl<'a> Export<'a> {
    pub fn new(job: &'a Job, survey: &Survey, model: &'a Model, store: &'a Store) -> Result<Self> {
        Ok(Self {
            graph: model.graph(),
            store,
            dense: store.pull(&[], true).dense,
            schema: survey.schema(job)?,
            features: data::recipes(job, survey)?,
            missing: job.data.as_ref().map_or(&[], |data| &data.missing),
        })
    }

    fn variable(&self, index: usize) -> (&Variable, &[f32]) {
        let variable = &self.graph.layout.variables[index];
        (variable, &self.dense[variable.range()])
    }

    /// Whole if the table is small or mostly trained; otherwise only its trained rows.
    fn table(&self, index: usize) -> (&Table, Rows) {
        let tables = &self.graph.layout.tables;
        let trained = self.store.stored_ids(index);
        let most = (SMALL_TABLE_WEIGHTS / tables[index].dim as u64).max(2 * trained.len() as u64);
        let whole = self.ids_of_table(index).filter(|&size| size <= most);
        let ids = whole.map_or(trained, |size| (0..size).collect());
        let mut request = vec![&[][..]; tables.len()];
        request[index] = &ids;
        let values = self.store.pull(&request, false).rows.swap_remove(index);
        (
            &tables[index],
            Rows {
                ids: whole.is_none().then_some(ids),
                values,
            },
        )
    }

    /// How many ids the table's feature has, if that is bounded.
    fn ids_of_table(&self, index: usize) -> Option<u64> {
        let feature = self.graph.nodes.iter().find_map(|node| match node.op {
            Op::Embedding { feature, table, .. } if table == index => Some(feature),
            _ => None,
        })?;
        match self.schema.inputs[feature].kind {
            InputKind::Categorical { size } => size,
            InputKind::Dense { .. } => None,
        }
    }
}
