//! Incremental checkpoints, saved as a leader would save them.

mod damage;
mod readers;

use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::chain::{LIMITS, Limits};
use super::part::next_part_within;
use super::tests::{in_memory, name};
use super::*;
use crate::distributed::protocol::Ledger;
use crate::distributed::ps::testing::{IDS, Shards, counting_layout, layout, snapshot};
use crate::distributed::ps::{PartContents, Store};
use crate::distributed::variables::{Layout, MemoryPolicy, Retention};
use crate::job::WhenFull;
use crate::storage::{Memory, Storage};

/// The real ones, for tables of any size.
const ANY_SIZE: Limits = Limits {
    least_bytes: 0,
    ..LIMITS
};
/// For tables whose rows expire at once.
const NO_FOLDS: Limits = Limits {
    max_percent: 100_000,
    ..ANY_SIZE
};
const SHORT_CHAINS: Limits = Limits {
    max_deltas: 5,
    spared_deltas: 2,
    ..ANY_SIZE
};
/// So many draws meet nearly all of the ids.
const ALL_ROWS: usize = 4 * IDS as usize;

struct Job {
    disk: Memory,
    dir: ModelDir,
    layout: Arc<Layout>,
    shards: Shards,
    limits: Limits,
    part_bytes: usize,
    keep: usize,
    latest: Option<Manifest>,
    step: u64,
    saves: u64,
}

impl Job {
    fn new(layout: Arc<Layout>, shards: usize, limits: Limits) -> Self {
        let (disk, dir) = in_memory();
        Self {
            disk,
            dir,
            shards: Shards::new(&layout, shards),
            layout,
            limits,
            part_bytes: 1 << 20,
            keep: 3,
            latest: None,
            step: 0,
            saves: 0,
        }
    }

    fn train(&mut self, rows: usize) {
        self.step += 1;
        self.shards.train(self.step, rows);
    }

    /// `meanwhile` runs before each part.
    fn write(&mut self, mut meanwhile: impl FnMut(&mut Self)) -> Manifest {
        self.saves += 1;
        let (name, ledger) = (name(1, self.saves), Ledger::from(0..self.step));
        let tables = Vec::from_iter(self.shards.0.iter().map(Store::table_status));
        let plan = SavePlan::within(self.limits, &self.layout, &tables, self.latest.as_ref());
        for store in &self.shards.0 {
            store.start_save(&plan.command(name)).unwrap();
        }
        let mut parts = Vec::new();
        for shard in 0..self.shards.0.len() {
            for number in 0.. {
                meanwhile(self);
                let store = &self.shards.0[shard];
                let Some((part, bytes)) =
                    next_part_within(store, name, number, self.part_bytes).unwrap()
                else {
                    assert_eq!(store.budget().copied(), 0);
                    break;
                };
                self.dir.put_part(&part, &bytes).unwrap();
                parts.push(part);
            }
        }
        let layout = Layout::clone(&self.layout);
        plan.complete(Manifest::new(name, layout, ledger, Value::Null, parts))
    }

    fn commit(&mut self, manifest: Manifest) -> Manifest {
        self.dir.commit(&manifest, self.keep).unwrap();
        self.latest.insert(manifest).clone()
    }

    fn train_and_save(&mut self, rows: usize) -> Manifest {
        self.train(rows);
        let manifest = self.write(|_| {});
        self.commit(manifest)
    }

    fn restore(&self, manifest: &Manifest, count: usize) -> Result<Shards> {
        let restore = |index| {
            let chain = manifest.chain.iter().map(|delta| delta.version).collect();
            let store = Store::new(self.layout.clone(), index, count).resuming(chain)?;
            for part in manifest.parts_for(index, count) {
                load_part(&store, &part, &self.dir.read_part(&part)?)?;
            }
            Ok(store)
        };
        (0..count).map(restore).collect::<Result<_>>().map(Shards)
    }

    fn resume_on(&mut self, count: usize) {
        let latest = self.dir.latest(&[]).unwrap().unwrap();
        self.shards = self.restore(&latest, count).unwrap();
        self.step = latest.ledger.count();
    }
}

