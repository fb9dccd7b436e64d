//! A worker's reading and computing.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::control::{Blueprint, Computed, Kit, MemberDone, MemberWork, Pulled, Unit};
use crate::data::{self, Batch, Dataset, Split};
use crate::job::Job;
use crate::kernels::all_finite;
use crate::model::{Gradients, Weights};
use crate::plan::Selection;
use crate::protocol::{Blob, Brief, Chore, Code, Finding, Outcome, Tensors};
use crate::shard::dense_range;

pub fn run(work: MemberWork) -> Result<MemberDone, Outcome> {
    let (code, result) = match work {
        MemberWork::Equip { brief, data_root } => (Code::BadInput, equip(*brief, &data_root)),
        MemberWork::Scan {
            chore,
            job,
            data_root,
        } => (
            Code::BadInput,
            scan(&chore, &job, Path::new(&data_root)).map(MemberDone::Found),
        ),
        MemberWork::Read { kit, steps, lane } => (Code::BadInput, read(&kit, steps, lane)),
        MemberWork::ReadEval { kit, batch } => (Code::BadInput, read_eval(&kit, batch)),
        MemberWork::Compute {
            kit,
            unit,
            pulled,
            step,
            lane,
        } => (
            Code::Failed,
            compute(&kit, &unit, &pulled, step, lane).map(MemberDone::Computed),
        ),
        MemberWork::Evaluate { kit, unit, pulled } => {
            (Code::Failed, evaluate(&kit, &unit, &pulled))
        }
    };
    result.map_err(|error| Outcome::from_error(code, &error))
}

fn equip(brief: Brief, data_root: &str) -> Result<MemberDone> {
    let blueprint = Blueprint::new(
        brief.job,
        brief.survey.context("the leader sent no survey")?,
    )?;
    let dataset = Dataset::open(&blueprint.job, &blueprint.survey, Path::new(data_root))?;
    let kit = Kit {
        blueprint,
        dataset,
        shards: brief.shards,
        workspace: Default::default(),
    };
    Ok(MemberDone::Equipped(Arc::new(kit)))
}

fn scan(chore: &Chore, job: &Job, root: &Path) -> Result<Finding> {
    match chore {
        Chore::Survey(file) => data::survey_file(job, root, file).map(Finding::Survey),
        _ => data::list_files(job, root).map(Finding::Files),
    }
}

fn read(kit: &Kit, steps: Range<u64>, lane: u32) -> Result<MemberDone> {
    let Blueprint { job, plan, .. } = &kit.blueprint;
    let count = (steps.end - steps.start) as usize;
    if !job.has_data() {
        return Ok(MemberDone::Read(vec![
            unit(kit, Batch::without_data());
            count
        ]));
    }
    let Selection { spans, order } = plan.select(steps, lane);
    let mut batches =
        kit.dataset
            .batches(Split::Train, &spans, &order, job.train.batch_size as usize)?;
    // The lane may be empty in an epoch's last step.
    batches.resize_with(count, Batch::default);
    Ok(MemberDone::Read(
        batches.into_iter().map(|batch| unit(kit, batch)).collect(),
    ))
}

fn read_eval(kit: &Kit, batch: usize) -> Result<MemberDone> {
    let batches = if kit.blueprint.job.has_data() {
        let Selection { spans, order } = kit.blueprint.plan.select_eval(batch);
        kit.dataset
            .batches(Split::Eval, &spans, &order, order.len())?
    } else {
        vec![Batch::without_data()]
    };
    Ok(MemberDone::Read(
        batches.into_iter().map(|batch| unit(kit, batch)).collect(),
    ))
}

fn unit(kit: &Kit, batch: Batch) -> Arc<Unit> {
    let model = &kit.blueprint.model;
    let lookup = (batch.rows > 0).then(|| model.lookup(&batch, kit.shards));
    let ids_of = |shard: usize, table: usize| {
        let ids = lookup
            .as_ref()
            .map(|lookup| &lookup.ids[table][lookup.range(table, shard)]);
        Blob::new(ids.unwrap_or_default().to_vec())
    };
    let tables = 0..model.layout().tables.len();
    let ids =
        (0..kit.shards).map(|shard| tables.clone().map(|table| ids_of(shard, table)).collect());
    Arc::new(Unit {
        ids: ids.collect(),
        batch,
        lookup,
    })
}

