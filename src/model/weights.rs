//! The weights that one batch reads, and their gradients.
//!
//! Variables and tables go by their numbers in the description. As a matrix, a variable has its last
//! axis in the columns, and a table has a row for each of the lookup's ids.

use std::borrow::Cow;

use ndarray::{ArrayView1, ArrayView2, ArrayViewMut1, ArrayViewMut2};

use crate::distributed::variables::Layout;
use crate::kernels::{matrix, matrix_mut, recycled};

#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    pub layout: &'a Layout,
    /// The flat vector is these two, one after the other.
    pub dense: &'a [f32],
    pub frozen: &'a [f32],
    pub tables: &'a [Cow<'a, [f32]>],
}

impl<'a> Weights<'a> {
    pub fn values(&self, variable: usize) -> &'a [f32] {
        let range = self.layout.variables[variable].range();
        let frozen = || &self.frozen[range.start - self.dense.len()..][..range.len()];
        self.dense.get(range.clone()).unwrap_or_else(frozen)
    }

    pub fn vector(&self, variable: usize) -> ArrayView1<'a, f32> {
        self.values(variable).into()
    }

    pub fn matrix(&self, variable: usize) -> ArrayView2<'a, f32> {
        matrix(self.values(variable), columns(self.layout, variable))
    }

    pub fn table(&self, table: usize) -> ArrayView2<'a, f32> {
        matrix(&self.tables[table], self.layout.tables[table].dim)
    }
}

fn columns(layout: &Layout, variable: usize) -> usize {
    *layout.variables[variable].shape.last().unwrap_or(&1)
}

/// Laid out like [`Weights`], less what is frozen. A moving average has the batch's value here,
/// and a buffer its new one.
#[derive(Clone, Debug)]
pub struct Gradients<'a> {
    pub layout: &'a Layout,
    pub dense: Vec<f32>,
    pub tables: Vec<Vec<f32>>,
    /// The variables that got no gradient, and the buffers that did not change, ascending.
    pub skipped: Vec<u32>,
}

impl<'a> Gradients<'a> {
    /// Its values are left over from any earlier use.
    pub fn new(layout: &'a Layout) -> Self {
        Self {
            layout,
            dense: recycled(layout.trained_len()),
            tables: vec![Vec::new(); layout.tables.len()],
            skipped: Vec::new(),
        }
    }

    /// Gives each table that is trained a row of zeros for each of its ids.
    pub fn zero_tables(&mut self, ids: &[Vec<u64>]) {
        for ((rows, table), ids) in self.tables.iter_mut().zip(&self.layout.tables).zip(ids) {
            rows.clear();
            if !table.rule.is_frozen() {
                rows.resize(ids.len() * table.dim, 0.0);
            }
        }
    }

    /// `None` if the variable is frozen.
    pub fn vector(&mut self, variable: usize) -> Option<ArrayViewMut1<'_, f32>> {
        let range = self.layout.variables[variable].range();
        self.dense.get_mut(range).map(Into::into)
    }

    pub fn matrix(&mut self, variable: usize) -> Option<ArrayViewMut2<'_, f32>> {
        let values = self
            .dense
            .get_mut(self.layout.variables[variable].range())?;
        Some(matrix_mut(values, columns(self.layout, variable)))
    }

    pub fn table(&mut self, table: usize) -> ArrayViewMut2<'_, f32> {
        matrix_mut(&mut self.tables[table], self.layout.tables[table].dim)
    }

    /// The parts that are true gradients.
    pub fn trainable(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let tables = self.tables.iter_mut().map(Vec::as_mut_slice);
        tables.chain([&mut self.dense[..self.layout.optimized_len()]])
    }
}