/// Its values, which a waiting id lacks, and its count and age.
type Row = (Vec<f32>, Option<[u32; 2]>);

/// All that a checkpoint holds, however it is cut.
#[derive(Default, PartialEq)]
struct State {
    /// By variable, place and slot.
    dense: BTreeMap<[usize; 3], f32>,
    /// By table and id.
    rows: BTreeMap<(usize, u64), Row>,
}

impl State {
    fn add(&mut self, part: &PartContents) {
        assert!(part.removed.is_empty());
        for slice in &part.dense {
            for (at, &value) in slice.values.iter().enumerate() {
                let key = [slice.variable, slice.start + at % slice.len, at / slice.len];
                assert!(self.dense.insert(key, value).is_none());
            }
        }
        for rows in part.rows.iter().chain(&part.waiting) {
            let len = rows.values.len() / rows.ids.len().max(1);
            for (at, &id) in rows.ids.iter().enumerate() {
                let row = rows.values[at * len..][..len].to_vec();
                let entry = (row, rows.counts.get(at).copied());
                assert!(self.rows.insert((rows.table, id), entry).is_none());
            }
        }
    }

    /// By a whole snapshot.
    fn of(shards: &Shards) -> Self {
        let mut state = Self::default();
        (shards.0.iter()).for_each(|store| state.add(&snapshot(store)));
        state
    }

    fn visited(dir: &ModelDir, manifest: &Manifest) -> Self {
        let mut state = Self::default();
        let visit = |part: PartContents| {
            state.add(&part);
            Ok(())
        };
        dir.for_each_part(manifest, visit).unwrap();
        state
    }

    #[track_caller]
    fn assert_read_by(&self, reader: &Reader) {
        let dense = self.dense.iter().filter(|([.., slot], _)| *slot == 0);
        assert!(dense.map(|(_, weight)| weight).eq(reader.dense()));
        for (number, table) in reader.layout().tables.iter().enumerate() {
            let pulled = reader.pull(number, &Vec::from_iter(0..IDS)).unwrap();
            let (mut cursor, mut count) = (reader.rows(number), 0);
            for (id, found) in (0..).zip(pulled.chunks(table.dim)) {
                let mut expected = vec![0.0; table.dim];
                match self.rows.get(&(number, id)) {
                    Some((row, _)) if !row.is_empty() => {
                        expected.copy_from_slice(&row[..table.dim]);
                        assert_eq!(cursor.advance().unwrap(), Some(id as i64));
                        assert_eq!(cursor.weights(), bytemuck::cast_slice::<_, u8>(&expected));
                        count += 1;
                    }
                    _ => table.init.fill_row(id, &mut expected),
                }
                assert_eq!(found, expected, "id {id} of table {number}");
            }
            assert_eq!(cursor.advance().unwrap(), None);
            assert_eq!(reader.count(number).unwrap(), count);
        }
    }
}

/// Narrow tables that keep all ids, admit late, expire, and do both.
fn varied_layout(ttl: u32) -> Arc<Layout> {
    let mut layout = Layout::clone(&layout(5));
    layout.tables[1].dim = 2;
    layout.tables.push(layout.tables[0].clone());
    layout.tables[3].name = "other".into();
    for (table, (admit_after, expire_after_steps)) in
        layout
            .tables
            .iter_mut()
            .zip([(3, 0), (1, ttl), (3, 2 * ttl)])
    {
        table.retention = Some(Retention {
            admit_after,
            expire_after_steps,
        });
    }
    Arc::new(layout)
}

fn bytes_of<'a>(parts: impl IntoIterator<Item = &'a Part>) -> u64 {
    parts.into_iter().map(|part| part.size).sum()
}

#[derive(Clone, Debug)]
enum Event {
    /// With so many steps during the save.
    Save(usize),
    AbandonedSave,
    ResumeOn(usize),
}

