//! A source that is an earlier job's `model_dir`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::channels::{self, UNKNOWN_ID};
use super::writer::Writer;
use super::{JobModel, Match, WarmStartPlan, list, meaning, rule_of};

use crate::distributed::checkpoint::{Manifest, ModelDir};
use crate::distributed::variables::{Init, Variable};
use crate::job::InitSpec;
use crate::optim::{Method, Rule};

pub struct CheckpointSource {
    dir: ModelDir,
    manifest: Manifest,
    pub model: JobModel,
    dense: DenseState,
}

/// All of a checkpoint but its tables.
struct DenseState {
    /// Each variable's weights, then each slot of its state.
    variables: Vec<Vec<f32>>,
    /// Each table's weights for the unknown id.
    unknown_rows: Vec<Vec<f32>>,
    skipped_steps: Vec<u64>,
}

fn read_dense(dir: &ModelDir, manifest: &Manifest) -> Result<DenseState> {
    let layout = &manifest.layout;
    let zeros = |variable: &Variable| vec![0.0; variable.len() * (1 + variable.rule.slots())];
    let mut variables = Vec::from_iter(layout.variables.iter().map(zeros));
    let mut unknown_rows = Vec::from_iter(layout.tables.iter().map(|table| vec![0.0; table.dim]));
    for (table, row) in layout.tables.iter().zip(&mut unknown_rows) {
        table.init.fill_row(UNKNOWN_ID, row);
    }
    let mut skipped_steps = Vec::new();
    dir.for_each_part(manifest, |contents| {
        skipped_steps.extend(&contents.skipped_steps);
        for slice in &contents.dense {
            let slots =
                variables[slice.variable].chunks_exact_mut(layout.variables[slice.variable].len());
            for (slot, values) in slots.zip(slice.values.chunks_exact(slice.len)) {
                slot[slice.start..][..slice.len].copy_from_slice(values);
            }
        }
        for rows in &contents.rows {
            if let Some((_, weights)) = rows.weights(layout).find(|&(id, _)| id == UNKNOWN_ID) {
                unknown_rows[rows.table].copy_from_slice(weights);
            }
        }
        Ok(())
    })?;
    Ok(DenseState {
        variables,
        unknown_rows,
        skipped_steps,
    })
}

impl CheckpointSource {
    /// Takes the checkpoint that `predict` would.
    pub fn open(path: &str) -> Result<Self> {
        let dir = ModelDir::at(path.as_ref());
        ensure!(
            dir.record()?.is_some(),
            "it holds no job; name the model_dir that the earlier job was trained with"
        );
        let has_finished = dir.finished_summary()?.is_some();
        let (record, manifest, (dense, dir)) = dir.open_model(|dir, manifest| {
            // The tables are read much later, when a job that goes on may have pruned them.
            let dir = match has_finished || manifest.layout.tables.is_empty() {
                true => dir.clone(),
                false => dir.with_copy_of(manifest)?,
            };
            Ok((read_dense(&dir, manifest)?, dir))
        })?;
        let model = JobModel::new(&record.job, &record.survey, record.model.as_ref())?;
        if let Some(stored) = &record.model {
            model.graph.description.check_equals(stored)?;
        }
        ensure!(
            model.graph.description.fits(&manifest.layout),
            "its checkpoint {} is not of the model that its job.json describes",
            manifest.name
        );
        Ok(Self {
            dir,
            manifest,
            model,
            dense,
        })
    }

    pub fn matches(&self, new: &JobModel, name: &str) -> Match {
        self.compare(new, name).unwrap_or_else(Match::Differs)
    }

    fn compare(&self, new: &JobModel, name: &str) -> Result<Match, String> {
        let (old, was, is) = (&self.model, &self.manifest.layout, &new.layout);
        let (old_shape, shape, fits);
        if let Some((before, now)) = was.variable_named(name).zip(is.variable_named(name)) {
            old_shape = was.variables[before].shape.clone();
            shape = is.variables[now].shape.clone();
            fits = channels::kernel_rows(old, new, name)
                .map(|map| map.is_some() || old_shape == shape);
        } else if let Some((before, now)) = was.table_named(name).zip(is.table_named(name)) {
            (old_shape, shape) = (vec![was.tables[before].dim], vec![is.tables[now].dim]);
            fits = Ok(old_shape == shape);
        } else {
            return Ok(Match::Missing);
        }
        let classes =
            [old, new].map(|model| Some(model.head_of(name)?.classes().map(BTreeSet::from_iter)));
        let is_integer = |model: &JobModel| model.torch(name).map(|it| it.dtype.is_integer());
        let change =
            || meaning::of_head(old, new, name).or_else(|| meaning::of_inputs(old, new, name));
        Ok(match classes {
            _ if old_shape.last() != shape.last() && !new.job.is_python() => {
                Match::OtherOutputs(format!(
                    "it had {} outputs and has {}",
                    old_shape[old_shape.len() - 1],
                    shape[shape.len() - 1]
                ))
            }
            [Some(before), Some(now)] if before != now => {
                Match::OtherOutputs("the classes have changed".into())
            }
            _ if let Some(change) = change() => Match::Differs(change.to_string()),
            _ if fits? && is_integer(old) == is_integer(new) => Match::Fits,
            _ => Match::Differs(format!("its shape was {old_shape:?} and is {shape:?}")),
        })
    }

