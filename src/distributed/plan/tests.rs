use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn job(train: &str) -> Job {
    let data = r#""data": {"train": "t.csv", "holdout": 0.5, "label": {"column": "y", "type": "number"}},
        "features": [{"name": "x", "type": "numeric"}]"#;
    Job::from_json(&format!(r#"{{{data}, "train": {{{train}}}}}"#)).unwrap()
}

fn plan(blocks: &[u32], train: &str) -> Plan {
    Plan::new(
        &job(train),
        [(); 2].map(|()| vec![blocks.to_vec()]),
        4,
        None,
    )
}

/// Of equal files, in blocks of 100 rows.
fn large_plan(files: usize, file_rows: usize, train: &str) -> Plan {
    let (job, blocks) = (job(train), vec![100; file_rows / 100]);
    let runs = Runs::choose(&job, vec![file_rows as u64; files], 300, None);
    Plan::new(&job, [vec![blocks; files], Vec::new()], 300, runs)
}

/// The blocks that each task of an epoch draws on.
fn blocks_of_tasks(plan: &Plan, epoch: u64) -> Vec<Vec<usize>> {
    let steps = epoch * plan.epoch_steps()..(epoch + 1) * plan.epoch_steps();
    let blocks = |step| plan.select(plan.rest_of_task(step), 0).spans;
    let starts = steps.step_by(plan.task_steps(0) as usize);
    Vec::from_iter(starts.map(|step| blocks(step).iter().map(|span| span.block).collect()))
}

fn rows(selection: &Selection) -> Vec<(usize, u32)> {
    let spans = selection.spans.iter();
    let all: Vec<_> = spans
        .flat_map(|span| span.rows.clone().map(|row| (span.block, row)))
        .collect();
    selection
        .order
        .iter()
        .map(|&position| all[position as usize])
        .collect()
}

fn all_rows(blocks: &[u32]) -> Vec<(usize, u32)> {
    let blocks = blocks.iter().enumerate();
    blocks
        .flat_map(|(block, &rows)| (0..rows).map(move |row| (block, row)))
        .collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn each_epoch_has_every_row_once_and_only_its_last_batch_is_short(
        mut blocks in prop::collection::vec(0_u32..40, 0..30),
        batch_size in 1_usize..20,
        lanes in 1_u32..6,
        runs in prop::option::of((0_u64..150, 0_u64..100, 0_u64..300)),
    ) {
        blocks.push(1);
        let train = format!(r#""epochs": 2, "batch_size": {batch_size}, "batches_per_step": {lanes}"#);
        let runs = runs.map(|(whole_file, run, task)| Runs { whole_file, run, task });
        let files = Vec::from_iter(blocks.chunks(5).map(Vec::from));
        let plan = Plan::new(&job(&train), [files, Vec::new()], 4, runs);
        for epoch in 0..2 {
            let steps = (0..plan.steps()).filter(|&step| plan.epoch_of(step) == epoch);
            let slots = steps.flat_map(|step| (0..lanes).map(move |lane| (step, lane)));
            let mut batches: Vec<_> = slots.map(|(step, lane)| rows(&plan.select(step..step + 1, lane))).collect();
            while batches.pop_if(|batch| batch.is_empty()).is_some() {}
            prop_assert!(batches[..batches.len() - 1].iter().all(|batch| batch.len() == batch_size));
            let mut seen = batches.concat();
            seen.sort_unstable();
            prop_assert_eq!(seen, all_rows(&blocks));
        }
        prop_assert_eq!(plan.rows_in(&(0..plan.steps()).into()), 2 * plan.rows_per_epoch());

        let task = plan.rest_of_task(0);
        let one_by_one: Vec<_> = task.clone().flat_map(|step| rows(&plan.select(step..step + 1, 0))).collect();
        prop_assert_eq!(rows(&plan.select(task, 0)), one_by_one);
    }

    #[test]
    fn a_refit_adds_epochs_over_the_held_out_rows_too(
        blocks in prop::collection::vec(1_u32..40, 1..10),
        batch_size in 1_usize..20,
        lanes in 1_u32..4,
    ) {
        let train = format!(r#""epochs": 3, "batch_size": {batch_size}, "batches_per_step": {lanes}"#);
        let (plain, plan) = (plan(&blocks, &train), plan(&blocks, &format!(r#"{train}, "refit_epochs": 2"#)));
        prop_assert_eq!(plan.last_scored_step(), plain.steps());
        let mut seen = vec![Vec::new(); 5];
        for (step, lane) in (0..plan.steps()).flat_map(|step| (0..lanes).map(move |lane| (step, lane))) {
            let selection = plan.select(step..step + 1, lane);
            prop_assert!(step >= plain.steps() || selection == plain.select(step..step + 1, lane));
            seen[plan.epoch_of(step) as usize].extend(rows(&selection));
        }
        for (epoch, seen) in seen.iter_mut().enumerate() {
            seen.sort_unstable();
            prop_assert_eq!(&*seen, &all_rows(&blocks.repeat(1 + epoch / 3)));
        }
        prop_assert_eq!(plan.rows_in(&(0..plan.steps()).into()), 7 * plan.rows_per_epoch());
    }
}

#[test]
fn max_steps_cuts_the_plan_without_changing_it() {
    let (whole, cut) = (
        plan(&[50; 99], r#""batch_size": 8"#),
        plan(&[50; 99], r#""batch_size": 8, "max_steps": 41"#),
    );
    assert_eq!((cut.steps(), cut.rest_of_task(40)), (41, 40..41));
    assert_eq!(cut.select(40..41, 0), whole.select(40..41, 0));
}

#[test]
fn epochs_differ_unless_shuffling_is_off() {
    let first_batches = |shuffle: bool| {
        let plan = plan(
            &[10; 64],
            &format!(r#""epochs": 2, "batch_size": 10, "shuffle": {shuffle}"#),
        );
        [0, 64].map(|step| rows(&plan.select(step..step + 1, 0)))
    };
    assert_eq!(first_batches(false), [all_rows(&[10]), all_rows(&[10])]);
    let [first, second] = first_batches(true);
    assert_ne!(first, second);
}

#[test]
fn evaluation_has_every_row_once_in_order() {
    let plan = plan(&[999; 7], "");
    let seen: Vec<_> = (0..plan.eval_batches())
        .flat_map(|batch| rows(&plan.select_eval(batch)))
        .collect();
    assert_eq!(seen, all_rows(&[999; 7]));
}

#[test]
fn image_files_are_shuffled_one_by_one_and_dealt_a_step_at_a_time() {
    let job = r#"{"data": {"train": "photos", "label": {"type": "class"}}, "train": {"batch_size": 10},
        "features": [{"name": "image", "type": "image", "shape": [8, 8, 3]}]}"#;
    let plan = Plan::new(
        &Job::from_json(job).unwrap(),
        [vec![vec![32; 10]], vec![vec![25]]],
        4,
        None,
    );
    assert_eq!((plan.task_steps(0), plan.eval_batches()), (1, 3));
    let batches = Vec::from_iter((0..32).map(|step| rows(&plan.select(step..step + 1, 0))));
    let blocks = |batch: &Vec<(usize, u32)>| {
        std::collections::BTreeSet::from_iter(batch.iter().map(|row| row.0)).len()
    };
    assert!(batches.iter().all(|batch| blocks(batch) > 3));
    let mut seen = batches.concat();
    seen.sort_unstable();
    assert_eq!(seen, all_rows(&[32; 10]));
}

#[test]
fn a_small_file_is_read_by_about_one_task() {
    for (files, file_rows) in [(64, 2_000), (100, 20_000), (400, 5_000), (3_000, 500)] {
        let plan = large_plan(files, file_rows, r#""batch_size": 128"#);
        let files_of = |blocks: &Vec<usize>| {
            let files = blocks.iter().map(|block| block / (file_rows / 100));
            std::collections::BTreeSet::from_iter(files).len()
        };
        let reads: usize = blocks_of_tasks(&plan, 0).iter().map(files_of).sum();
        assert!(
            plan.has_whole_files(0) && reads <= files * 8 / 7,
            "{reads} of {files}"
        );
    }
}

#[test]
fn every_task_of_sorted_data_has_each_part_in_nearly_its_share() {
    for (files, file_rows, parts) in [(1, 2_000_000, 10), (400, 5_000, 4)] {
        let plan = large_plan(files, file_rows, r#""batch_size": 128, "epochs": 2"#);
        let epochs = [0, 1].map(|epoch| blocks_of_tasks(&plan, epoch));
        assert_ne!(epochs[0], epochs[1]);
        for (blocks, part) in epochs.iter().flatten().zip((0..parts).cycle()) {
            let own = blocks
                .iter()
                .filter(|&block| block * parts / 20_000 == part);
            let share = (own.count() * parts) as f64 / blocks.len() as f64;
            assert!((0.7..1.3).contains(&share), "{share} in {files} files");
        }
    }
}
