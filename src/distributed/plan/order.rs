//! The order in which an epoch passes over the blocks.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Span;
use super::runs::{rows_of, stratified};
use crate::kernels::{mix, shuffle};

const BLOCK_SHUFFLE: u64 = 1;
/// Reading ahead keeps two epochs in use at an epoch's end.
const KEPT_ORDERS: usize = 2;

pub struct BlockOrders {
    /// What is shuffled: whole blocks, or single rows.
    pieces: Vec<Span>,
    /// The pieces that stay together, if any do.
    runs: Option<Vec<Range<usize>>>,
    rows: u64,
    seed: Option<u64>,
    recent: Mutex<Vec<Arc<Order>>>,
}

struct Order {
    epoch: u64,
    /// Each piece, with the number of rows up to its end.
    blocks: Vec<(usize, u64)>,
}

impl BlockOrders {
    /// Without a seed, every epoch is in file order.
    pub fn new(rows_per_block: Vec<u32>, seed: Option<u64>, by_row: bool) -> Self {
        let rows = rows_of(&rows_per_block);
        let mut pieces = Vec::new();
        for (block, rows) in rows_per_block.into_iter().enumerate() {
            match by_row {
                true => pieces.extend((0..rows).map(|row| Span {
                    block,
                    rows: row..row + 1,
                })),
                false => pieces.push(Span {
                    block,
                    rows: 0..rows,
                }),
            }
        }
        Self {
            pieces,
            runs: None,
            rows,
            seed,
            recent: Mutex::default(),
        }
    }

    pub fn in_runs(self, runs: Option<Vec<Range<usize>>>) -> Self {
        Self { runs, ..self }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Where the rows at these positions of the epoch lie.
    pub fn spans(&self, epoch: u64, positions: Range<u64>) -> Vec<Span> {
        let order = self.order(epoch);
        let first = order
            .blocks
            .partition_point(|&(_, end)| end <= positions.start);
        let mut spans = Vec::new();
        for &(piece, end) in &order.blocks[first..] {
            let Span { block, ref rows } = self.pieces[piece];
            let start = end - rows.len() as u64;
            if start >= positions.end {
                break;
            }
            let row_at = |position: u64| rows.start + (position - start) as u32;
            let rows = row_at(positions.start.max(start))..row_at(positions.end.min(end));
            if !rows.is_empty() {
                spans.push(Span { block, rows });
            }
        }
        spans
    }

    fn order(&self, epoch: u64) -> Arc<Order> {
        let mut recent = self.recent.lock();
        if let Some(order) = recent.iter().find(|order| order.epoch == epoch) {
            return order.clone();
        }
        let mut blocks: Vec<_> = (0..self.pieces.len()).map(|block| (block, 0)).collect();
        let seed = self.seed.map(|seed| mix(mix(seed, BLOCK_SHUFFLE), epoch));
        match (seed, &self.runs) {
            (None, _) => {}
            (Some(seed), None) => shuffle(&mut blocks, seed),
            (Some(seed), Some(runs)) => {
                let order = stratified(0..runs.len(), seed).into_iter();
                let pieces = order.flat_map(|run| runs[run].clone());
                blocks = pieces.map(|block| (block, 0)).collect();
            }
        }
        let mut rows = 0;
        for (block, end) in &mut blocks {
            rows += self.pieces[*block].rows.len() as u64;
            *end = rows;
        }
        let order = Arc::new(Order { epoch, blocks });
        recent.insert(0, order.clone());
        recent.truncate(KEPT_ORDERS);
        order
    }
}
