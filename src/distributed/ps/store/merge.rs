//! The sum of several gradients for one table.

use foldhash::{HashMap, HashMapExt};

use crate::kernels;

/// One batch's gradient for one table.
#[derive(Clone, Copy)]
pub struct RowGradients<'a> {
    pub weight: f32,
    pub ids: &'a [u64],
    /// How often each id occurred. If empty, each did once.
    pub counts: &'a [u32],
    pub values: &'a [f32],
}

impl RowGradients<'_> {
    #[inline(always)]
    pub fn count(&self, position: usize) -> u32 {
        self.counts.get(position).map_or(1, |&count| count.max(1))
    }
}

pub struct GradientSum {
    ids: Vec<u64>,
    counts: Vec<u32>,
    values: Vec<f32>,
}

impl GradientSum {
    /// Each id's terms are added in the order of the parts.
    pub fn new(parts: &[RowGradients], dim: usize) -> Self {
        let most = parts.iter().map(|part| part.ids.len()).sum();
        let mut places = HashMap::with_capacity(most);
        let (mut ids, mut counts) = (Vec::with_capacity(most), Vec::<u32>::with_capacity(most));
        let mut values = Vec::with_capacity(most * dim);
        kernels::vectorized(
            #[inline(always)]
            || {
                for part in parts {
                    for (position, (&id, row)) in part
                        .ids
                        .iter()
                        .zip(part.values.chunks_exact(dim))
                        .enumerate()
                    {
                        let place = *places.entry(id).or_insert(ids.len());
                        if place == ids.len() {
                            ids.push(id);
                            counts.push(part.count(position));
                            values.extend(row.iter().map(|value| value * part.weight));
                            continue;
                        }
                        counts[place] = counts[place].saturating_add(part.count(position));
                        for (sum, value) in values[place * dim..][..dim].iter_mut().zip(row) {
                            *sum += value * part.weight;
                        }
                    }
                }
            },
        );
        Self {
            ids,
            counts,
            values,
        }
    }

    pub fn only(self, is_kept: impl Fn(u64) -> bool, dim: usize) -> Self {
        let kept = || (0..self.ids.len()).filter(|&place| is_kept(self.ids[place]));
        let rows = kept().flat_map(|place| &self.values[place * dim..][..dim]);
        Self {
            ids: kept().map(|place| self.ids[place]).collect(),
            counts: kept().map(|place| self.counts[place]).collect(),
            values: rows.copied().collect(),
        }
    }

    pub fn gradients(&self) -> RowGradients<'_> {
        RowGradients {
            weight: 1.0,
            ids: &self.ids,
            counts: &self.counts,
            values: &self.values,
        }
    }
}
