//! Readers that follow a job from checkpoint to checkpoint.

use super::*;

/// A copy of the checkpoint with just these of its parts, so that reading any other fails.
fn with_only(job: &Job, manifest: &Manifest, is_there: impl Fn(&Part) -> bool) -> ModelDir {
    let (_, dir) = in_memory();
    for part in manifest.parts.iter().filter(|part| is_there(part)) {
        let bytes = job.dir.read_part(part).unwrap();
        dir.put_part(part, &bytes).unwrap();
    }
    dir
}

fn last_version(manifest: &Manifest) -> Option<u32> {
    manifest.chain.last().map(|last| last.version.number)
}

#[test]
fn a_follower_reads_only_new_deltas_and_holds_few_runs() {
    fn is_shared_by_threads(_: &(impl Send + Sync)) {}
    let mut job = Job::new(layout(5), 1, ANY_SIZE);
    let mut held = job.train_and_save(ALL_ROWS);
    let mut reader = Reader::open_within(&job.dir, &held, 100_000).unwrap();
    is_shared_by_threads(&reader);
    let (whole, mut bases) = (reader.run_bytes()[0], vec![held.chain[0].version]);
    for round in 0..120 {
        let skipped = (0..=round % 4).map(|_| job.train_and_save(if round < 60 { 25 } else { 3 }));
        let manifest = skipped.last().unwrap();
        let is_new = |part: &Part| part.delta.is_none() || part.delta > last_version(&held);
        let dir = with_only(&job, &manifest, is_new);
        assert!(bytes_of(manifest.parts.iter().filter(|part| is_new(part))) < 100_000);
        reader = reader.updated(&dir, &manifest).unwrap();
        let runs = reader.run_bytes();
        assert!(
            runs.len() <= 5 && runs.iter().sum::<u64>() < whole * 3 / 2,
            "{runs:?}"
        );
        bases.push(manifest.chain[0].version);
        held = manifest;
    }
    bases.dedup();
    assert!(bases.len() > 2, "the chain was never folded");
    State::of(&job.shards).assert_read_by(&reader);
}

#[test]
fn a_reader_goes_back_or_to_another_job_and_the_old_one_stays_as_it_was() {
    let mut job = Job::new(varied_layout(30), 2, SHORT_CHAINS);
    job.keep = usize::MAX;
    let mut saved = Vec::new();
    for rows in [ALL_ROWS, 20, 20, 1200, 1200, 20, 20] {
        let manifest = job.train_and_save(rows);
        saved.push((job.dir.clone(), manifest, State::of(&job.shards)));
    }
    // A rollback, after which the same versions hold other rows.
    job.shards = job.restore(&saved[1].1, 1).unwrap();
    job.latest = Some(saved[1].1.clone());
    let manifest = job.train_and_save(30);
    saved.push((job.dir.clone(), manifest, State::of(&job.shards)));
    // Jobs whose checkpoints have the same names.
    for (layout, limits) in [(job.layout.clone(), ANY_SIZE), (layout(7), LIMITS)] {
        let mut other = Job::new(layout, 2, limits);
        other.train_and_save(500);
        let manifest = other.train_and_save(20);
        saved.push((other.dir.clone(), manifest, State::of(&other.shards)));
    }
    for (dir, manifest, state) in &saved {
        let reader = Reader::open(dir, manifest).unwrap();
        for (dir, manifest, state) in &saved {
            state.assert_read_by(&reader.updated(dir, manifest).unwrap());
        }
        state.assert_read_by(&reader);
    }

    let [(_, base, _), (_, earlier, state), (_, later, _), ..] = &saved[..] else {
        unreachable!()
    };
    let without_base = with_only(&job, earlier, |part| part.delta != last_version(base));
    let reader = Reader::open_within(&job.dir, later, 100_000).unwrap();
    state.assert_read_by(&reader.updated(&without_base, earlier).unwrap());
}

#[test]
fn the_hash_and_the_histograms_see_each_row_of_a_chain_once() {
    let mut job = Job::new(varied_layout(3), 2, NO_FOLDS);
    job.part_bytes = 5000;
    job.train_and_save(ALL_ROWS);
    let chain = (0..4).map(|_| job.train_and_save(100)).last().unwrap();
    job.limits = LIMITS;
    let whole = job.write(|_| {});
    assert!(chain.chain.len() > 2 && whole.chain.is_empty());
    assert_eq!(
        job.dir.digest(&chain).unwrap(),
        job.dir.digest(&whole).unwrap()
    );
    let [of_chain, of_whole] = [&chain, &whole].map(|manifest| {
        let mut found = Vec::new();
        let visit =
            |name, weights: &[f32]| found.extend(weights.iter().map(|it| (name, it.to_bits())));
        job.dir.visit_weights(manifest, u64::MAX, visit).unwrap();
        found.sort_unstable();
        found
    });
    assert!(of_chain == of_whole);
}
