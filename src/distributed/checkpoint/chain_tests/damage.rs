//! What pruning leaves of a chain, and what is left of it when files are lost.

use std::collections::BTreeSet;

use super::*;

/// With three kept checkpoints, each with what it holds.
fn job_with_chain() -> (Job, Vec<(Manifest, State)>) {
    let mut job = Job::new(varied_layout(3), 2, NO_FOLDS);
    job.part_bytes = 20_000;
    let mut save = |rows| (job.train_and_save(rows), State::of(&job.shards));
    let kept = Vec::from([600, 20, 20, 20].map(&mut save)).split_off(1);
    assert!(kept.iter().all(|(manifest, _)| manifest.chain.len() > 1));
    (job, kept)
}

fn files(job: &Job) -> BTreeSet<String> {
    let files = job.disk.list(CHECKPOINTS).unwrap();
    files.into_iter().map(|file| file.name).collect()
}

fn needed_by(manifest: &Manifest) -> impl Iterator<Item = String> {
    let parts = manifest.parts.iter().map(|part| part.file.clone());
    let parity = manifest.parts.iter().filter_map(parity::file_of);
    (parts.chain(parity)).chain([file_in(manifest.name, "manifest.json")])
}

#[test]
fn no_single_file_costs_more_than_one_checkpoint() {
    let (job, kept) = job_with_chain();
    for (number, file) in files(&job).iter().enumerate() {
        let sound = job.disk.read(file).unwrap();
        let mut flipped = sound.to_vec();
        flipped[sound.len() / 2] ^= 1;
        match number % 3 {
            0 => job.disk.delete(file),
            1 => job.disk.put(file, &sound[..sound.len() / 2]),
            _ => job.disk.put(file, &flipped),
        }
        .unwrap();
        let is_restored = |(manifest, state): &&(Manifest, State)| {
            match (job.dir.read_manifest(manifest.name)).and_then(|it| job.restore(&it, 1)) {
                Ok(shards) => assert!(State::of(&shards) == *state),
                Err(error) => return !error.is::<Damaged>(),
            }
            true
        };
        assert!(kept.iter().filter(is_restored).count() >= 2, "{file}");
        job.disk.put(file, &sound).unwrap();
    }
}

#[test]
fn a_commit_or_a_load_puts_back_a_lost_file_and_two_are_damage() {
    let (mut job, kept) = job_with_chain();
    let shared = kept[0].0.parts.iter().filter(|part| part.parity == Some(0));
    let [first, second, ..] = Vec::from_iter(shared)[..] else {
        panic!("the base has one part")
    };
    for file in [first.file.clone(), parity::file_of(first).unwrap()] {
        let sound = job.disk.read(&file).unwrap();
        job.disk.delete(&file).unwrap();
        job.dir.prune(name(2, 0), 3).unwrap();
        assert_eq!(job.dir.checkpoints().unwrap().len(), 3);
        job.train_and_save(1);
        assert_eq!(job.disk.read(&file).unwrap(), sound);
    }
    job.disk.put(&first.file, b"damaged").unwrap();
    let rebuilt = job.dir.read_and_repair(first).unwrap();
    assert_eq!(job.disk.read(&first.file).unwrap(), rebuilt);

    job.disk.delete(&first.file).unwrap();
    job.disk.delete(&second.file).unwrap();
    let error = job.dir.read_part(first).unwrap_err();
    let message = format!("{error:#}");
    assert!(
        error.is::<Damaged>() && message.contains(&first.file) && message.contains(&second.file)
    );
    let manifest = job.write(|_| {});
    assert!(job.dir.commit(&manifest, 3).unwrap_err().is::<Damaged>());
    assert!(!job.dir.checkpoints().unwrap().contains(&manifest.name));
    job.dir.prune(name(2, 0), 3).unwrap();
    assert_eq!(job.dir.checkpoints().unwrap(), []);
}

#[test]
fn pruning_leaves_exactly_what_the_kept_and_the_best_need() {
    let mut job = Job::new(layout(5), 2, SHORT_CHAINS);
    job.keep = 2;
    let mut before = job.train_and_save(ALL_ROWS);
    let (best, state) = (job.train_and_save(50), State::of(&job.shards));
    job.dir.mark_best(Some(best.name)).unwrap();
    for _ in 0..20 {
        job.write(|_| {});
        let last = job.train_and_save(400);
        let needed = [&best, &before, &last].into_iter().flat_map(needed_by);
        assert_eq!(files(&job), needed.collect());
        before = last;
    }
    assert!(before.chain[0] != best.chain[0], "no fold");
    assert!(State::visited(&job.dir, &best) == state);
}

#[test]
fn nothing_is_deleted_that_an_unread_manifest_or_a_successor_may_need() {
    let (job, kept) = job_with_chain();
    let manifest = |at: usize| file_in(kept[at].0.name, "manifest.json");
    job.disk.delete(&manifest(0)).unwrap();
    job.disk.delete(&manifest(1)).unwrap();
    job.disk.put(&manifest(2), b"{").unwrap();
    let before = files(&job);
    job.dir.remove_leftovers(1).unwrap();
    assert_eq!(files(&job), before);

    job.disk.delete(&manifest(2)).unwrap();
    let (_claim, before) = (job.dir.claim(&Claim::default()).unwrap(), files(&job));
    job.dir.remove_unfinished(CheckpointId::after(1)).unwrap();
    assert_eq!(files(&job), before);
    job.dir.remove_leftovers(1).unwrap();
    assert!(files(&job).is_empty());
}
