//! Reading a store as it was at one moment while training goes on, and loading what was read.

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};

use super::Store;
use super::changes::FIRST_VERSION;
use super::table::STRIPES;
use crate::distributed::protocol::{CheckpointId, Save, TableStatus, Version, VersionRange};
use crate::distributed::variables::Layout;

/// A save merges some of the chain's deltas into one, and adds one.
const MAX_DELTAS_PER_SAVE: usize = 2;
/// A part that has filled this share of its room ends with a stripe, so that few shards need it.
const LEAST_FILLED_ONE_IN: usize = 8;

/// Consecutive elements of a dense variable.
#[derive(Debug, PartialEq)]
pub struct DenseSlice<'a> {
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
    pub counts: Cow<'a, [[u32; 2]]>,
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
pub struct PartContents<'a> {
    /// In the order of the flat vector.
    pub dense: Vec<DenseSlice<'a>>,
    pub rows: Vec<Rows<'a>>,
    /// Ids that are counted but not yet admitted.
    pub waiting: Vec<Rows<'a>>,
    /// Ids that earlier parts may have, and that are gone unless this or a later one has them.
    pub removed: Vec<Rows<'a>>,
    /// For each variable, the steps that gave it no gradient. Only in shard 0's first part, if any did.
    pub skipped_steps: Vec<u64>,
    /// In a chain, the version at which its delta ends. Ages are those of that moment.
    pub delta: Option<u32>,
}

/// How far a snapshot has been read, and for whom.
#[derive(Default)]
pub(super) struct Cursor {
    reader: Option<CheckpointId>,
    parts: u32,
    dense_stripes: usize,
    /// The delta that each pass over the tables makes.
    passes: Vec<Option<u32>>,
    /// Counted through all passes.
    table_stripes: usize,
    /// An earlier part has some of the next stripe's rows.
    is_in_stripe: bool,
    table_bytes: u64,
    skipped_steps: Vec<u64>,
}

impl Store {
    /// Makes a new store ready to load a checkpoint whose deltas end at these versions.
    pub fn resuming(mut self, chain: Vec<Version>) -> Result<Self> {
        if let (Some(base), Some(last)) = (chain.first(), chain.last()) {
            ensure!(
                chain.is_sorted_by(|a, b| a.number < b.number)
                    && base.number >= FIRST_VERSION
                    && last.number < u32::MAX,
                "the versions of the checkpoint's deltas are out of order"
            );
            let version = last.number + 1;
            (self.tables.iter()).for_each(|table| table.resume(base.number, version));
            (self.steps, self.version) = (last.steps.into(), version.into());
        }
        Ok(Self { chain, ..self })
    }

    fn version(&self) -> Version {
        Version {
            number: self.version.load(Relaxed),
            steps: self.steps(),
        }
    }

    pub fn table_status(&self) -> TableStatus {
        let mut status = TableStatus {
            version: self.version(),
            ..TableStatus::default()
        };
        (self.tables.iter()).for_each(|table| table.add_to(&mut status));
        status
    }

    /// Of everything.
    #[cfg(test)]
    pub fn start_snapshot(&self) {
        let save = Save {
            version: self.version().number,
            ..Save::default()
        };
        self.start_save(&save).unwrap();
    }

    /// Starts a snapshot in place of any earlier one. No `apply` may be under way.
    pub fn start_save(&self, save: &Save) -> Result<()> {
        let (mut snapshot, now) = (self.snapshot.lock(), self.version());
        ensure!(
            (now.number..u32::MAX).contains(&save.version)
                && save.deltas.len() <= MAX_DELTAS_PER_SAVE,
            "cannot save {} deltas of version {} from a shard at version {}",
            save.deltas.len(),
            save.version,
            now.number
        );
        let whole = [VersionRange {
            since: None,
            until: now,
        }];
        let (ranges, passes) = match &save.deltas[..] {
            [] => (&whole[..], vec![None]),
            deltas => (
                deltas,
                Vec::from_iter(deltas.iter().map(|it| Some(it.until.number))),
            ),
        };
        *snapshot = Some(Cursor {
            passes,
            table_bytes: self.table_status().bytes,
            skipped_steps: self.dense.skipped_steps.lock().clone(),
            ..Cursor::default()
        });
        self.version.store(save.version + 1, Relaxed);
        for stripe in self.dense.stripes() {
            stripe.set_snapshot(true, &self.budget);
        }
        for table in &self.tables {
            table.start_snapshot(save, ranges, now.steps, &self.budget);
        }
        Ok(())
    }

