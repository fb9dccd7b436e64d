use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::part::next_part_within;
use super::*;
use crate::distributed::protocol::Ledger;
use crate::distributed::ps::testing::{Gradient, IDS, Shards, counting_layout, layout};
use crate::distributed::variables::Layout;
use crate::storage::{Local, Memory, Storage};

pub(super) fn in_memory() -> (Memory, ModelDir) {
    let disk = Memory::default();
    (disk.clone(), ModelDir::new(Arc::new(disk)))
}

pub(super) fn name(generation: u64, sequence: u64) -> CheckpointId {
    CheckpointId {
        generation,
        sequence,
    }
}

fn trained(count: usize) -> Shards {
    let shards = Shards::new(&layout(10), count);
    shards.train(1, 5);
    shards
}

fn write_parts(
    dir: &ModelDir,
    shards: &Shards,
    name: CheckpointId,
    budget: usize,
) -> Result<Manifest> {
    let mut parts = Vec::new();
    for store in &shards.0 {
        store.start_snapshot();
        for number in 0.. {
            let Some((part, bytes)) = next_part_within(store, name, number, budget)? else {
                break;
            };
            dir.put_part(&part, &bytes)?;
            parts.push(part);
        }
    }
    let layout = Layout::clone(shards.0[0].layout());
    let ledger = Ledger::from(vec![(0, 3), (7, 9)]);
    Ok(Manifest::new(
        name,
        layout,
        ledger,
        json!({"best": 0.1}),
        parts,
    ))
}

fn save(dir: &ModelDir, shards: &Shards, name: CheckpointId, keep: usize) -> Result<Manifest> {
    let manifest = write_parts(dir, shards, name, usize::MAX)?;
    dir.commit(&manifest, keep)?;
    Ok(manifest)
}

fn on_disk(disk: &dyn Storage) -> Vec<CheckpointId> {
    let files = disk.list(CHECKPOINTS).unwrap();
    let names: BTreeSet<_> = files
        .iter()
        .map(|file| checkpoint_of(&file.name).unwrap().0)
        .collect();
    names.into_iter().collect()
}

fn loaded(dir: &ModelDir) -> Option<CheckpointId> {
    dir.read_model(Reader::open)
        .unwrap()
        .map(|(manifest, _)| manifest.name)
}

fn edit(disk: &Memory, file: &str, from: &str, to: &str) {
    let text = String::from_utf8(disk.read(file).unwrap().into()).unwrap();
    assert!(text.contains(from));
    disk.put(file, text.replacen(from, to, 1).as_bytes())
        .unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn training_goes_on_unchanged_on_any_number_of_shards(
        len in prop_oneof![1..20_usize, 16_000..50_000_usize],
        rows in 0..400_usize,
        writers in 1..6_usize,
        readers in 1..6_usize,
        budget in 1000..300_000_usize, counts: bool,
    ) {
        let (_, dir) = in_memory();
        let layout = if counts { counting_layout(len) } else { layout(len) };
        let (before, after) = (Shards::new(&layout, writers), Shards::new(&layout, readers));
        (1..4).for_each(|t| before.train(t, rows));
        let written = write_parts(&dir, &before, name(1, 1), budget).unwrap();
        dir.commit(&written, 9).unwrap();
        prop_assert_eq!(&dir.latest(&[]).unwrap().unwrap(), &written);
        for part in &written.parts {
            // A part that came over the network may lie at any address.
            let shifted = [&[0][..], &dir.read_part(part).unwrap()].concat();
            after.0.iter().for_each(|store| load_part(store, part, &shifted[1..]).unwrap());
        }
        let rewritten = save(&dir, &after, name(1, 2), 9).unwrap();
        prop_assert_eq!(dir.weights_sha256(&written).unwrap(), dir.weights_sha256(&rewritten).unwrap());

        // The same rows again, so that their optimizer state, counts and ages show.
        for t in [3, 1, 2, 3] {
            before.train(t, rows);
            after.train(t, rows);
            prop_assert!(before.weights() == after.weights());
        }
    }
}

