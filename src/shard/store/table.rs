//! A map from 64-bit ids to rows. A row is stored from its first update on.

use std::ops::Range;

use foldhash::HashMap;
use parking_lot::RwLock;

use super::slabs::Slabs;
use super::snapshot::{CopiedBytes, Rows};
use crate::kernels;
use crate::model::Table;

const STRIPES: usize = 8;

pub struct SparseTable {
    spec: Table,
    stripes: [RwLock<Stripe>; STRIPES],
}

/// One batch's gradient for one table.
pub struct RowGradients<'a> {
    pub weight: f32,
    pub ids: &'a [u64],
    pub values: &'a [f32],
}

struct Stripe {
    rows: HashMap<u64, u32>,
    /// The id of each row.
    ids: Vec<u64>,
    /// A row is its weights, then each slot of optimizer state.
    slabs: Slabs,
    /// The rows that the snapshot has yet to read.
    frozen: Range<usize>,
    /// The frozen versions of those among them that have changed.
    copies: HashMap<u32, Box<[f32]>>,
}

/// One row of one gradient. These sort by stored row, and then in the order of summing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Term {
    row: u32,
    part: u32,
    position: u32,
}

impl SparseTable {
    pub fn new(spec: &Table) -> Self {
        let stripe = |_| {
            RwLock::new(Stripe {
                rows: HashMap::default(),
                ids: Vec::new(),
                slabs: Slabs::new(spec.dim * (1 + spec.rule.slots())),
                frozen: 0..0,
                copies: HashMap::default(),
            })
        };
        Self {
            spec: spec.clone(),
            stripes: std::array::from_fn(stripe),
        }
    }

    #[cfg(test)]
    pub fn stored_ids(&self) -> Vec<u64> {
        let stripes = self.stripes.iter();
        let mut ids: Vec<u64> = stripes
            .flat_map(|stripe| stripe.read().ids.clone())
            .collect();
        ids.sort_unstable();
        ids
    }

    pub fn pull(&self, ids: &[u64]) -> Vec<f32> {
        let dim = self.spec.dim;
        let mut weights = vec![0.0; ids.len() * dim];
        let positions = ByStripe::new(ids);
        let mut rows = Vec::new();
        for (number, stripe) in self.stripes.iter().enumerate() {
            let positions = positions.of(number);
            if positions.is_empty() {
                continue;
            }
            let stripe = stripe.read();
            // Finding every row before reading any lets the cache misses overlap.
            rows.clear();
            rows.extend(
                positions
                    .iter()
                    .map(|&at| stripe.rows.get(&ids[at as usize]).copied()),
            );
            for (&at, row) in positions.iter().zip(&rows) {
                let out = &mut weights[at as usize * dim..][..dim];
                match *row {
                    Some(row) => out.copy_from_slice(&stripe.slabs.row(row as usize)[..dim]),
                    None => self.spec.init.fill_row(ids[at as usize], out),
                }
            }
        }
        weights
    }

    pub fn apply(&self, t: u64, rate_factor: f32, parts: &[RowGradients], copied: &CopiedBytes) {
        let dim = self.spec.dim;
        let update = self.spec.rule.at_step(t).scaled(rate_factor);
        let positions: Vec<_> = parts.iter().map(|part| ByStripe::new(part.ids)).collect();
        let gradient =
            |term: &Term| &parts[term.part as usize].values[term.position as usize * dim..][..dim];
        let weight = |term: &Term| parts[term.part as usize].weight;
        let unscaled = parts.len() == 1 && parts[0].weight == 1.0;
        let (mut terms, mut sums) = (Vec::new(), Vec::new());

        for (number, stripe) in self.stripes.iter().enumerate() {
            if positions.iter().all(|part| part.of(number).is_empty()) {
                continue;
            }
            let mut stripe = stripe.write();
            terms.clear();
            for (part, (gradients, positions)) in (0..).zip(parts.iter().zip(&positions)) {
                terms.extend(positions.of(number).iter().map(|&position| Term {
                    row: stripe.find_or_add(gradients.ids[position as usize], &self.spec),
                    part,
                    position,
                }));
            }
            terms.sort_unstable();
            stripe.preserve(&terms, copied);

            let by_row = || terms.chunk_by(|a, b| a.row == b.row);
            let touched = by_row().count();
            let rows = stripe
                .slabs
                .rows_mut(by_row().map(|terms| terms[0].row as usize));
            if unscaled && touched == terms.len() {
                update.apply_rows(dim, rows.zip(terms.iter().map(gradient)));
                continue;
            }
            sums.resize(touched * dim, 0.0);
            for (sum, terms) in sums.chunks_exact_mut(dim).zip(by_row()) {
                kernels::scale_into(sum, gradient(&terms[0]), weight(&terms[0]));
                for term in &terms[1..] {
                    kernels::add_scaled(sum, gradient(term), weight(term));
                }
            }
            update.apply_rows(dim, rows.zip(sums.chunks_exact(dim)));
        }
    }

