//! From the shards' weights to each shard's gradient.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::clip::clip;
use super::local_steps::{self, LocalState};
use super::{StepInput, WorkerContext};
use crate::distributed::control::{Computed, Pulled};
use crate::distributed::protocol::{Blob, Gradient, TableIds};
use crate::engine::{Inputs, Window};
use crate::job::{Precision, WindowKind};
use crate::kernels::all_finite;
use crate::model::{Gradients, MetricAccumulator, TrainOutput, Weights};

/// One tensor of every shard's answer, joined. With one shard nothing is copied.
/// Each piece comes with the number of its values that may be rounded.
fn joined<'a>(
    pieces: impl Iterator<Item = (&'a Blob, usize)>,
    len: usize,
    wire: Precision,
) -> Result<Cow<'a, [f32]>> {
    let pieces: Vec<_> = pieces.collect();
    let values = match (&pieces[..], wire) {
        ([(only, _)], Precision::F32) => Cow::Borrowed(only.values()),
        _ => {
            let mut values = Vec::with_capacity(len);
            pieces
                .iter()
                .for_each(|(piece, rounded)| piece.decode_into(wire, *rounded, &mut values));
            Cow::Owned(values)
        }
    };
    ensure!(
        values.len() == len,
        "the shards sent {} weights in place of {len}",
        values.len()
    );
    Ok(values)
}

impl StepInput {
    pub fn compute(&self, pulled: &Pulled, step: u64, lane: u32) -> Result<Computed> {
        let (context, train) = (&self.context, &self.context.job.train);
        if self.batches.is_empty() {
            return Ok(Computed {
                gradients: vec![Gradient::default(); context.shards],
                ..Computed::default()
            });
        }
        if train.step_delay_ms > 0 {
            let delay = train.step_delay_ms * self.batches.len() as u64;
            std::thread::sleep(Duration::from_millis(delay));
        }
        if let Some(followed) = &context.followed {
            followed.score(self, pulled, step)?;
        }
        let mut out = Gradients::new(&context.layout);
        let TrainOutput { loss, watched } = self.with_weights(pulled, train.wire, |weights| {
            self.clipped_gradients(weights, step, lane, &mut out)
        })?;
        if let Some(rate) = train.lane_rates.get(lane as usize) {
            // The shards take the mean of the lanes, and the rule asks for their sum.
            let factor = rate * train.lane_rates.len() as f32;
            out.trainable().flatten().for_each(|value| *value *= factor);
        }
        let shown = watched.iter().map(|(_, values)| values);
        // A buffer may be a mask of infinities.
        let dense = &out.dense[..context.layout.rounded_in(0..out.dense.len())];
        let is_finite =
            all_finite(dense) && out.tables.iter().chain(shown).all(|it| all_finite(it));
        ensure!(
            loss.is_finite() && is_finite,
            "the loss ({loss}) or its gradient is NaN or infinite at step {step}, so it was not \
             applied; lower optimizer.learning_rate, or standardise the features"
        );
        Ok(Computed {
            gradients: self.split(out),
            loss,
            watched,
        })
    }

    pub fn score(&self, pulled: &Pulled) -> Result<MetricAccumulator> {
        let engine = &self.context.engine;
        let (batch, lookup) = self.batches.first().context("it has no batch")?;
        let outputs = self.with_weights(pulled, Precision::F32, |weights| {
            engine.outputs(Inputs {
                batch,
                lookup,
                weights,
            })
        })?;
        Ok(engine.description().score(outputs, batch))
    }