#[test]
fn the_reader_gives_the_shards_weights_in_memory_and_from_scratch_files() {
    let (_, dir) = in_memory();
    let layout = layout(20_000);
    let shards = Shards::new(&layout, 3);
    let mut gradient = Gradient::random(&layout, 1, 1.0, 1500);
    let negative = [u64::MAX - 1, 1 << 63];
    gradient.rows[2].extend(negative.map(|id| (id, vec![1.0; 8])));
    let ids: BTreeSet<_> = gradient.rows[2]
        .iter()
        .map(|row| row.0.cast_signed())
        .collect();
    shards.apply(1, &[gradient]);
    let manifest = write_parts(&dir, &shards, name(1, 1), 50_000).unwrap();
    let (expected, all): (_, Vec<_>) = (shards.weights(), (0..IDS).collect());
    for budget in [1, 5000, 1 << 30] {
        let reader = Reader::open_within(&dir, &manifest, budget).unwrap();
        assert!(reader.dense() == expected.dense);
        for (table, rows) in expected.rows.iter().enumerate() {
            assert!(
                reader.pull(table, &all).unwrap() == *rows,
                "budget {budget}"
            );
        }
        let (mut rows, mut walked) = (reader.rows(2), Vec::new());
        while let Some(id) = rows.advance().unwrap() {
            let pulled = reader.pull(2, &[id.cast_unsigned()]).unwrap();
            assert_eq!(rows.weights(), bytemuck::cast_slice::<_, u8>(&pulled));
            walked.push(id);
        }
        assert!(walked.iter().eq(&ids) && reader.count(2).unwrap() == ids.len() as u64);
    }
}

#[test]
fn a_part_is_the_documented_safetensors_file() {
    let shards = trained(1);
    let store = &shards.0[0];
    store.start_snapshot();
    let (part, bytes) = next_part(store, name(2, 7), 0).unwrap().unwrap();
    assert!(next_part(store, name(2, 7), 1).unwrap().is_none());
    assert_eq!(
        part.file,
        "checkpoints/000002-000007/shard-000-part-0000.safetensors"
    );

    let file = SafeTensors::deserialize(&bytes).unwrap();
    let kernel = file.tensor("dense/deep/kernel/0").unwrap();
    assert_eq!((kernel.dtype(), kernel.shape()), (Dtype::F32, &[3, 10][..]));
    assert_eq!(
        &kernel.data()[..40],
        bytemuck::cast_slice::<_, u8>(&store.pull(&[]).dense[..10])
    );

    let ids = file.tensor("ids/word").unwrap();
    let rows = file.tensor("rows/word").unwrap();
    assert_eq!((ids.dtype(), rows.shape()), (Dtype::U64, &[5, 16][..]));
    let first = u64::from_le_bytes(ids.data()[..8].try_into().unwrap());
    let pulled = store.pull(&[&[], &[], &[first]]);
    assert_eq!(
        &rows.data()[..32],
        bytemuck::cast_slice::<_, u8>(&pulled.rows[2])
    );
}

#[test]
fn the_hash_follows_the_weights_alone() {
    let hash = |shards: &Shards| {
        let (_, dir) = in_memory();
        dir.weights_sha256(&save(&dir, shards, name(1, 1), 1).unwrap())
            .unwrap()
    };
    let mut dense = Layout::clone(&layout(10));
    let mut sparse = Layout::default();
    std::mem::swap(&mut dense.tables, &mut sparse.tables);

    let shards = Shards::new(&Arc::new(dense), 3);
    shards.train(1, 0);
    let expected = Sha256::digest(bytemuck::cast_slice::<_, u8>(&shards.weights().dense));
    assert_eq!(hash(&shards), hex::encode(expected));

    let sparse = Arc::new(sparse);
    let after = |seeds: &[u64]| {
        let shards = Shards::new(&sparse, 1);
        for &seed in seeds {
            shards.apply(1, &[Gradient::random(&sparse, seed, 1.0, 6)]);
        }
        hash(&shards)
    };
    assert_eq!(after(&[1, 2]), after(&[2, 1]));
    assert_ne!(after(&[1, 2]), after(&[1, 2, 2]));
}

#[test]
fn the_hash_refuses_a_checkpoint_without_one_of_its_shards() {
    let (_, dir) = in_memory();
    for missing in 0..2 {
        let mut manifest = save(&dir, &trained(2), name(1, 1), 1).unwrap();
        manifest.parts.remove(missing);
        assert!(dir.weights_sha256(&manifest).is_err());
    }
}

#[test]
fn values_that_are_not_finite_are_never_saved() {
    let (disk, dir) = in_memory();
    let shards = trained(1);
    let mut gradient = Gradient::random(&layout(10), 0, 1.0, 1);
    gradient.rows[0][0].1[0] = f32::INFINITY;
    shards.apply(2, &[gradient]);
    let error = save(&dir, &shards, name(1, 1), 1).unwrap_err();
    assert!(error.to_string().starts_with("wide/city"), "{error}");
    assert_eq!(on_disk(&disk), []);
}