    /// What keeps the new model from predicting like the earlier one.
    pub fn warnings(&self, new: &JobModel, taken: &BTreeSet<String>) -> Vec<String> {
        let was = &self.manifest.layout;
        let redrawn = new.layout.tables.iter().filter(|table| {
            let before = was.table_named(&table.name).map(|at| was.tables[at].init);
            let is_same = |init: Init| {
                init == table.init
                    || [init, table.init]
                        .iter()
                        .all(|init| init.distribution == InitSpec::Zeros)
            };
            taken.contains(&table.name) && !before.is_some_and(is_same)
        });
        let redrawn = Vec::from_iter(redrawn.map(|table| table.name.as_str()));
        let mut warnings = Vec::new();
        if !redrawn.is_empty() {
            warnings.push(format!("the seed or the init has changed, so ids without a row read other first values in {}", list(&redrawn)));
        }
        warnings
    }

    /// The earlier rule, if its state means the same to today's.
    fn rule_with_state(&self, plan: &WarmStartPlan, name: &str) -> Option<&Rule> {
        let was = rule_of(&self.manifest.layout, name)?;
        let is = rule_of(&plan.model.layout, name)?;
        let is_wanted =
            plan.model.job.warm_start.as_ref()?.optimizer_state && plan.taken.contains(name);
        (is_wanted && is.shares_state_with(was)).then_some(was)
    }

    pub fn adam_steps(&self, plan: &WarmStartPlan) -> BTreeMap<String, u64> {
        let steps = |name: &String| {
            let rule = self.rule_with_state(plan, name)?;
            let skipped = self
                .manifest
                .layout
                .variable_named(name)
                .and_then(|at| self.dense.skipped_steps.get(at));
            let steps = rule.steps_before
                + self
                    .manifest
                    .ledger
                    .count()
                    .saturating_sub(*skipped.unwrap_or(&0));
            matches!(rule.method, Method::Adam { .. }).then(|| (name.clone(), steps))
        };
        plan.taken.iter().filter_map(steps).collect()
    }

    pub fn write(&self, plan: &WarmStartPlan, writer: &mut Writer) -> Result<()> {
        let (old, new) = (&self.model, &plan.model);
        for (number, variable) in new.layout.variables.iter().enumerate() {
            let name = &variable.name;
            let Some(before) = self
                .manifest
                .layout
                .variable_named(name)
                .filter(|_| plan.taken.contains(name))
            else {
                writer.fresh_variable(number)?;
                continue;
            };
            let slots = self.dense.variables[before]
                .chunks_exact(self.manifest.layout.variables[before].len().max(1));
            let slots = slots.take(
                self.rule_with_state(plan, name)
                    .map_or(1, |rule| 1 + rule.slots()),
            );
            let map = channels::kernel_rows(old, new, name).map_err(anyhow::Error::msg)?;
            let mut values = Vec::new();
            for (slot, old_values) in slots.enumerate() {
                let Some(map) = &map else {
                    values.extend_from_slice(old_values);
                    continue;
                };
                // With weights of zero, a new input changes no prediction.
                let first = slot.checked_sub(1).map(|at| variable.rule.initial_slot(at));
                let blank = vec![first.unwrap_or(0.0); variable.shape[1]];
                for row in map {
                    values.extend_from_slice(row.map_or(&blank, |row| {
                        &old_values[row * blank.len()..][..blank.len()]
                    }));
                }
            }
            writer.variable(number, values)?;
        }
        self.write_tables(plan, writer)
    }

    fn write_tables(&self, plan: &WarmStartPlan, writer: &mut Writer) -> Result<()> {
        let (was, new) = (&self.manifest.layout, &plan.model);
        // For each earlier table: today's, the ids that it gains, and how much of each row it takes.
        let mut targets = Vec::new();
        for (table, unknown) in was.tables.iter().zip(&self.dense.unknown_rows) {
            let Some(number) = new
                .layout
                .table_named(&table.name)
                .filter(|_| plan.taken.contains(&table.name))
            else {
                targets.push(None);
                continue;
            };
            let gained = channels::new_ids(&self.model, new, number);
            for id in gained.clone() {
                writer.row_unless_seeded(number, id, unknown)?;
            }
            let state = self.rule_with_state(plan, &table.name);
            let taken = state.map_or(table.dim, |_| table.row_len());
            targets.push(Some((number, gained, taken)));
        }
        if targets.iter().all(Option::is_none) {
            return Ok(());
        }
        self.dir.for_each_part(&self.manifest, |contents| {
            for rows in contents.rows.iter().chain(&contents.waiting) {
                let Some((number, gained, taken)) = &targets[rows.table] else {
                    continue;
                };
                let mut values = rows.values.chunks_exact(was.tables[rows.table].row_len());
                for (at, &id) in rows.ids.iter().enumerate() {
                    match (values.next(), rows.counts.get(at).copied()) {
                        _ if gained.contains(&id) => {}
                        (Some(row), seen) => writer.row(*number, id, &row[..*taken], seen)?,
                        (None, Some(seen)) => writer.waiting(*number, id, seen)?,
                        (None, None) => {}
                    }
                }
            }
            Ok(())
        })
    }
}