    pub(super) fn with_weights<T>(
        &self,
        pulled: &Pulled,
        wire: Precision,
        call: impl FnOnce(Weights) -> Result<T>,
    ) -> Result<T> {
        let (layout, answers) = (&self.context.layout, pulled.answers.iter());
        let rows = (answers.clone().zip(&self.ids)).map(|(answer, ids)| {
            let rows = answer
                .rows
                .get(pulled.position)
                .map(|rows| (rows, usize::MAX));
            let lens =
                (layout.tables.iter().zip(ids.tables())).map(|(table, ids)| ids.len() * table.dim);
            joined(rows.into_iter(), lens.sum(), wire)
        });
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let mut rests = Vec::from_iter(rows.iter().map(|rows| &rows[..]));
        let tables = Vec::from_iter(layout.tables.iter().enumerate().map(|(index, table)| {
            let pieces = (rests.iter_mut().zip(&self.ids))
                .filter_map(|(rest, ids)| rest.split_off(..ids.table(index).len() * table.dim));
            match Vec::from_iter(pieces)[..] {
                [only] => Cow::Borrowed(only),
                ref pieces => Cow::Owned(pieces.concat()),
            }
        }));
        let rounded =
            (0..self.context.shards).map(|shard| layout.rounded_in(self.trained_range(shard)));
        let dense = joined(
            answers.map(|of| &of.dense).zip(rounded),
            layout.trained_len(),
            wire,
        )?;
        ensure!(
            dense.len() + pulled.frozen.len() == layout.dense_len(),
            "the shards sent {} frozen weights, which is not the model's number",
            pulled.frozen.len()
        );
        call(Weights {
            layout,
            dense: &dense,
            frozen: &pulled.frozen,
            tables: &tables,
        })
    }

    /// Of the one batch, or of the window.
    fn clipped_gradients(
        &self,
        weights: Weights,
        step: u64,
        lane: u32,
        out: &mut Gradients,
    ) -> Result<TrainOutput> {
        let WorkerContext {
            job, engine, plan, ..
        } = &*self.context;
        let number = plan.batch_number(step, lane);
        if !job.has_windows() {
            let (batch, lookup) = &self.batches[0];
            let inputs = Inputs {
                batch,
                lookup,
                weights,
            };
            let output = engine.gradients(inputs, number, out)?;
            clip(out, |table| lookup.by_first_use(table), &job.optimizer);
            return Ok(output);
        }
        let ids = (0..weights.tables.len()).map(|table| self.ids_in(table).copied().collect());
        let window = Window {
            job,
            batches: &self.batches,
            ids: &Vec::from_iter(ids),
            rules: &self.context.local_rules,
            step,
            first_batch_number: number,
        };
        let output = match engine.python() {
            Some(python) => python.window(&window, weights, out)?,
            None => {
                let mut local = self.context.local.lock();
                // The bits must not depend on which worker held the lane before.
                if job.train.is_sync() {
                    *local = LocalState::default();
                }
                local_steps::run(&window, &**engine, &mut local, weights, out)?
            }
        };
        if job.train.window == WindowKind::Accumulate {
            let by_id = |table: usize| {
                let mut rows = Vec::from_iter(0..window.ids[table].len());
                rows.sort_unstable_by_key(|&row| window.ids[table][row]);
                rows
            };
            clip(out, by_id, &job.optimizer);
        }
        Ok(output)
    }

    /// The part of the flat vector that a shard holds and that is not frozen.
    fn trained_range(&self, shard: usize) -> Range<usize> {
        let WorkerContext { layout, shards, .. } = &*self.context;
        let [trained, _] = layout.slices(shard, *shards);
        trained
    }

    /// One for each shard.
    fn split(&self, gradients: Gradients) -> Vec<Gradient> {
        let (layout, wire) = (gradients.layout, self.context.job.train.wire);
        let dense = Blob::recycling(gradients.dense);
        // A frozen table has no rows here.
        let mut rests = Vec::from_iter(gradients.tables.iter().map(Vec::as_slice));
        let of_shard = |(shard, pulled): (usize, &TableIds)| {
            let tables = layout.tables.iter().zip(pulled.tables());
            let ids = Vec::from_iter(
                tables.map(|(table, ids)| if table.rule.is_frozen() { &[] } else { ids }),
            );
            let rows = (rests.iter_mut().zip(&layout.tables).zip(&ids))
                .filter_map(|((rest, table), ids)| rest.split_off(..ids.len() * table.dim));
            let range = self.trained_range(shard);
            Gradient {
                dense: match wire {
                    Precision::F32 => dense.floats(range),
                    Precision::Bf16 => {
                        Blob::bf16(&dense.values()[range.clone()], layout.rounded_in(range))
                    }
                },
                rows: Blob::encode(Vec::from_iter(rows).concat(), wire),
                ids: TableIds::new(ids.into_iter()),
                counts: self.counts[shard].clone(),
                skipped: gradients.skipped.clone(),
            }
        };
        self.ids.iter().enumerate().map(of_shard).collect()
    }
}