/// One tensor of every shard's answer, joined. With one shard nothing is copied.
fn joined(pulled: &Pulled, tensor: usize, len: usize) -> Result<Cow<'_, [f32]>> {
    let pieces = pulled
        .answers
        .iter()
        .filter_map(|answer| answer.0.get(tensor))
        .map(Blob::values);
    let values = match &pieces.collect::<Vec<&[f32]>>()[..] {
        [only] => Cow::Borrowed(*only),
        pieces => Cow::Owned(pieces.concat()),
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
    apply: impl FnOnce(Weights) -> T,
) -> Result<T> {
    let layout = kit.blueprint.model.layout();
    let first = 1 + pulled.position * layout.tables.len();
    let rows = layout.tables.iter().enumerate().map(|(index, table)| {
        let ids = unit
            .lookup
            .as_ref()
            .map_or(0, |lookup| lookup.ids[index].len());
        joined(pulled, first + index, ids * table.dim)
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    let rows: Vec<&[f32]> = rows.iter().map(AsRef::as_ref).collect();
    Ok(apply(Weights {
        dense: &joined(pulled, 0, layout.dense_len())?,
        rows: &rows,
    }))
}

fn compute(kit: &Kit, unit: &Unit, pulled: &Pulled, step: u64, lane: u32) -> Result<Computed> {
    let Blueprint {
        job, model, plan, ..
    } = &kit.blueprint;
    if job.train.step_delay_ms > 0 {
        std::thread::sleep(Duration::from_millis(job.train.step_delay_ms));
    }
    let Some(lookup) = &unit.lookup else {
        return Ok(Computed {
            gradients: vec![Tensors::default(); kit.shards],
            pass: None,
        });
    };
    let (mut out, number) = (Gradients::default(), plan.batch_number(step, lane));
    let pass = with_weights(kit, unit, pulled, |weights| {
        model.gradients(
            &mut kit.workspace.lock(),
            &unit.batch,
            lookup,
            weights,
            number,
            &mut out,
        )
    })?;
    let watched = pass.watched.iter().map(|(_, values)| values);
    let is_finite = out
        .rows
        .iter()
        .chain([&out.dense])
        .chain(watched)
        .all(|values| all_finite(values));
    if !pass.loss.is_finite() || !is_finite {
        bail!(
            "the loss ({}) or its gradient is NaN or infinite at step {step}, so it was not applied; \
             lower optimizer.learning_rate, or standardise the features",
            pass.loss
        );
    }

    let layout = model.layout();
    let dense = Blob::new(out.dense);
    let rows: Vec<_> = out.rows.into_iter().map(Blob::new).collect();
    let for_shard = |shard: usize| {
        let mut tensors =
            vec![dense.slice::<f32>(dense_range(layout.dense_len(), shard, kit.shards))];
        for (index, table) in layout.tables.iter().enumerate() {
            let ids = lookup.range(index, shard);
            tensors.push(unit.ids[shard][index].clone());
            tensors.push(rows[index].slice::<f32>(ids.start * table.dim..ids.end * table.dim));
        }
        Tensors(tensors)
    };
    Ok(Computed {
        gradients: (0..kit.shards).map(for_shard).collect(),
        pass: Some(pass),
    })
}

fn evaluate(kit: &Kit, unit: &Unit, pulled: &Pulled) -> Result<MemberDone> {
    let lookup = unit
        .lookup
        .as_ref()
        .context("an evaluation batch is empty")?;
    let tally = with_weights(kit, unit, pulled, |weights| {
        kit.blueprint
            .model
            .evaluate(&mut kit.workspace.lock(), &unit.batch, lookup, weights)
    })?;
    Ok(MemberDone::Found(Finding::Tally(tally)))
}
