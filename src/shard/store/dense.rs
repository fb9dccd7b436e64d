//! A shard's slice of the dense variables.

use std::iter::repeat_n;
use std::ops::Range;

use parking_lot::RwLock;

use super::Contribution;
use super::budget::Budget;
use super::snapshot::Run;
use crate::kernels;
use crate::model::{Layout, Variable};

/// Weights under one lock: few enough that a sum of lanes stays in cache until it is applied.
const STRIPE_LEN: usize = 16 * 1024;

pub struct Dense {
    stripes: Vec<Stripe>,
    len: usize,
    /// The rest is frozen.
    trained_len: usize,
}

/// Consecutive elements of one variable.
pub struct Stripe {
    variable: usize,
    /// The place of the first element in the variable.
    start: usize,
    /// The place of the elements in the shard's slice.
    in_shard: Range<usize>,
    cells: RwLock<Cells>,
}

struct Cells {
    /// The weights, then each slot of optimizer state.
    values: Vec<f32>,
    frozen: Frozen,
}

/// Where the snapshot's version of a stripe is.
#[derive(Default)]
enum Frozen {
    #[default]
    NotNeeded,
    Unchanged,
    Copied(Vec<f32>),
}

impl Dense {
    pub fn new(layout: &Layout, held: Range<usize>) -> Self {
        let mut stripes = Vec::new();
        for (number, variable) in layout.variables.iter().enumerate() {
            let end = held.end.min(variable.offset + variable.len());
            for first in (held.start.max(variable.offset)..end).step_by(STRIPE_LEN) {
                let len = STRIPE_LEN.min(end - first);
                let start = first - variable.offset;
                stripes.push(Stripe {
                    variable: number,
                    start,
                    in_shard: first - held.start..first - held.start + len,
                    cells: RwLock::new(Cells::initial(variable, start, len)),
                });
            }
        }
        Self {
            stripes,
            len: held.len(),
            trained_len: layout.trained_len().clamp(held.start, held.end) - held.start,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn stripes(&self) -> &[Stripe] {
        &self.stripes
    }

    pub fn trained_len(&self) -> usize {
        self.trained_len
    }

    /// `range` starts and ends with a stripe.
    pub fn pull(&self, range: Range<usize>) -> Vec<f32> {
        let mut weights = kernels::recycled(range.len());
        let mut rest = &mut weights[..];
        let stripes = self
            .stripes
            .iter()
            .filter(|stripe| range.contains(&stripe.in_shard.start));
        let pieces = stripes
            .filter_map(|stripe| Some((stripe, rest.split_off_mut(..stripe.in_shard.len())?)));
        kernels::share(range.len(), pieces, |(stripe, out)| {
            out.copy_from_slice(&stripe.cells.read().values[..out.len()])
        });
        weights
    }

    pub fn apply(
        &self,
        layout: &Layout,
        t: u64,
        rate_factor: f32,
        parts: &[&Contribution],
        budget: &Budget,
    ) {
        let trained = &self.stripes[..self
            .stripes
            .partition_point(|stripe| stripe.in_shard.start < self.trained_len)];
        let pieces = trained
            .chunk_by(|a, b| a.variable == b.variable)
            .flat_map(|stripes| {
                let update = layout.variables[stripes[0].variable]
                    .rule
                    .at_step(t)
                    .scaled(rate_factor);
                stripes.iter().map(move |stripe| (stripe, update))
            });
        kernels::share(self.trained_len, pieces, |(stripe, update)| {
            let mut sum = Vec::new();
            let gradient = weighted_sum(parts, &stripe.in_shard, &mut sum);
            let mut cells = stripe.cells.write();
            if let Frozen::Unchanged = cells.frozen {
                budget.add_copy(size_of_val(&*cells.values));
                cells.frozen = Frozen::Copied(cells.values.clone());
            }
            let (weights, state) = cells.values.split_at_mut(gradient.len());
            update.apply(weights, state, gradient);
        });
    }

    /// Takes the elements of `run` that lie in this shard.
    pub fn load(&self, run: &Run) {
        let before = |stripe: &Stripe| (stripe.variable, stripe.end()) <= (run.variable, run.start);
        let run_end = run.start + run.len;
        let overlapping = self.stripes[self.stripes.partition_point(before)..]
            .iter()
            .take_while(|stripe| stripe.variable == run.variable && stripe.start < run_end);
        for stripe in overlapping {
            let first = stripe.start.max(run.start);
            let len = stripe.end().min(run_end) - first;
            let mut cells = stripe.cells.write();
            let slots = cells.values.chunks_exact_mut(stripe.in_shard.len());
            for (ours, saved) in slots.zip(run.values.chunks_exact(run.len)) {
                ours[first - stripe.start..][..len]
                    .copy_from_slice(&saved[first - run.start..][..len]);
            }
        }
    }
}

fn weighted_sum<'a>(
    parts: &[&Contribution<'a>],
    range: &Range<usize>,
    sum: &'a mut Vec<f32>,
) -> &'a [f32] {
    let first = &parts[0].dense[range.clone()];
    if parts.len() == 1 && parts[0].weight == 1.0 {
        return first;
    }
    sum.resize(range.len(), 0.0);
    kernels::scale_into(sum, first, parts[0].weight);
    for part in &parts[1..] {
        kernels::add_scaled(sum, &part.dense[range.clone()], part.weight);
    }
    sum
}

impl Stripe {
    fn end(&self) -> usize {
        self.start + self.in_shard.len()
    }

    pub fn set_frozen(&self, frozen: bool, budget: &Budget) {
        let next = if frozen {
            Frozen::Unchanged
        } else {
            Frozen::NotNeeded
        };
        if let Frozen::Copied(copy) = std::mem::replace(&mut self.cells.write().frozen, next) {
            budget.remove_copy(size_of_val(&*copy));
        }
    }

    /// The stripe as it was frozen. Later writes copy nothing.
    pub fn drain(&self, budget: &Budget) -> Run<'static> {
        let mut cells = self.cells.write();
        let values = if let Frozen::Copied(copy) = std::mem::take(&mut cells.frozen) {
            budget.remove_copy(size_of_val(&*copy));
            copy
        } else {
            cells.values.clone()
        };
        Run {
            variable: self.variable,
            start: self.start,
            len: self.in_shard.len(),
            values: values.into(),
        }
    }
}

impl Cells {
    fn initial(variable: &Variable, start: usize, len: usize) -> Self {
        let slots = variable.rule.slots();
        let mut values = Vec::with_capacity(len * (1 + slots));
        values.resize(len, 0.0);
        variable.init.fill(start as u64, &mut values);
        for slot in 0..slots {
            values.extend(repeat_n(variable.rule.initial_slot(slot), len));
        }
        let frozen = Frozen::NotNeeded;
        Self { values, frozen }
    }
}
