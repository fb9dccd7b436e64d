//! A shard's slice of the dense variables.

use std::iter::repeat_n;
use std::ops::Range;

use parking_lot::{Mutex, RwLock};

use super::ShardGradient;
use super::budget::Budget;
use super::snapshot::DenseSlice;
use crate::distributed::variables::{Layout, Variable};
use crate::kernels;
use crate::optim::{Method, Update};

/// Weights under one lock: few enough that a sum of lanes stays in cache until it is applied.
pub const STRIPE_LEN: usize = 16 * 1024;

pub struct Dense {
    stripes: Vec<Stripe>,
    len: usize,
    /// The rest is frozen.
    trained_len: usize,
    /// For each of the model's variables, the steps that gave it no gradient. Empty until one has.
    pub skipped_steps: Mutex<Vec<u64>>,
}

/// Consecutive elements of one variable.
pub struct Stripe {
    variable: usize,
    /// The place of the first element in the variable.
    start: usize,
    /// The place of the elements in the shard's slice.
    in_shard: Range<usize>,
    data: RwLock<StripeData>,
}

struct StripeData {
    /// The weights, then each slot of optimizer state.
    values: Vec<f32>,
    snapshot: InSnapshot,
}

/// Where the snapshot's version of a stripe is.
#[derive(Default)]
enum InSnapshot {
    #[default]
    NotNeeded,
    Unchanged,
    Copied(Vec<f32>),
}

impl Dense {
    pub fn new(layout: &Layout, held: &[Range<usize>; 2]) -> Self {
        let (mut stripes, mut placed) = (Vec::new(), 0);
        for (number, variable) in layout.variables.iter().enumerate() {
            let own = variable.range_in(held);
            for first in own.clone().step_by(STRIPE_LEN) {
                let len = STRIPE_LEN.min(own.end - first);
                let start = first - variable.offset;
                stripes.push(Stripe {
                    variable: number,
                    start,
                    in_shard: placed..placed + len,
                    data: RwLock::new(StripeData::initial(variable, start, len)),
                });
                placed += len;
            }
        }
        Self {
            stripes,
            len: placed,
            skipped_steps: Mutex::default(),
            trained_len: held[0].len(),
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
        kernels::parallel_for(range.len(), pieces, |(stripe, out)| {
            out.copy_from_slice(&stripe.data.read().values[..out.len()])
        });
        weights
    }

    pub fn apply(
        &self,
        layout: &Layout,
        t: u64,
        rate_factor: f32,
        parts: &[&ShardGradient],
        spared: &[(usize, usize)],
        budget: &Budget,
    ) {
        let trained = &self.stripes[..self
            .stripes
            .partition_point(|stripe| stripe.in_shard.start < self.trained_len)];
        let update_of = self.updates(layout, t, parts);
        let pieces = trained
            .chunk_by(|a, b| a.variable == b.variable)
            .filter_map(|stripes| Some((stripes, update_of(stripes[0].variable)?)))
            .flat_map(|(stripes, update)| {
                let update = update.scaled(rate_factor).late_by(parts[0].staleness);
                stripes.iter().map(move |stripe| (stripe, update))
            });
        kernels::parallel_for(self.trained_len, pieces, |(stripe, update)| {
            let (mut sum, range) = (Vec::new(), &stripe.in_shard);
            let gradient = match layout.variables[stripe.variable].rule.method {
                Method::Buffer { exact: true } => &parts[0].dense[range.clone()],
                Method::Buffer { exact: false } => buffer_mean(parts, range, &mut sum),
                _ => weighted_sum(parts, range, &mut sum),
            };
            let mut data = stripe.data.write();
            if let InSnapshot::Unchanged = data.snapshot {
                budget.add_copy(size_of_val(&*data.values));
                data.snapshot = InSnapshot::Copied(data.values.clone());
            }
            let before = (!spared.is_empty()).then(|| data.values.clone());
            let (weights, state) = data.values.split_at_mut(gradient.len());
            update.apply(weights, state, gradient);
            // A gradient of zero would not do, since momentum and decay move a weight without one.
            if let Some(before) = before {
                let first = layout.variables[stripe.variable].offset + stripe.start;
                for &(index, count) in spared {
                    let [held, _] = layout.slices(index, count);
                    for (at, value) in data.values.iter_mut().enumerate() {
                        if held.contains(&(first + at % gradient.len())) {
                            *value = before[at];
                        }
                    }
                }
            }
        });
    }

    /// Counts the variables that every part skips, and gives each of the others its update. As in
    /// PyTorch, Adam's bias correction goes by the updates that a variable has had.
    fn updates<'a>(
        &self,
        layout: &'a Layout,
        t: u64,
        parts: &[&ShardGradient],
    ) -> impl Fn(usize) -> Option<Update> + Sync + use<'a> {
        let mut skipped = parts[0].skipped.to_vec();
        skipped.retain(|at| {
            parts
                .iter()
                .all(|part| part.skipped.binary_search(at).is_ok())
        });
        let mut counts = self.skipped_steps.lock();
        for &at in &skipped {
            counts.resize(layout.variables.len(), 0);
            counts[at as usize] += 1;
        }
        let counts = counts.clone();
        move |at| {
            let updates = t.saturating_sub(counts.get(at).copied().unwrap_or(0));
            let is_due = skipped.binary_search(&(at as u32)).is_err();
            is_due.then(|| layout.variables[at].rule.at(t, updates))
        }
    }

    /// Takes the elements of `slice` that lie in this shard.
    pub fn load(&self, slice: &DenseSlice) {
        let before =
            |stripe: &Stripe| (stripe.variable, stripe.end()) <= (slice.variable, slice.start);
        let slice_end = slice.start + slice.len;
        let overlapping = self.stripes[self.stripes.partition_point(before)..]
            .iter()
            .take_while(|stripe| stripe.variable == slice.variable && stripe.start < slice_end);
        for stripe in overlapping {
            let first = stripe.start.max(slice.start);
            let len = stripe.end().min(slice_end) - first;
            let mut data = stripe.data.write();
            let slots = data.values.chunks_exact_mut(stripe.in_shard.len());
            for (ours, saved) in slots.zip(slice.values.chunks_exact(slice.len)) {
                ours[first - stripe.start..][..len]
                    .copy_from_slice(&saved[first - slice.start..][..len]);
            }
        }
    }
}

