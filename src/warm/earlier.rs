//! A source that is an earlier job's `model_dir`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::channels::{self, UNKNOWN_ID};
use super::writer::Writer;
use super::{Choice, Design, Offer, list, rule_of, table_named, variable_named};
use crate::checkpoint::{Manifest, ModelDir};
use crate::data::Survey;
use crate::job::{FeatureSpec, InitSpec, Job};
use crate::model::{Head, Init};
use crate::optim::{Method, Rule};
use crate::storage;

pub struct Earlier {
    dir: ModelDir,
    manifest: Manifest,
    design: Design,
    kept: Kept,
}

/// All of a checkpoint but its tables.
struct Kept {
    /// Each variable's weights, then each slot of its state.
    variables: Vec<Vec<f32>>,
    /// Each table's weights for the unknown id.
    unknown_rows: Vec<Vec<f32>>,
}

fn read_kept(dir: &ModelDir, manifest: &Manifest) -> Result<Kept> {
    let layout = &manifest.layout;
    let mut variables = Vec::from_iter(
        layout
            .variables
            .iter()
            .map(|variable| vec![0.0; variable.len() * (1 + variable.rule.slots())]),
    );
    let mut unknown_rows = Vec::from_iter(layout.tables.iter().map(|table| vec![0.0; table.dim]));
    for (table, row) in layout.tables.iter().zip(&mut unknown_rows) {
        table.init.fill_row(UNKNOWN_ID, row);
    }
    dir.each_portion(manifest, |portion| {
        for run in &portion.runs {
            let slots =
                variables[run.variable].chunks_exact_mut(layout.variables[run.variable].len());
            for (slot, values) in slots.zip(run.values.chunks_exact(run.len)) {
                slot[run.start..][..run.len].copy_from_slice(values);
            }
        }
        for rows in &portion.rows {
            if let Some((_, weights)) = rows.weights(layout).find(|&(id, _)| id == UNKNOWN_ID) {
                unknown_rows[rows.table].copy_from_slice(weights);
            }
        }
        Ok(())
    })?;
    Ok(Kept {
        variables,
        unknown_rows,
    })
}

impl Earlier {
    /// Takes the checkpoint that `predict` would.
    pub fn open(path: &str) -> Result<Self> {
        let dir = ModelDir::new(storage::open(path.as_ref()));
        ensure!(
            dir.record()?.is_some(),
            "it holds no job; name the model_dir that the earlier job was trained with"
        );
        let (record, manifest, kept) = dir.open_model(read_kept)?;
        let design = Design::new(&record.job, &record.survey)?;
        let (stated, saved) = (&design.graph.layout, &manifest.layout);
        ensure!(
            stated.names().eq(saved.names())
                && stated
                    .variables
                    .iter()
                    .zip(&saved.variables)
                    .all(|(a, b)| a.shape == b.shape),
            "its checkpoint {} is not of the model that its job.json describes",
            manifest.name
        );
        Ok(Self {
            dir,
            manifest,
            design,
            kept,
        })
    }

    pub fn bequeath(&self, job: &Job, survey: &mut Survey) -> Result<()> {
        survey.inherit(job, &self.design.job, &self.design.survey)
    }

    pub fn offer(&self, new: &Design, name: &str) -> Offer {
        self.compare(new, name).unwrap_or_else(Offer::Differs)
    }

    fn compare(&self, new: &Design, name: &str) -> Result<Offer, String> {
        let (old, was, is) = (&self.design, &self.manifest.layout, &new.graph.layout);
        let (old_shape, shape, fits);
        if let Some((before, now)) = variable_named(was, name).zip(variable_named(is, name)) {
            (old_shape, shape) = (
                was.variables[before].shape.clone(),
                is.variables[now].shape.clone(),
            );
            fits = channels::kernel_rows(old, new, name)
                .map(|map| map.is_some() || old_shape == shape);
        } else if let Some((before, now)) = table_named(was, name).zip(table_named(is, name)) {
            (old_shape, shape) = (vec![was.tables[before].dim], vec![is.tables[now].dim]);
            fits = channels::new_ids(old, new, now).map(|_| true);
        } else {
            return Ok(Offer::Missing);
        }
        let classes = [old, new].map(|design| design.head_of(name).map(Head::classes));
        Ok(match classes {
            _ if old_shape.last() != shape.last() => Offer::OtherOutputs(format!(
                "it had {} outputs and has {}",
                old_shape[old_shape.len() - 1],
                shape[shape.len() - 1]
            )),
            [Some(before), Some(now)] if before != now => {
                Offer::OtherOutputs("the classes have changed".into())
            }
            _ if fits? => Offer::Fits,
            _ => Offer::Differs(format!("its shape was {old_shape:?} and is {shape:?}")),
        })
    }

