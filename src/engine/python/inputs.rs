//! Batches and table rows as the child takes them: JSON that points into one payload.

use std::borrow::Cow;

use bytemuck::Pod;
use ndarray::ArrayD;
use serde_json::{Map, Value, json};

use super::PythonEngine;
use crate::data::{Batch, Input, LabelSchema, Ragged};
use crate::job::FeatureType;
use crate::model::{Gradients, WeightKind};

/// Of every tensor in the payload.
const ALIGNMENT: usize = 8;

pub struct Packer<'a> {
    engine: &'a PythonEngine,
    pub payload: Vec<u8>,
    pub tables: Vec<Value>,
    /// For each table its ids, ascending, each with its place among the pulled rows. The child gets
    /// them in this order, which unlike the pull's does not depend on the shards.
    order: Vec<Vec<(u64, usize)>>,
}

impl<'a> Packer<'a> {
    pub fn new(engine: &'a PythonEngine, ids: &[Vec<u64>], rows: &[Cow<[f32]>]) -> Self {
        let mut packer = Self {
            engine,
            payload: Vec::new(),
            tables: Vec::new(),
            order: Vec::new(),
        };
        for ((table, ids), rows) in engine.description.tables.iter().zip(ids).zip(rows) {
            let mut order = Vec::from_iter(ids.iter().copied().zip(0..));
            order.sort_unstable();
            let sorted = Vec::from_iter(
                order
                    .iter()
                    .map(|&(_, at)| &rows[at * table.dim..][..table.dim]),
            );
            let mut spec = packer.tensor("float32", &[ids.len(), table.dim], &sorted.concat());
            spec["is_trained"] = json!(table.kind == WeightKind::Trainable);
            packer.tables.push(spec);
            packer.order.push(order);
        }
        packer
    }

    /// `reply` has the rows of each table that is trained, in the child's order.
    pub fn unpack_rows(&self, mut reply: &[u8], out: &mut Gradients) {
        for ((table, order), rows) in out
            .layout
            .tables
            .iter()
            .zip(&self.order)
            .zip(&mut out.tables)
        {
            rows.clear();
            if table.rule.is_frozen() {
                continue;
            }
            rows.resize(order.len() * table.dim, 0.0);
            for &(_, at) in order {
                let row: &mut [u8] =
                    bytemuck::cast_slice_mut(&mut rows[at * table.dim..][..table.dim]);
                row.copy_from_slice(
                    reply
                        .split_off(..row.len())
                        .expect("the child answers for each row"),
                );
            }
        }
    }

    fn append(&mut self, bytes: &[u8]) -> usize {
        let start = self.payload.len().next_multiple_of(ALIGNMENT);
        self.payload.resize(start, 0);
        self.payload.extend_from_slice(bytes);
        start
    }

    fn tensor<T: Pod>(&mut self, dtype: &str, shape: &[usize], values: &[T]) -> Value {
        json!({"dtype": dtype, "shape": shape, "start": self.append(bytemuck::cast_slice(values))})
    }

    pub fn batch(&mut self, batch: &Batch) -> Value {
        if let Some(items) = &batch.items {
            return json!({"rows": batch.rows, "indices": items.indices, "start": self.append(&items.pickled)});
        }
        let (schema, mut entries) = (&self.engine.schema, Map::new());
        for (feature, input) in batch.inputs.iter().enumerate() {
            match input {
                Input::Dense(values) => {
                    let is_image = self.engine.job.features[feature].kind == FeatureType::Image;
                    entries.insert(
                        schema.inputs[feature].name.clone(),
                        self.numbers(values, is_image),
                    );
                }
                Input::Categorical { .. } => {
                    self.categories(feature, batch.ids(feature), &mut entries)
                }
            }
        }
        let main = schema
            .label
            .iter()
            .map(|label| ("label", label, &batch.labels));
        let extra = schema.extra_labels.iter().zip(&batch.extra_labels);
        let labels = main.chain(extra.map(|((name, label), values)| (&**name, label, values)));
        for (name, label, values) in labels.filter(|(.., values)| !values.is_empty()) {
            let classes = || Vec::from_iter(values.iter().map(|&class| class as i64));
            let entry = match label {
                LabelSchema::Number => self.tensor("float32", &[batch.rows], values),
                LabelSchema::Classes(_) => self.tensor("int64", &[batch.rows], &classes()),
            };
            entries.insert(name.into(), entry);
        }
        if !batch.weights.is_empty() {
            entries.insert(
                "weight".into(),
                self.tensor("float32", &[batch.rows], &batch.weights),
            );
        }
        json!({"rows": batch.rows, "entries": entries})
    }

    /// An image's channels move to the front.
    fn numbers(&mut self, values: &ArrayD<f32>, is_image: bool) -> Value {
        let mut axes = Vec::from_iter(0..values.ndim());
        axes[1..].rotate_right(usize::from(is_image));
        let view = values.view().permuted_axes(axes);
        let values = view.as_standard_layout();
        self.tensor(
            "float32",
            values.shape(),
            values.as_slice().expect("it is row-major"),
        )
    }

    /// Padded, with their mask and any weights.
    fn categories(&mut self, feature: usize, ids: Ragged<u64>, entries: &mut Map<String, Value>) {
        let (input, rows) = (&self.engine.schema.inputs[feature], ids.offsets.len() - 1);
        let width = ids.rows().map(|(ids, _)| ids.len()).fold(1, usize::max);
        let shape = &[rows, width][..1 + usize::from(input.is_list)];
        let mut tables = self.engine.description.tables.iter();
        let table = tables.position(|table| table.features.contains(&feature));
        let order = table.map(|table| &self.order[table]);
        let mut values = vec![order.map_or(0, |order| order.len() as u64); rows * width];
        let (mut mask, mut weights) = (vec![0_u8; rows * width], vec![0.0; rows * width]);
        for (row, (ids, given)) in ids.rows().enumerate() {
            for (column, &id) in ids.iter().enumerate() {
                let at = row * width + column;
                values[at] = order.map_or(id, |order| order.partition_point(|it| it.0 < id) as u64);
                (mask[at], weights[at]) = (1, given.get(column).copied().unwrap_or(1.0));
            }
        }
        let (name, mut entry) = (&input.name, self.tensor("int64", shape, &values));
        if let Some(table) = table {
            entry["table"] = json!(table);
        }
        entries.insert(name.clone(), entry);
        entries.insert(format!("{name}_mask"), self.tensor("bool", shape, &mask));
        if self.engine.job.features[feature].weights.is_some() {
            entries.insert(
                format!("{name}_weights"),
                self.tensor("float32", shape, &weights),
            );
        }
    }
}
