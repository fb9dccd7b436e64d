//! A worker's reading and computing.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::control::{Blueprint, Computed, Kit, MemberDone, MemberWork, Pulled, Unit};
use crate::data::{self, Batch, Dataset, Split};
use crate::job::{Job, Mode, Wire};
use crate::kernels::all_finite;
use crate::model::{Gradients, LocalState, Pass, Tally, Weights, Window};
use crate::plan::Selection;
use crate::protocol::{Blob, Brief, Chore, Code, Finding, Outcome, Tensors};
use crate::shard::dense_range;

/// Computing takes `slowdown` times as long as it would.
pub fn run(work: MemberWork, slowdown: f64) -> Result<MemberDone, Outcome> {
    let (code, result) = match work {
        MemberWork::Equip { brief, data_root } => (
            Code::BadInput,
            equip(&brief, &data_root).map(MemberDone::Equipped),
        ),
        MemberWork::Scan {
            chore,
            job,
            data_root,
        } => (
            Code::BadInput,
            scan(&chore, &job, Path::new(&data_root)).map(MemberDone::Found),
        ),
        MemberWork::Read { kit, steps, lane } => (
            Code::BadInput,
            read(&kit, steps, lane).map(MemberDone::Read),
        ),
        MemberWork::ReadEval { kit, batch } => (
            Code::BadInput,
            read_eval(&kit, batch).map(|unit| MemberDone::Read(vec![unit])),
        ),
        MemberWork::Compute {
            kit,
            unit,
            pulled,
            step,
            lane,
        } => {
            let start = Instant::now();
            let computed = compute(&kit, &unit, &pulled, step, lane);
            if slowdown > 1.0 {
                std::thread::sleep(start.elapsed().mul_f64(slowdown - 1.0));
            }
            (Code::Failed, computed.map(MemberDone::Computed))
        }
        MemberWork::Evaluate { kit, unit, pulled } => (
            Code::Failed,
            evaluate(&kit, &unit, &pulled)
                .map(Finding::Tally)
                .map(MemberDone::Found),
        ),
    };
    result.map_err(|error| Outcome::from_error(code, &error))
}

pub fn equip(brief: &Brief, data_root: &str) -> Result<Arc<Kit>> {
    let survey = brief.survey.clone().context("the leader sent no survey")?;
    let blueprint = Blueprint::new(brief.job.clone(), survey)?;
    let dataset = Dataset::open(&blueprint.job, &blueprint.survey, Path::new(data_root))?;
    Ok(Arc::new(Kit {
        blueprint,
        dataset,
        shards: brief.shards,
        workspace: Default::default(),
        local: Default::default(),
    }))
}

fn scan(chore: &Chore, job: &Job, root: &Path) -> Result<Finding> {
    match chore {
        Chore::Survey(file) => data::survey_file(job, root, file)
            .map(Box::new)
            .map(Finding::Survey),
        _ => data::list_files(job, root).map(Finding::Files),
    }
}

fn read(kit: &Kit, steps: Range<u64>, lane: u32) -> Result<Vec<Arc<Unit>>> {
    let Blueprint { job, plan, .. } = &kit.blueprint;
    ensure!(
        lane < plan.lanes() && plan.is_in_one_task(&steps),
        "the leader asked for steps {steps:?} of lane {lane}, which are not in one task of the plan"
    );
    let (count, window) = (
        (steps.end - steps.start) as usize,
        job.train.local_steps as usize,
    );
    if !job.has_data() {
        return Ok(vec![
            Unit::new(kit, vec![Batch::without_data(); window]);
            count
        ]);
    }
    let Selection { spans, order } = plan.select(steps.clone(), lane);
    let number = |batch: u64| {
        plan.batch_number(steps.start + batch / window as u64, lane) + batch % window as u64
    };
    let batches =
        kit.dataset
            .training_batches(&spans, &order, job.train.batch_size as usize, number)?;
    // In an epoch's last step the lane may be short, or empty.
    let mut batches = batches.into_iter();
    Ok((0..count)
        .map(|_| Unit::new(kit, batches.by_ref().take(window).collect()))
        .collect())
}

pub fn read_eval(kit: &Kit, batch: usize) -> Result<Arc<Unit>> {
    let batches = kit.blueprint.plan.eval_batches();
    ensure!(
        batch < batches,
        "there is no evaluation batch {batch} of {batches}"
    );
    if !kit.blueprint.job.has_data() {
        return Ok(Unit::new(kit, vec![Batch::without_data()]));
    }
    let Selection { spans, order } = kit.blueprint.plan.select_eval(batch);
    Ok(Unit::new(
        kit,
        kit.dataset
            .batches(Split::Eval, &spans, &order, order.len())?,
    ))
}