    /// Stores whole rows, optimizer state included.
    pub fn load<'a>(&self, rows: impl Iterator<Item = (u64, &'a [f32])>) {
        let mut stripes = self.stripes.each_ref().map(RwLock::write);
        for (id, values) in rows {
            let stripe = &mut stripes[stripe_of(id)];
            match stripe.rows.get(&id) {
                Some(&row) => stripe.slabs.row_mut(row as usize).copy_from_slice(values),
                None => stripe.add(id).1.copy_from_slice(values),
            }
        }
    }

    pub fn set_frozen(&self, frozen: bool, copied: &CopiedBytes) {
        for stripe in &self.stripes {
            let mut stripe = stripe.write();
            stripe.frozen = 0..if frozen { stripe.ids.len() } else { 0 };
            for copy in std::mem::take(&mut stripe.copies).values() {
                copied.remove(copy);
            }
        }
    }

    /// Moves frozen rows to `out` until they fill `budget` bytes, and lowers it by as much.
    pub fn drain(&self, out: &mut Rows, budget: &mut usize, copied: &CopiedBytes) {
        for stripe in &self.stripes {
            let stripe = &mut *stripe.write();
            let width = stripe.slabs.width();
            let row_bytes = size_of::<u64>() + width * size_of::<f32>();
            let count = stripe.frozen.len().min(budget.div_ceil(row_bytes));
            *budget = budget.saturating_sub(count * row_bytes);
            let rows = stripe.frozen.start..stripe.frozen.start + count;
            stripe.frozen.start = rows.end;

            out.ids
                .to_mut()
                .extend_from_slice(&stripe.ids[rows.clone()]);
            let values = out.values.to_mut();
            values.reserve(count * width);
            for row in rows {
                if let Some(copy) = stripe.copies.remove(&(row as u32)) {
                    copied.remove(&copy);
                    values.extend_from_slice(&copy);
                } else {
                    values.extend_from_slice(stripe.slabs.row(row));
                }
            }
            stripe.copies.shrink_to_fit();
        }
    }
}

impl Stripe {
    fn add(&mut self, id: u64) -> (u32, &mut [f32]) {
        let row = u32::try_from(self.ids.len()).expect("a stripe has fewer than 2^32 rows");
        self.rows.insert(id, row);
        self.ids.push(id);
        (row, self.slabs.push())
    }

    #[inline]
    fn find_or_add(&mut self, id: u64, spec: &Table) -> u32 {
        if let Some(&row) = self.rows.get(&id) {
            return row;
        }
        let (row, values) = self.add(id);
        let (weights, state) = values.split_at_mut(spec.dim);
        spec.init.fill_row(id, weights);
        for (slot, state) in state.chunks_exact_mut(spec.dim).enumerate() {
            state.fill(spec.rule.initial_slot(slot));
        }
        row
    }

    /// Copies the rows about to change that the snapshot still needs.
    fn preserve(&mut self, terms: &[Term], copied: &CopiedBytes) {
        if self.frozen.is_empty() {
            return;
        }
        for term in terms {
            if self.frozen.contains(&(term.row as usize)) {
                self.copies.entry(term.row).or_insert_with(|| {
                    let row = self.slabs.row(term.row as usize);
                    copied.add(row);
                    row.into()
                });
            }
        }
    }
}

/// Fibonacci hashing, which is unrelated to the hash that chose the shard.
#[inline]
fn stripe_of(id: u64) -> usize {
    (id.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - STRIPES.ilog2())) as usize
}

/// Positions in a list of ids, grouped so that each stripe is locked once.
struct ByStripe {
    positions: Vec<u32>,
    starts: [usize; STRIPES + 1],
}

impl ByStripe {
    fn new(ids: &[u64]) -> Self {
        let mut starts = [0; STRIPES + 1];
        for &id in ids {
            starts[stripe_of(id) + 1] += 1;
        }
        for stripe in 0..STRIPES {
            starts[stripe + 1] += starts[stripe];
        }
        let mut next = starts;
        let mut positions = vec![0; ids.len()];
        for (position, &id) in (0..).zip(ids) {
            let place = &mut next[stripe_of(id)];
            positions[*place] = position;
            *place += 1;
        }
        Self { positions, starts }
    }

    fn of(&self, stripe: usize) -> &[u32] {
        &self.positions[self.starts[stripe]..self.starts[stripe + 1]]
    }
}