fn events() -> impl Strategy<Value = Vec<(usize, Event)>> {
    let rows = prop_oneof![12 => 0..120_usize, 3 => 120..600_usize, 1 => 600..4000_usize];
    let event = prop_oneof![
        8 => (0..3_usize).prop_map(Event::Save),
        1 => Just(Event::AbandonedSave),
        2 => (1..5_usize).prop_map(Event::ResumeOn),
    ];
    prop::collection::vec((rows, event), 10..30)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 20, ..ProptestConfig::default() })]

    #[test]
    fn a_chain_restores_and_reads_like_a_whole_checkpoint(
        events in events(),
        shards in 1..4_usize,
        ttl in 2..16_u32,
        part_bytes in 5000..200_000_usize,
    ) {
        let mut job = Job::new(varied_layout(ttl), shards, SHORT_CHAINS);
        (job.part_bytes, job.keep) = (part_bytes, 1);
        // It makes the same steps on one shard, and knows only whole snapshots.
        let mut twin = Shards::new(&job.layout, 1);
        twin.train(1, 3000);
        let mut reader = Reader::open_within(&job.dir.clone(), &job.train_and_save(3000), 20_000).unwrap();
        let mut saved = snapshot(&twin.0[0]);
        for (rows, event) in events {
            job.train(rows);
            twin.train(job.step, rows);
            match event {
                Event::AbandonedSave => drop(job.write(|_| {})),
                Event::ResumeOn(count) => {
                    job.resume_on(count);
                    twin = Shards::new(&job.layout, 1);
                    twin.0[0].load(&saved).unwrap();
                }
                Event::Save(mut steps) => {
                    saved = snapshot(&twin.0[0]);
                    let manifest = job.write(|job| {
                        if steps > 0 {
                            steps -= 1;
                            job.train(150);
                            twin.train(job.step, 150);
                        }
                    });
                    let (manifest, mut expected) = (job.commit(manifest), State::default());
                    expected.add(&saved);
                    prop_assert!(manifest.chain.len() <= SHORT_CHAINS.max_deltas);
                    prop_assert!(State::of(&job.restore(&manifest, 1 + rows % 4).unwrap()) == expected);
                    prop_assert!(State::visited(&job.dir, &manifest) == expected);
                    if rows % 3 > 0 {
                        reader = reader.updated(&job.dir, &manifest).unwrap();
                        expected.assert_read_by(&reader);
                    }
                }
            }
        }
        prop_assert!(State::of(&job.shards) == State::of(&twin));
    }
}

#[test]
fn evicted_ids_stay_away() {
    let mut layout = Layout::clone(&counting_layout(5));
    layout.tables.truncate(2);
    layout.tables[1].retention = layout.tables[0].retention;
    layout.memory = MemoryPolicy {
        megabytes: Some(66),
        when_full: WhenFull::Evict,
    };
    let mut job = Job::new(Arc::new(layout), 1, SHORT_CHAINS);
    job.train_and_save(ALL_ROWS);
    let (mut before, mut evicted) = (State::of(&job.shards), 0);
    for _ in 0..12 {
        let (manifest, expected) = (job.train_and_save(700), State::of(&job.shards));
        assert!(State::of(&job.restore(&manifest, 2).unwrap()) == expected);
        expected.assert_read_by(&Reader::open(&job.dir, &manifest).unwrap());
        if manifest.chain.len() > 1 {
            evicted += (before
                .rows
                .keys()
                .filter(|id| !expected.rows.contains_key(id)))
            .count();
        }
        before = expected;
    }
    assert!(evicted > 300, "{evicted}");
}

#[test]
fn a_shard_that_has_lost_count_of_its_removals_begins_a_new_chain() {
    let mut layout = Layout::clone(&varied_layout(1));
    layout.memory.megabytes = Some(100);
    let mut job = Job::new(Arc::new(layout), 1, ANY_SIZE);
    job.train_and_save(ALL_ROWS);
    let base = job.shards.0[0].table_status().removals_since;
    let has_lost_count = (0..200).any(|_| {
        job.train(3000);
        job.shards.0[0].table_status().removals_since > base
    });
    assert!(has_lost_count);
    // Few rows seem to have changed after it.
    job.write(|_| {});
    let manifest = job.train_and_save(1);
    assert_eq!(manifest.chain.len(), 1);
    assert!(State::visited(&job.dir, &manifest) == State::of(&job.shards));
}