fn weighted_sum<'a>(
    parts: &[&ShardGradient<'a>],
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

/// A value that all lanes agree on stays exactly as it is.
fn buffer_mean<'a>(
    parts: &[&ShardGradient],
    range: &Range<usize>,
    mean: &'a mut Vec<f32>,
) -> &'a [f32] {
    mean.extend(range.clone().map(|at| {
        let first = parts[0].dense[at];
        match parts.iter().all(|part| part.dense[at] == first) {
            true => first,
            false => parts.iter().map(|part| part.weight * part.dense[at]).sum(),
        }
    }));
    mean
}

impl Stripe {
    fn end(&self) -> usize {
        self.start + self.in_shard.len()
    }

    pub fn set_snapshot(&self, is_active: bool, budget: &Budget) {
        let next = if is_active {
            InSnapshot::Unchanged
        } else {
            InSnapshot::NotNeeded
        };
        if let InSnapshot::Copied(copy) = std::mem::replace(&mut self.data.write().snapshot, next) {
            budget.remove_copy(size_of_val(&*copy));
        }
    }

    /// The stripe as it was when the snapshot started. Later writes copy nothing.
    pub fn drain(&self, budget: &Budget) -> DenseSlice<'static> {
        let mut data = self.data.write();
        let values = if let InSnapshot::Copied(copy) = std::mem::take(&mut data.snapshot) {
            budget.remove_copy(size_of_val(&*copy));
            copy
        } else {
            data.values.clone()
        };
        DenseSlice {
            variable: self.variable,
            start: self.start,
            len: self.in_shard.len(),
            values: values.into(),
        }
    }
}

impl StripeData {
    fn initial(variable: &Variable, start: usize, len: usize) -> Self {
        let slots = variable.rule.slots();
        let mut values = Vec::with_capacity(len * (1 + slots));
        values.resize(len, 0.0);
        variable.init.fill(start as u64, &mut values);
        for slot in 0..slots {
            values.extend(repeat_n(variable.rule.initial_slot(slot), len));
        }
        let snapshot = InSnapshot::NotNeeded;
        Self { values, snapshot }
    }
}