#[test]
fn a_part_of_another_model_is_refused() {
    let (_, dir) = in_memory();
    let part = &save(&dir, &trained(1), name(1, 1), 1).unwrap().parts[0];
    let bytes = dir.read_part(part).unwrap();
    type Change = fn(&mut Layout);
    let changes: [(Change, &str); 4] = [
        (
            |layout| layout.variables[0].shape = vec![9],
            "deep/kernel has 9 in all",
        ),
        (
            |layout| layout.variables[2].rule = layout.variables[0].rule.clone(),
            "[1, 1] instead of F32 [3, 1]",
        ),
        (
            |layout| layout.tables[2].dim = 4,
            "[5, 16] instead of F32 [5, 8]",
        ),
        (|layout| layout.tables.truncate(2), "there is no table word"),
    ];
    for (change, message) in changes {
        let mut other = Layout::clone(&layout(10));
        change(&mut other);
        let error = load_part(&Shards::new(&Arc::new(other), 1).0[0], part, &bytes).unwrap_err();
        assert!(format!("{error:#}").contains(message), "{error:#}");
    }
}

#[test]
fn a_damaged_part_sends_readers_to_the_checkpoint_before() {
    let (disk, dir) = in_memory();
    save(&dir, &trained(2), name(1, 1), 2).unwrap();
    let manifest = save(&dir, &trained(2), name(1, 2), 2).unwrap();
    let part = &manifest.parts[1];
    let mut flipped = disk.read(&part.file).unwrap().to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    assert_eq!(loaded(&dir), Some(name(1, 2)));
    assert!(
        load_part(&trained(1).0[0], part, &flipped)
            .unwrap_err()
            .is::<Damaged>()
    );

    for replacement in [Some(&flipped[..]), Some(&flipped[..10]), None] {
        match replacement {
            Some(bytes) => disk.put(&part.file, bytes).unwrap(),
            None => disk.delete(&part.file).unwrap(),
        }
        assert!(dir.read_part(part).unwrap_err().is::<Damaged>());
        assert_eq!(loaded(&dir), Some(name(1, 1)));
    }
}

#[test]
fn a_part_that_cannot_be_read_is_not_called_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let dir = ModelDir::new(Arc::new(Local::new(folder.path())));
    let part = &save(&dir, &trained(1), name(1, 1), 1).unwrap().parts[0];
    std::fs::remove_file(folder.path().join(&part.file)).unwrap();
    std::fs::create_dir(folder.path().join(&part.file)).unwrap();
    assert!(!dir.read_part(part).unwrap_err().is::<Damaged>());
    assert!(dir.read_model(Reader::open).is_err());
}

#[test]
fn a_damaged_manifest_is_passed_over_but_a_newer_format_is_an_error() {
    let (disk, dir) = in_memory();
    for sequence in 1..=4 {
        save(&dir, &trained(1), name(1, sequence), 4).unwrap();
    }
    let manifest = |sequence| file_in(name(1, sequence), "manifest.json");
    edit(&disk, &manifest(4), "\"best\": 0.1", "\"best\": 0.2");
    disk.put(&manifest(3), b"{\"format\": 1, \"na").unwrap();
    assert_eq!(dir.latest(&[]).unwrap().unwrap().name, name(1, 2));
    assert_eq!(dir.latest(&[name(1, 2)]).unwrap().unwrap().name, name(1, 1));

    edit(&disk, &manifest(2), "\"format\": 1", "\"format\": 3");
    assert!(
        dir.latest(&[])
            .unwrap_err()
            .to_string()
            .contains("use a newer gradwell")
    );
}

#[test]
fn pruning_keeps_the_last_sound_ones_and_spares_later_work() {
    let folder = tempfile::tempdir().unwrap();
    let disk = Arc::new(Local::new(folder.path()));
    let (dir, shards) = (ModelDir::new(disk.clone()), trained(2));
    for sequence in 1..=3 {
        save(&dir, &shards, name(1, sequence), 3).unwrap();
    }
    disk.put(&file_in(name(1, 3), "manifest.json"), b"")
        .unwrap();
    write_parts(&dir, &shards, name(1, 4), usize::MAX).unwrap();
    write_parts(&dir, &shards, name(2, 1), usize::MAX).unwrap();

    save(&dir, &shards, name(1, 5), 2).unwrap();
    assert_eq!(on_disk(&*disk), [name(1, 2), name(1, 5), name(2, 1)]);
    assert_eq!(
        folder.path().join(CHECKPOINTS).read_dir().unwrap().count(),
        3
    );
}

#[test]
fn an_old_leader_harms_no_checkpoint_that_its_successor_needs() {
    let (disk, dir) = in_memory();
    let shards = trained(1);
    let _old = dir.claim(&Claim::default()).unwrap();
    save(&dir, &shards, name(1, 1), 1).unwrap();
    let _new = dir.claim(&Claim::default()).unwrap();
    save(&dir, &shards, name(1, 2), 1).unwrap();
    assert_eq!(on_disk(&disk), [name(1, 1), name(1, 2)]);

    let overtaken = write_parts(&dir, &shards, name(1, 3), usize::MAX).unwrap();
    save(&dir, &shards, name(2, 1), 1).unwrap();
    assert!(dir.commit(&overtaken, 1).is_err());
    assert_eq!(on_disk(&disk), [name(2, 1)]);
    save(&dir, &shards, name(1, 4), 1).unwrap();
    assert_eq!(loaded(&dir), Some(name(2, 1)));
}