#[test]
fn a_resumed_job_may_change_what_its_tables_keep() {
    let mut job = Job::new(varied_layout(4), 2, ANY_SIZE);
    job.train_and_save(2000);
    let chain = (0..6).map(|_| job.train_and_save(100)).last().unwrap();
    assert!(chain.chain.len() > 1);
    let whole = Vec::from_iter(job.shards.0.iter().map(snapshot));
    let mut uncounted = Layout::clone(&job.layout);
    (uncounted.tables.iter_mut()).for_each(|table| table.retention = None);
    for layout in [varied_layout(1), varied_layout(100), Arc::new(uncounted)] {
        let expected = Shards::new(&layout, 1);
        (whole.iter()).for_each(|part| expected.0[0].load(part).unwrap());
        job.layout = layout;
        job.shards = job.restore(&chain, 3).unwrap();
        assert!(State::of(&job.shards) == State::of(&expected));
        assert!(job.write(|_| {}).chain.len() <= 1);
    }
}

#[test]
fn ages_on_shards_with_different_steps_are_saved_whole() {
    let mut job = Job::new(varied_layout(50), 2, ANY_SIZE);
    job.train_and_save(2000);
    let behind = job.restore(job.latest.as_ref().unwrap(), 2).unwrap();
    job.train(10);
    job.shards.0.splice(1.., behind.0.into_iter().skip(1));
    let manifest = job.write(|_| {});
    assert_eq!(manifest.format, 1);
    assert!(State::visited(&job.dir, &manifest) == State::of(&job.shards));
}

#[test]
fn chains_and_files_stay_bounded_and_most_saves_small() {
    for (rows, most_percent) in [(30, 8), (3, 2)] {
        let mut job = Job::new(layout(5), 1, ANY_SIZE);
        let whole = bytes_of(&job.train_and_save(ALL_ROWS).parts);
        let (mut written, mut shrunk) = (0, 0);
        for _ in 0..300 {
            let before = job.latest.as_ref().unwrap().chain.len();
            let manifest = job.train_and_save(rows);
            assert_eq!(manifest.format, 2);
            assert!(manifest.chain.len() <= LIMITS.max_deltas);
            assert!(bytes_of(&manifest.parts) < whole * 155 / 100);
            assert!(job.disk.list("").unwrap().len() < 2 * LIMITS.max_deltas + 40);
            let own = job.disk.list(&file_in(manifest.name, "")).unwrap();
            let own = own.iter().filter(|file| !file.name.ends_with(".json"));
            written += own.map(|file| file.size).sum::<u64>();
            shrunk += usize::from(manifest.chain.len() <= before);
        }
        assert!((3..12).contains(&shrunk), "{shrunk}");
        assert!(written / 300 < whole * most_percent / 100, "{written}");
        assert!(State::visited(&job.dir, job.latest.as_ref().unwrap()) == State::of(&job.shards));
    }
}

#[test]
fn small_tables_and_those_that_mostly_change_are_saved_whole() {
    let mut small = Job::new(layout(5), 2, LIMITS);
    assert_eq!(
        [ALL_ROWS, 1].map(|rows| small.train_and_save(rows).format),
        [1, 1]
    );

    let mut job = Job::new(layout(5), 2, ANY_SIZE);
    let rows = [ALL_ROWS, ALL_ROWS, ALL_ROWS, 9, 9, ALL_ROWS, 9];
    let chains = rows.map(|rows| job.train_and_save(rows).chain.len());
    assert_eq!(chains, [1, 0, 0, 1, 2, 1, 2]);
}

#[test]
fn four_shards_read_little_more_than_the_checkpoint_whoever_wrote_it() {
    for writers in 1..=5 {
        let mut job = Job::new(layout(5), writers, ANY_SIZE);
        job.part_bytes = 100_000;
        for rows in [ALL_ROWS, 30, ALL_ROWS, ALL_ROWS] {
            let manifest = job.train_and_save(rows);
            let read = (0..4).map(|index| bytes_of(&manifest.parts_for(index, 4)));
            let ratio = read.sum::<u64>() as f64 / bytes_of(&manifest.parts) as f64;
            assert!((1.0..1.1).contains(&ratio), "{ratio} from {writers}");
        }
    }
}
