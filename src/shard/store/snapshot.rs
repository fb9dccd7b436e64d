//! Reading a store as it was at one moment while training goes on, and loading what was read.

use std::borrow::Cow;

use anyhow::{Result, bail};

use super::Store;
use crate::model::Layout;
use crate::protocol::Name;

/// Consecutive elements of a dense variable.
#[derive(Debug, PartialEq)]
pub struct Run<'a> {
    pub variable: usize,
    pub start: usize,
    pub len: usize,
    /// `len` weights, then `len` values for each slot of optimizer state.
    pub values: Cow<'a, [f32]>,
}

/// Rows of a table, in no particular order.
#[derive(Debug, Default, PartialEq)]
pub struct Rows<'a> {
    pub table: usize,
    pub ids: Cow<'a, [u64]>,
    /// For each id its weights, then its optimizer state. Empty for waiting ids.
    pub values: Cow<'a, [f32]>,
    /// For each id how often it has occurred, and how many steps ago last. Empty if the table does not count.
    pub sightings: Cow<'a, [[u32; 2]]>,
}

impl Rows<'_> {
    /// Each id with its weights, without optimizer state.
    pub fn weights(&self, layout: &Layout) -> impl Iterator<Item = (u64, &[f32])> {
        let table = &layout.tables[self.table];
        let (dim, rows) = (table.dim, self.values.chunks_exact(table.row_len()));
        self.ids
            .iter()
            .zip(rows)
            .map(move |(&id, row)| (id, &row[..dim]))
    }
}

/// A bounded piece of a snapshot.
#[derive(Debug, Default, PartialEq)]
pub struct Portion<'a> {
    /// In the order of the flat vector.
    pub runs: Vec<Run<'a>>,
    pub rows: Vec<Rows<'a>>,
    /// Ids that are counted but not yet admitted.
    pub waiting: Vec<Rows<'a>>,
}

/// How far a snapshot has been read, and for whom.
#[derive(Default)]
pub(super) struct Cursor {
    reader: Option<Name>,
    portions: u32,
    dense_stripes: usize,
    /// The store's steps when it was frozen.
    steps: u32,
}

impl Store {
    /// Starts a snapshot in place of any earlier one. No `apply` may be under way.
    pub fn freeze(&self) {
        self.set_frozen(true);
    }

    pub fn thaw(&self) {
        self.set_frozen(false);
    }

    fn set_frozen(&self, frozen: bool) {
        let mut snapshot = self.snapshot.lock();
        *snapshot = frozen.then(|| Cursor {
            steps: self.steps(),
            ..Cursor::default()
        });
        for stripe in self.dense.stripes() {
            stripe.set_frozen(frozen, &self.budget);
        }
        for table in &self.tables {
            table.set_frozen(frozen, &self.budget);
        }
    }

    /// Takes portion `number` of the snapshot, which passes `room` bytes by less than one
    /// stripe or row. Gives `None` after the last.
    ///
    /// A snapshot has one reader, who counts from 0. So a reader whose snapshot was dropped or
    /// replaced gets an error, not an early end or pieces of another.
    pub fn drain(
        &self,
        reader: Name,
        number: u32,
        mut room: usize,
    ) -> Result<Option<Portion<'static>>> {
        let mut snapshot = self.snapshot.lock();
        let cursor = match &mut *snapshot {
            Some(cursor)
                if cursor.portions == number && cursor.reader.is_none_or(|name| name == reader) =>
            {
                cursor
            }
            _ => bail!(
                "the snapshot for checkpoint {reader} was dropped before part {number} was saved"
            ),
        };
        cursor.reader = Some(reader);

        let mut portion = Portion::default();
        for stripe in &self.dense.stripes()[cursor.dense_stripes..] {
            if room == 0 {
                break;
            }
            let run = stripe.drain(&self.budget);
            room = room.saturating_sub(size_of_val(&*run.values));
            portion.runs.push(run);
            cursor.dense_stripes += 1;
        }
        for (table, source) in self.tables.iter().enumerate() {
            let mut both = [(); 2].map(|()| Rows {
                table,
                ..Rows::default()
            });
            source.drain(&mut both, &mut room, cursor.steps, &self.budget);
            let [admitted, waiting] =
                both.map(|rows| Some(rows).filter(|rows| !rows.ids.is_empty()));
            portion.rows.extend(admitted);
            portion.waiting.extend(waiting);
        }
        if portion == Portion::default() {
            return Ok(None);
        }
        cursor.portions += 1;
        Ok(Some(portion))
    }

    /// Keeps what belongs to this shard. The portion must fit this store's layout, but may come
    /// from any shard of any number.
    pub fn load(&self, portion: &Portion) {
        for run in &portion.runs {
            self.dense.load(run);
        }
        for rows in portion.rows.iter().chain(&portion.waiting) {
            self.tables[rows.table].load(rows, |id| self.owns(id), self.steps(), &self.budget);
        }
    }
}