    /// What keeps the new model from predicting like the earlier one.
    pub fn cautions(&self, new: &Design, taken: &BTreeSet<String>) -> Vec<String> {
        let was = &self.manifest.layout;
        let redrawn = new.graph.layout.tables.iter().filter(|table| {
            let before = table_named(was, &table.name).map(|at| was.tables[at].init);
            let is_same = |init: Init| {
                init == table.init
                    || [init, table.init]
                        .iter()
                        .all(|init| init.distribution == InitSpec::Zeros)
            };
            taken.contains(&table.name) && !before.is_some_and(is_same)
        });
        let (redrawn, mut cautions) = (
            Vec::from_iter(redrawn.map(|table| table.name.as_str())),
            Vec::new(),
        );
        if !redrawn.is_empty() {
            cautions.push(format!("the seed or the init has changed, so ids without a row read other first values in {}", list(&redrawn)));
        }
        let meaning = |feature: &FeatureSpec| {
            (
                feature.log,
                feature.standardize,
                feature.part,
                feature.columns.clone(),
            )
        };
        for (is, was) in new
            .job
            .features
            .iter()
            .flat_map(|is| self.design.job.features.iter().map(move |was| (is, was)))
        {
            if is.name == was.name && meaning(is) != meaning(was) {
                cautions.push(format!(
                    "the feature {:?} now gives other numbers than its weights were trained on",
                    is.name
                ));
            }
        }
        let scaling = |head: &Head| (head.mean, head.deviation, head.log);
        if new
            .graph
            .heads
            .iter()
            .zip(&self.design.graph.heads)
            .any(|(is, was)| scaling(is) != scaling(was))
        {
            cautions.push(
                "a head's mean, deviation or log has changed, and its predictions with it".into(),
            );
        }
        cautions
    }

    /// The earlier rule, if its state means the same to today's.
    fn carried(&self, choice: &Choice, name: &str) -> Option<&Rule> {
        let (was, is) = (
            rule_of(&self.manifest.layout, name)?,
            rule_of(&choice.design.graph.layout, name)?,
        );
        let is_wanted =
            choice.design.job.warm_start.as_ref()?.optimizer_state && choice.taken.contains(name);
        (is_wanted && is.shares_state_with(was)).then_some(was)
    }

    pub fn adam_steps(&self, choice: &Choice) -> BTreeMap<String, u64> {
        let steps = |name: &String| {
            let rule = self
                .carried(choice, name)
                .filter(|rule| matches!(rule.method, Method::Adam { .. }))?;
            Some((
                name.clone(),
                rule.steps_before + self.manifest.ledger.count(),
            ))
        };
        choice.taken.iter().filter_map(steps).collect()
    }

    pub fn write(&self, choice: &Choice, writer: &mut Writer) -> Result<()> {
        let (old, new) = (&self.design, &choice.design);
        for (number, variable) in new.graph.layout.variables.iter().enumerate() {
            let name = &variable.name;
            let Some(before) =
                variable_named(&self.manifest.layout, name).filter(|_| choice.taken.contains(name))
            else {
                writer.fresh_variable(number)?;
                continue;
            };
            let slots = self.kept.variables[before]
                .chunks_exact(self.manifest.layout.variables[before].len());
            let slots = slots.take(
                self.carried(choice, name)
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
                let blank = vec![
                    slot.checked_sub(1)
                        .map_or(0.0, |slot| variable.rule.initial_slot(slot));
                    variable.shape[1]
                ];
                for row in map {
                    values.extend_from_slice(row.map_or(&blank, |row| {
                        &old_values[row * blank.len()..][..blank.len()]
                    }));
                }
            }
            writer.variable(number, values)?;
        }
        self.write_tables(choice, writer)
    }

    fn write_tables(&self, choice: &Choice, writer: &mut Writer) -> Result<()> {
        let (was, new) = (&self.manifest.layout, &choice.design);
        // For each earlier table: today's, the ids that it gains, and how much of each row it takes.
        let mut targets = Vec::new();
        for (table, unknown) in was.tables.iter().zip(&self.kept.unknown_rows) {
            let Some(number) = table_named(&new.graph.layout, &table.name)
                .filter(|_| choice.taken.contains(&table.name))
            else {
                targets.push(None);
                continue;
            };
            let gained =
                channels::new_ids(&self.design, new, number).map_err(anyhow::Error::msg)?;
            for id in gained.clone() {
                writer.row_unless_seeded(number, id, unknown)?;
            }
            targets.push(Some((
                number,
                gained,
                self.carried(choice, &table.name)
                    .map_or(table.dim, |_| table.row_len()),
            )));
        }
        if targets.iter().all(Option::is_none) {
            return Ok(());
        }
        self.dir.each_portion(&self.manifest, |portion| {
            for rows in portion.rows.iter().chain(&portion.waiting) {
                let Some((number, gained, taken)) = &targets[rows.table] else {
                    continue;
                };
                let mut values = rows.values.chunks_exact(was.tables[rows.table].row_len());
                for (at, &id) in rows.ids.iter().enumerate() {
                    match (values.next(), rows.sightings.get(at).copied()) {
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