#[test]
fn parts_are_written_once_and_only_among_checkpoints() {
    let (_, dir) = in_memory();
    let shards = trained(1);
    let part = save(&dir, &shards, name(1, 1), 1).unwrap().parts.remove(0);
    let bytes = dir.read_part(&part).unwrap();
    for file in [
        "job.json",
        "checkpoints/../x.safetensors",
        "checkpoints/000001-000002/manifest.json",
    ] {
        assert!(
            dir.put_part(
                &Part {
                    file: file.into(),
                    ..part.clone()
                },
                &bytes
            )
            .is_err()
        );
    }
    shards.train(2, 5);
    let error = save(&dir, &shards, name(1, 1), 1).unwrap_err();
    assert!(error.to_string().contains("never overwritten"), "{error}");
    assert_eq!(dir.read_part(&part).unwrap(), bytes);
}

#[test]
fn a_disk_that_fails_at_any_write_leaves_only_whole_checkpoints() {
    // Two parts and a manifest are written, and as many deleted.
    for changes in 0..=6 {
        let (disk, dir) = in_memory();
        save(&dir, &trained(2), name(1, 1), 1).unwrap();
        disk.fail_after(changes, ErrorKind::StorageFull);
        let outcome = save(&dir, &trained(2), name(1, 2), 1);
        assert_eq!(outcome.is_ok(), changes >= 3);
        assert_eq!(
            loaded(&dir),
            Some(name(1, if outcome.is_ok() { 2 } else { 1 }))
        );
        if let Some(earlier) = dir.latest(&[name(1, 2)]).unwrap() {
            dir.weights_sha256(&earlier).unwrap();
        }
        if let Err(error) = outcome {
            let error = error.to_string();
            assert!(
                error.contains("memory/checkpoints/000001-000002/")
                    && error.contains("the disk is full"),
                "{error}"
            );
        }
        disk.repair();
        save(&dir, &trained(2), name(1, 3), 1).unwrap();
        assert_eq!(on_disk(&disk), [name(1, 3)]);
    }
}

#[test]
fn rival_leaders_get_different_generations_above_all_earlier_ones() {
    let folder = tempfile::tempdir().unwrap();
    let dir = &ModelDir::new(Arc::new(Local::new(folder.path())));
    assert!(dir.latest_claim().unwrap().is_none());
    save(dir, &trained(1), name(4, 1), 1).unwrap();
    let claim = &Claim {
        leader: "chief 0".into(),
        cluster: "a".into(),
        nonce: "n".into(),
        ..Claim::default()
    };
    let mut claims = std::thread::scope(|scope| {
        let rivals = [(); 3].map(|()| scope.spawn(|| dir.claim(claim).unwrap()));
        rivals.map(|rival| rival.join().unwrap())
    });
    claims.sort_by_key(|claim| claim.0);
    assert_eq!(claims.each_ref().map(|claim| claim.0), [5, 6, 7]);
    assert!(dir.has_claim(6, "n") && !dir.has_claim(6, "other") && !dir.has_claim(8, "n"));
    assert_eq!(dir.latest_claim().unwrap(), Some((7, claim.clone(), true)));
    drop(claims);
    assert_eq!(dir.latest_claim().unwrap(), Some((7, claim.clone(), false)));
}

#[test]
fn the_summary_is_replaced_and_removed() {
    let (disk, dir) = in_memory();
    dir.put_summary(&json!({"status": "stopped"})).unwrap();
    disk.fail_after(0, ErrorKind::ReadOnlyFilesystem);
    let error = dir.put_summary(&json!({})).unwrap_err().to_string();
    assert!(
        error.contains("memory/summary.json") && error.contains("the disk is read-only"),
        "{error}"
    );
    disk.repair();
    assert_eq!(dir.summary().unwrap(), Some(json!({"status": "stopped"})));
    dir.remove_summary().unwrap();
    assert_eq!(dir.summary().unwrap(), None);
}

#[test]
fn a_reader_slower_than_the_job_still_gets_a_whole_checkpoint() {
    let ((_, dir), shards) = (in_memory(), trained(2));
    let digest = dir.weights_sha256(&save(&dir, &shards, name(1, 1), 1).unwrap());
    let mut saved = 1;
    let found = dir.read_model(|source, manifest| {
        saved += 1;
        save(&dir, &shards, name(1, saved), 1)?;
        source.weights_sha256(manifest)
    });
    let (manifest, found) = found.unwrap().unwrap();
    assert_eq!((manifest.name, found), (name(1, 2), digest.unwrap()));
    assert_eq!(dir.checkpoints().unwrap(), [name(1, 3)]);
}