    pub fn drop_snapshot(&self) {
        let mut snapshot = self.snapshot.lock();
        *snapshot = None;
        for stripe in self.dense.stripes() {
            stripe.set_snapshot(false, &self.budget);
        }
        for table in &self.tables {
            table.drop_snapshot(&self.budget);
        }
    }

    /// Takes part `number` of the snapshot, which passes `limit` bytes by less than one
    /// stripe or row. Gives `None` after the last.
    ///
    /// A snapshot has one reader, who counts from 0. So a reader whose snapshot was dropped or
    /// replaced gets an error, not an early end or pieces of another.
    pub fn drain(
        &self,
        reader: CheckpointId,
        number: u32,
        limit: usize,
    ) -> Result<Option<PartContents<'static>>> {
        let mut snapshot = self.snapshot.lock();
        let cursor = match &mut *snapshot {
            Some(cursor)
                if cursor.parts == number && cursor.reader.is_none_or(|name| name == reader) =>
            {
                cursor
            }
            _ => bail!(
                "the snapshot for checkpoint {reader} was dropped before part {number} was saved"
            ),
        };
        cursor.reader = Some(reader);

        let (mut contents, mut room) = (PartContents::default(), limit);
        if self.index == 0 {
            contents.skipped_steps = std::mem::take(&mut cursor.skipped_steps);
        }
        for stripe in &self.dense.stripes()[cursor.dense_stripes..] {
            if room == 0 {
                break;
            }
            let slice = stripe.drain(&self.budget);
            room = room.saturating_sub(size_of_val(&*slice.values));
            contents.dense.push(slice);
            cursor.dense_stripes += 1;
        }
        // Later checkpoints share a delta's parts, but have dense weights of their own.
        let are_few = cursor.table_bytes <= (limit / LEAST_FILLED_ONE_IN) as u64;
        if (cursor.passes == [None] && are_few) || contents == PartContents::default() {
            self.drain_tables(cursor, &mut contents, room, limit);
        }
        if contents == PartContents::default() {
            return Ok(None);
        }
        cursor.parts += 1;
        Ok(Some(contents))
    }

    fn drain_tables(
        &self,
        cursor: &mut Cursor,
        contents: &mut PartContents,
        mut room: usize,
        limit: usize,
    ) {
        let empty = |table| {
            [(); 3].map(|()| Rows {
                table,
                ..Rows::default()
            })
        };
        let mut lists = Vec::from_iter((0..self.tables.len()).map(empty));
        while let Some(&delta) = cursor.passes.get(cursor.table_stripes / STRIPES) {
            let (pass, stripe) = (
                cursor.table_stripes / STRIPES,
                cursor.table_stripes % STRIPES,
            );
            for (table, lists) in self.tables.iter().zip(&mut lists) {
                table.drain(pass, stripe, lists, &mut room, &self.budget);
            }
            cursor.table_stripes += usize::from(room > 0);
            let filled = limit - room;
            let is_long = std::mem::replace(&mut cursor.is_in_stripe, room == 0);
            if filled > 0
                && (is_long || filled >= limit / LEAST_FILLED_ONE_IN || stripe + 1 == STRIPES)
            {
                contents.delta = delta;
                break;
            }
        }
        for lists in lists {
            let [rows, waiting, removed] =
                lists.map(|rows| Some(rows).filter(|rows| !rows.ids.is_empty()));
            contents.rows.extend(rows);
            contents.waiting.extend(waiting);
            contents.removed.extend(removed);
        }
    }

    /// Keeps what belongs to this shard. The part must fit this store's layout, but may come
    /// from any shard of any number. The parts of a chain must come in their order.
    pub fn load(&self, contents: &PartContents) -> Result<()> {
        let from = match contents.delta {
            None => Version {
                number: FIRST_VERSION,
                steps: self.steps(),
            },
            Some(number) => *(self.chain.iter().find(|it| it.number == number))
                .with_context(|| format!("the checkpoint has no delta of version {number}"))?,
        };
        if !contents.skipped_steps.is_empty() {
            (self.dense.skipped_steps.lock()).clone_from(&contents.skipped_steps);
        }
        for slice in &contents.dense {
            self.dense.load(slice);
        }
        let owns = |id| self.owns(id);
        for removed in &contents.removed {
            let ids = removed.ids.iter().copied().filter(|&id| owns(id));
            self.tables[removed.table].load_removals(ids, from.number, &self.budget);
        }
        for rows in contents.rows.iter().chain(&contents.waiting) {
            self.tables[rows.table].load(rows, owns, from, self.steps(), &self.budget);
        }
        Ok(())
    }
}