/// One tensor of every shard's answer, joined. With one shard nothing is copied.
fn joined(pulled: &Pulled, tensor: usize, len: usize, wire: Wire) -> Result<Cow<'_, [f32]>> {
    let pieces: Vec<_> = pulled
        .answers
        .iter()
        .filter_map(|answer| answer.0.get(tensor))
        .collect();
    let values = match (&pieces[..], wire) {
        ([only], Wire::F32) => Cow::Borrowed(only.values()),
        _ => {
            let mut values = Vec::with_capacity(len);
            pieces
                .iter()
                .for_each(|piece| piece.decode_into(wire, &mut values));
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

fn with_weights<T>(
    kit: &Kit,
    unit: &Unit,
    pulled: &Pulled,
    wire: Wire,
    apply: impl FnOnce(Weights) -> T,
) -> Result<T> {
    let layout = kit.blueprint.model.layout();
    let first = 1 + pulled.position * layout.tables.len();
    let rows = layout.tables.iter().enumerate().map(|(index, table)| {
        joined(
            pulled,
            first + index,
            unit.ids_in(index).count() * table.dim,
            wire,
        )
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    let rows: Vec<&[f32]> = rows.iter().map(AsRef::as_ref).collect();
    let dense = joined(pulled, 0, layout.trained_len(), wire)?;
    ensure!(
        dense.len() + pulled.frozen.len() == layout.dense_len(),
        "the shards sent {} frozen weights, which is not the model's number",
        pulled.frozen.len()
    );
    Ok(apply(Weights {
        dense: &dense,
        frozen: &pulled.frozen,
        rows: &rows,
    }))
}

fn gradients(
    kit: &Kit,
    unit: &Unit,
    weights: Weights,
    first_batch_number: u64,
) -> (Pass, Gradients) {
    let Blueprint { job, model, .. } = &kit.blueprint;
    let (mut workspace, mut out) = (kit.workspace.lock(), Gradients::default());
    if job.train.local_steps == 1 {
        let (batch, lookup) = &unit.batches[0];
        return (
            model.gradients(
                &mut workspace,
                batch,
                lookup,
                weights,
                first_batch_number,
                &mut out,
            ),
            out,
        );
    }
    let mut local = kit.local.lock();
    // The bits must not depend on which worker held the lane before.
    if kit.blueprint.mode() == Mode::Sync {
        *local = LocalState::default();
    }
    let ids: Vec<_> = (0..weights.rows.len())
        .map(|table| unit.ids_in(table).copied().collect())
        .collect();
    let window = Window {
        batches: &unit.batches,
        ids: &ids,
        first_batch_number,
        optimizer: job.train.local_optimizer.as_ref().unwrap_or(&job.optimizer),
        sum: job.train.window,
    };
    (
        model.window_gradients(&mut workspace, &mut local, &window, weights, &mut out),
        out,
    )
}

fn compute(kit: &Kit, unit: &Unit, pulled: &Pulled, step: u64, lane: u32) -> Result<Computed> {
    let Blueprint {
        job: Job { train, .. },
        plan,
        ..
    } = &kit.blueprint;
    if unit.batches.is_empty() {
        return Ok(Computed {
            gradients: vec![Tensors::default(); kit.shards],
            pass: None,
        });
    }
    if train.step_delay_ms > 0 {
        std::thread::sleep(Duration::from_millis(
            train.step_delay_ms * unit.batches.len() as u64,
        ));
    }
    let number = plan.batch_number(step, lane);
    let (pass, mut out) = with_weights(kit, unit, pulled, train.wire, |weights| {
        gradients(kit, unit, weights, number)
    })?;
    if let Some(rate) = train.lane_rates.get(lane as usize) {
        // The shards take the mean of the lanes, and the rule asks for their sum.
        let factor = rate * train.lane_rates.len() as f32;
        out.of_optimized(kit.blueprint.model.layout())
            .flatten()
            .for_each(|value| *value *= factor);
    }
    let watched = pass.watched.iter().map(|(_, values)| values);
    let is_finite = out
        .rows
        .iter()
        .chain([&out.dense])
        .chain(watched)
        .all(|values| all_finite(values));
    ensure!(
        pass.loss.is_finite() && is_finite,
        "the loss ({}) or its gradient is NaN or infinite at step {step}, so it was not applied; \
         lower optimizer.learning_rate, or standardise the features",
        pass.loss
    );
    Ok(Computed {
        gradients: split(kit, unit, out),
        pass: Some(pass),
    })
}

/// For each shard: its slice of the dense gradient, then its ids and rows of each table, then any counts.
fn split(kit: &Kit, unit: &Unit, gradients: Gradients) -> Vec<Tensors> {
    let (layout, wire) = (kit.blueprint.model.layout(), kit.blueprint.job.train.wire);
    let trained = gradients.dense.len();
    let dense = Blob::encode(gradients.dense, wire);
    let slice = |shard| {
        let held = dense_range(layout.dense_len(), shard, kit.shards);
        dense.floats(held.start.min(trained)..held.end.min(trained), wire)
    };
    let mut shards: Vec<_> = (0..kit.shards)
        .map(|shard| Tensors(vec![slice(shard)]))
        .collect();
    for (index, (table, rows)) in layout.tables.iter().zip(gradients.rows).enumerate() {
        let (rows, mut start) = (Blob::encode(rows, wire), 0);
        for (tensors, ids) in shards.iter_mut().zip(&unit.ids) {
            let ids = if table.rule.is_frozen() {
                Blob::default()
            } else {
                ids[index].clone()
            };
            let end = start + ids.values::<u64>().len() * table.dim;
            tensors.0.extend([ids, rows.floats(start..end, wire)]);
            start = end;
        }
    }
    for (tensors, counts) in shards.iter_mut().zip(&unit.counts) {
        tensors.0.extend_from_slice(counts);
    }
    shards
}

pub fn evaluate(kit: &Kit, unit: &Unit, pulled: &Pulled) -> Result<Tally> {
    let (batch, lookup) = unit
        .batches
        .first()
        .context("an evaluation batch is empty")?;
    with_weights(kit, unit, pulled, Wire::F32, |weights| {
        kit.blueprint
            .model
            .evaluate(&mut kit.workspace.lock(), batch, lookup, weights)
    })
}
