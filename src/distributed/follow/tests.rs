use std::sync::Arc;

use super::*;
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{Ledger, Segment};
use crate::job::Job;
use crate::kernels::Rng;
use crate::storage::{Memory, Storage};

fn job(lanes: u64) -> Job {
    let job = serde_json::json!({
        "data": {"train": "in", "follow": true, "label": {"type": "number"}},
        "features": [{"name": "x", "type": "numeric"}],
        "train": {"epochs": 2, "batch_size": 3, "batches_per_step": lanes},
    });
    Job::from_value(job).unwrap()
}

fn taken(number: u64) -> Decision {
    Decision {
        file: FileKey {
            entry: 0,
            name: format!("{number}.csv").into(),
        },
        stamp: Stamp {
            size: 1,
            modified: number,
            is_open: false,
        },
        verdict: Verdict::Taken(Measures {
            rows: 1 + number,
            row_bytes: 4,
            bad_rows: 0,
            content: number,
        }),
    }
}

#[test]
fn a_worker_selects_each_row_of_a_segment_once_in_the_tasks_that_the_leader_deals() {
    let mut rng = Rng::new(1);
    for lanes in 1..5 {
        let first = Plan::new(&job(lanes), [vec![vec![10]], Vec::new()], 4, None);
        let (mut whole, mut all_rows) = (first.clone(), 20);
        for _ in 0..20 {
            let blocks = Vec::from_iter((0..1 + rng.below(5)).map(|_| 1 + rng.below(40) as u32));
            let (rows, row_bytes) = (blocks.iter().sum::<u32>().into(), 1 << rng.below(25));
            let steps = whole.append(rows, row_bytes);
            let segment = Segment {
                first_step: steps.start,
                rows,
                row_bytes,
                ..Segment::default()
            };
            let own = first.of_segment(&segment).with_blocks(blocks.clone());
            let mut seen = Vec::new();
            for step in steps.clone() {
                assert_eq!(own.rest_of_task(step), whole.rest_of_task(step));
                for lane in 0..lanes as u32 {
                    let selected = own.select(step..step + 1, lane);
                    let spans = selected.spans.iter();
                    let rows = spans.flat_map(|it| it.rows.clone().map(|row| (it.block, row)));
                    let rows = Vec::from_iter(rows);
                    seen.extend(selected.order.iter().map(|&at| rows[at as usize]));
                }
            }
            seen.sort_unstable();
            let all = (0..)
                .zip(blocks)
                .flat_map(|(block, rows)| (0..rows).map(move |row| (block, row)));
            assert_eq!(seen, Vec::from_iter(all));
            all_rows += rows;
            assert_eq!(whole.rows_in(&Ledger::from(0..steps.end)), all_rows);
        }
    }
}

#[test]
fn of_two_leaders_that_decide_under_one_number_both_go_on_with_the_first() {
    let dir = ModelDir::new(Arc::new(Memory::default()));
    let log = dir.segment_log(0);
    let first = log.append(0, vec![taken(0), taken(1)]).unwrap();
    assert_eq!(log.append(0, vec![taken(7)]).unwrap(), first);
    assert_eq!(log.append(1, Vec::new()).unwrap(), first[1..]);
    assert_eq!(dir.segment_log(3).read(0).unwrap(), []);
}

#[test]
fn a_long_log_is_read_from_its_indexes_and_damage_is_never_taken_for_its_end() {
    let disk = Memory::default();
    let dir = ModelDir::new(Arc::new(disk.clone()));
    let (log, all) = (dir.segment_log(0), Vec::from_iter((0..600).map(taken)));
    for (at, some) in all.chunks(7).enumerate() {
        log.append(7 * at, some.to_vec()).unwrap();
    }
    disk.put("segments/000000-000000003.json", b"{}").unwrap();
    disk.put("segments/000000-index-000000256.json", b"")
        .unwrap();
    assert_eq!(log.read(0).unwrap(), all);

    let name = "segments/000000-000000590.json";
    let text = String::from_utf8(disk.read(name).unwrap().into()).unwrap();
    disk.put(name, text.replace("591", "592").as_bytes())
        .unwrap();
    assert!(log.read(0).unwrap_err().to_string().contains(name));
}

#[test]
fn a_file_cannot_enter_the_plan_twice() {
    let mut plan = Plan::new(&job(1), [vec![vec![10]], Vec::new()], 4, None);
    let twice = History::new(Vec::new(), vec![taken(1), taken(2), taken(1)], &mut plan);
    assert!(twice.is_err_and(|error| error.to_string().contains("record 2")));
}

#[test]
fn a_moved_file_is_known_even_if_it_has_a_twin() {
    let mut plan = Plan::new(&job(1), [vec![vec![10]], Vec::new()], 4, None);
    let Decision {
        stamp,
        verdict: Verdict::Taken(measures),
        ..
    } = taken(1)
    else {
        unreachable!()
    };
    let twin = Decision {
        file: taken(2).file,
        ..taken(1)
    };
    let history = History::new(Vec::new(), vec![taken(1), twin.clone()], &mut plan).unwrap();
    let mut folder = Folder::default();
    folder.files.insert(twin.file, stamp);
    let verdict = history.judge(&taken(3).file, stamp, Ok(measures), &folder);
    assert_eq!(verdict, Some(Verdict::SameAs(0)));
}

#[test]
fn a_file_in_a_folder_that_cannot_be_read_does_not_count_as_deleted() {
    let key = |name: &str| FileKey {
        entry: 0,
        name: name.into(),
    };
    let mut folder = Folder::default();
    assert!(!folder.would_show(&key("day2/a.csv")));
    folder.update(Listing {
        changed: vec![(key("day1/a.csv"), taken(0).stamp)],
        unread: vec![key("day2")],
        ..Listing::default()
    });
    let names = ["day2/a.csv", "day20/a.csv"];
    assert_eq!(
        names.map(|name| folder.would_show(&key(name))),
        [false, true]
    );
}
