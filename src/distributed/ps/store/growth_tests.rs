//! Tables that meet new ids without end.

use std::ops::Range;

use serde_json::json;

use super::testing::{layout, snapshot};
use super::*;
use crate::distributed::variables::{MemoryPolicy, Retention};
use crate::job::{InitSpec, WhenFull};
use crate::optim::Rule;

const DIM: usize = 16;
/// Leaves about 2 MB for rows.
const SMALL_MB: u64 = 67;

fn store(retention: Option<(u32, u32)>, megabytes: Option<u64>, when_full: WhenFull) -> Store {
    let mut table = layout(1).tables[0].clone();
    table.dim = DIM;
    table.init.distribution = InitSpec::Zeros;
    table.rule = Rule::from_json(json!({"type": "adagrad"}));
    table.retention = retention.map(|(admit_after, expire_after_steps)| Retention {
        admit_after,
        expire_after_steps,
    });
    let layout = Layout {
        tables: vec![table],
        memory: MemoryPolicy {
            megabytes,
            when_full,
        },
        ..Layout::default()
    };
    Store::new(Arc::new(layout), 0, 1)
}

fn push(store: &Store, ids: impl IntoIterator<Item = u64>) {
    let ids: Vec<_> = ids.into_iter().collect();
    let gradient = vec![1.0; ids.len() * DIM];
    let part = ShardGradient {
        weight: 1.0,
        ids: vec![&ids],
        rows: vec![&gradient],
        ..ShardGradient::default()
    };
    store.apply(1, 1.0, &[part]);
}

/// 500 ids that no other step has.
fn fresh(step: u64) -> Range<u64> {
    (step + 1) << 32..((step + 1) << 32) + 500
}

#[test]
fn a_row_takes_little_more_than_its_weights_and_state() {
    let store = store(Some((1, 1000)), None, WhenFull::Stop);
    let estimate = bytes_per_row(&store.layout().tables[0]);
    assert!(estimate * 10 < 14 * 2 * DIM * size_of::<f32>());
    for step in 0..60 {
        push(&store, fresh(step));
        let each = store.budget().row_bytes() / (500 * (step as usize + 1));
        assert!(each.abs_diff(estimate) <= 6, "{each} bytes at step {step}");
    }
}

#[test]
fn the_memory_of_expired_ids_is_used_again() {
    for admit_after in [1, 2] {
        let store = store(Some((admit_after, 10)), None, WhenFull::Stop);
        (0..10).for_each(|step| push(&store, fresh(step)));
        let living = store.budget().row_bytes();
        (10..100).for_each(|step| push(&store, fresh(step)));
        assert!(store.budget().row_bytes() < living * 3 / 2);
        let saved = snapshot(&store);
        let rows = if admit_after == 1 {
            &saved.rows[0]
        } else {
            &saved.waiting[0]
        };
        assert_eq!(rows.ids.len(), 10 * 500);
        assert!(
            rows.ids
                .iter()
                .zip(&*rows.counts)
                .all(|(id, usage)| *usage == [1, 100 - (id >> 32) as u32])
        );
    }
}

#[test]
fn eviction_keeps_the_budget_and_the_frequent_ids() {
    let full = store(Some((1, 0)), Some(SMALL_MB), WhenFull::Evict);
    let roomy = store(None, None, WhenFull::Stop);
    let frequent = Vec::from_iter(0..2000);
    for step in 0..80 {
        // They are then the oldest ids, but not the rarest.
        let repeated = frequent.iter().copied().filter(|_| step < 3);
        push(&full, repeated.clone().chain(fresh(step)));
        push(&roomy, repeated.chain(fresh(step)));
    }
    let bytes = full.budget().row_bytes();
    assert!((1_000_000..2_000_000).contains(&bytes), "{bytes}");
    assert!(!full.budget().is_full() && roomy.budget().row_bytes() > 3 * bytes);
    let kept = Vec::from_iter(frequent.into_iter().chain(fresh(79)));
    assert!(full.rows(&[&kept]) == roomy.rows(&[&kept]));
    assert_eq!(full.rows(&[&[fresh(0).start]]), [0.0; DIM]);
}

#[test]
fn a_store_is_full_at_its_budget_or_when_the_machine_is() {
    let small = store(None, Some(SMALL_MB), WhenFull::Stop);
    let full_at = (0..100).find(|&step| {
        push(&small, fresh(step));
        small.budget().is_full()
    });
    assert!(
        full_at > Some(10)
            && small
                .budget()
                .full_message()
                .contains("67 MB (tables.memory_mb)")
    );
    let again = store(None, Some(SMALL_MB), WhenFull::Stop);
    again.load(&snapshot(&small)).unwrap();
    assert!(!again.budget().is_exceeded());

    let large = store(None, None, WhenFull::Stop);
    (0..60).for_each(|step| push(&large, fresh(step)));
    assert!(!large.budget().is_full());
    large.budget().adapt(|| Some(1_000_000));
    push(&large, fresh(60));
    assert!(large.budget().is_full() && large.budget().full_message().contains("its machine"));
}

#[test]
fn a_push_that_names_an_id_twice_stores_it_once() {
    for retention in [None, Some((1, 1)), Some((2, 0))] {
        let store = store(retention, None, WhenFull::Stop);
        push(&store, [7, 7, 7]);
        let saved = snapshot(&store);
        assert!(*saved.rows[0].ids == [7] && saved.waiting.is_empty());
    }
}
