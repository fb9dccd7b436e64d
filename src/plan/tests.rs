use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn plan(blocks: &[u32], train: &str) -> Plan {
    let data = r#""data": {"train": "t.csv", "label": {"column": "y", "type": "number"}},
        "features": [{"name": "x", "type": "numeric"}]"#;
    let job = Job::from_json(&format!(r#"{{{data}, "train": {{{train}}}}}"#)).unwrap();
    Plan::from_blocks(&job, blocks.to_vec(), blocks.to_vec(), 4)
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
    ) {
        blocks.push(1);
        let train = format!(r#""epochs": 2, "batch_size": {batch_size}, "batches_per_step": {lanes}"#);
        let plan = plan(&blocks, &train);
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
        prop_assert_eq!(plan.rows_in(&vec![(0, plan.steps())].into()), 2 * plan.rows_per_epoch());

        let task = plan.rest_of_task(0);
        let one_by_one: Vec<_> = task.clone().flat_map(|step| rows(&plan.select(step..step + 1, 0))).collect();
        prop_assert_eq!(rows(&plan.select(task, 0)), one_by_one);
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
fn picture_files_are_shuffled_one_by_one_and_dealt_a_step_at_a_time() {
    let job = r#"{"data": {"train": "photos", "label": {"type": "class"}}, "train": {"batch_size": 10},
        "features": [{"name": "image", "type": "image", "shape": [8, 8, 3]}]}"#;
    let plan = Plan::from_blocks(&Job::from_json(job).unwrap(), vec![32; 10], vec![25], 4);
    assert_eq!((plan.task_steps(), plan.eval_batches()), (1, 3));
    let batches = Vec::from_iter((0..32).map(|step| rows(&plan.select(step..step + 1, 0))));
    let blocks = |batch: &Vec<(usize, u32)>| {
        std::collections::BTreeSet::from_iter(batch.iter().map(|row| row.0)).len()
    };
    assert!(batches.iter().all(|batch| blocks(batch) > 3));
    let mut seen = batches.concat();
    seen.sort_unstable();
    assert_eq!(seen, all_rows(&[32; 10]));
}
