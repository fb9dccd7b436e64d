use super::*;

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::new(seed);
    (0..len).map(|_| rng.unit() - 0.5).collect()
}

/// Shapes that reach each path: vectors, tiny, ragged, deep, cut into parts, and shared among threads.
const SHAPES: [(usize, usize, usize); 9] = [
    (11, 5003, 24),
    (1, 1, 1),
    (1, 70, 33),
    (37, 2, 19),
    (40, 66, 1),
    (7, 9, 5),
    (67, 1301, 131),
    (128, 784, 512),
    (1001, 67, 97),
];

/// Every way to transpose the two sides, with and without a bias and a clamp.
fn products(
    (rows, depth, columns): (usize, usize, usize),
    mut each: impl FnMut(&[f32], &dyn Fn(usize) -> f64),
) {
    let (left, right) = (random(rows * depth, 1), random(depth * columns, 2));
    let bias = random(columns, 3);
    for left in [matrix(&left, depth), matrix(&left, rows).reversed_axes()] {
        for right in [
            matrix(&right, columns),
            matrix(&right, depth).reversed_axes(),
        ] {
            for is_finished in [false, true] {
                let mut out = vec![f32::NAN; rows * columns];
                let finish = Finish {
                    bias: is_finished.then_some(&bias[..]),
                    ceiling: is_finished.then_some(0.5),
                };
                product(&mut out, left, right, finish);
                each(&out, &|at| {
                    let term = |k| {
                        f64::from(left[[at / columns, k]]) * f64::from(right[[k, at % columns]])
                    };
                    let sum: f64 = (0..depth).map(term).sum();
                    match is_finished {
                        true => (sum + f64::from(bias[at % columns])).clamp(0.0, 0.5),
                        false => sum,
                    }
                });
            }
        }
    }
}

#[test]
fn products_match_plain_sums() {
    for shape in SHAPES {
        products(shape, |out, expected| {
            for at in (0..out.len()).rev().step_by(1 + out.len() / 997) {
                assert!(
                    (f64::from(out[at]) - expected(at)).abs() < 1e-4,
                    "{shape:?} at {at}"
                );
            }
        });
    }
}

#[test]
fn products_have_the_same_bits_on_any_threads() {
    let bits = || {
        let mut bits = Vec::new();
        for shape in SHAPES {
            products(shape, |out, _| {
                bits.extend(out.iter().map(|value| value.to_bits()))
            });
        }
        bits
    };
    let alone = bits();
    for threads in [2, 5] {
        assert_eq!(
            on_threads(threads, || threads::threads_for(128 * 784)),
            threads
        );
        assert!(on_threads(threads, bits) == alone, "{threads} threads");
    }
}

/// One value in about eight is not zero.
fn mostly_zeros(len: usize, seed: u64) -> Vec<f32> {
    let keep = |value: f32| if value > 0.375 { value } else { 0.0 };
    random(len, seed).into_iter().map(keep).collect()
}

#[test]
fn skipping_zeros_changes_no_bit() {
    for (rows, depth, columns) in [(128, 64, 128), (131, 201, 190), (257, 784, 129)] {
        let bias = random(columns, 3);
        for case in 0..16 {
            let [on_left, turn_left, turn_right, shared] = [1, 2, 4, 8].map(|bit| case & bit != 0);
            let (left, right) = match on_left {
                true => (mostly_zeros(rows * depth, 1), random(depth * columns, 2)),
                false => (random(rows * depth, 1), mostly_zeros(depth * columns, 2)),
            };
            let view = |values, rows, columns, is_turned| match is_turned {
                true => view::View::from(matrix(values, rows).reversed_axes()),
                false => matrix(values, columns).into(),
            };
            let left = view(&left[..], rows, depth, turn_left);
            let right = view(&right[..], depth, columns, turn_right);
            assert_eq!(sparse::suits(&left, &right), on_left);
            assert_eq!(sparse::suits(&right.t(), &left.t()), !on_left);
            let finish = Finish {
                bias: on_left.then_some(&bias[..]),
                ceiling: on_left.then_some(0.5),
            };
            let [mut skipped, mut tiled] = [(); 2].map(|()| vec![f32::NAN; rows * columns]);
            on_threads(if shared { 3 } else { 1 }, || {
                product(&mut skipped, left, right, finish)
            });
            let out_rows = view::Axis::plain(rows, columns);
            matrix::multiply(&mut tiled, out_rows, left, right, 0..depth, finish);
            assert!(skipped == tiled, "{rows}×{depth}×{columns}, case {case}");
        }
    }
}

#[test]
fn vector_loops_match_scalar_arithmetic() {
    for len in [0, 1, 15, 16, 17, 203] {
        let (x, y) = (random(len, 1), random(len, 2));
        let mut out = vec![f32::NAN; len];
        scale_into(&mut out, &x, 0.3);
        add_scaled(&mut out, &y, -1.7);
        let expected: Vec<f32> = x.iter().zip(&y).map(|(x, y)| x * 0.3 + y * -1.7).collect();
        assert_eq!(out, expected);
    }
}

#[test]
fn a_value_that_is_not_finite_is_found_anywhere() {
    assert!(all_finite(&[]) && all_finite(&[f32::MAX, f32::MIN, -0.0, 1e-45]));
    for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for at in 0..150 {
            let mut values = random(150, 1);
            values[at] = bad;
            assert!(!all_finite(&values), "{bad} at {at}");
        }
    }
}

/// The generator's well-known first outputs from a state of zero.
#[test]
fn the_generator_is_splitmix64() {
    let mut rng = Rng::new(0);
    assert_eq!(rng.next_u64(), 0xe220_a839_7b1d_cdaf);
    assert_eq!(rng.next_u64(), 0x6e78_9e6a_a1b9_65f4);
}

#[test]
fn small_pairs_mix_to_distinct_values() {
    let mixed = (0..200).flat_map(|a| (0..200).map(move |b| mix(a, b)));
    assert_eq!(
        mixed.collect::<std::collections::BTreeSet<_>>().len(),
        200 * 200
    );
}

#[test]
fn every_order_is_about_equally_likely() {
    let mut counts = std::collections::BTreeMap::new();
    for seed in 0..24_000 {
        let mut items = [0, 1, 2, 3];
        shuffle(&mut items, seed);
        *counts.entry(items).or_insert(0) += 1;
    }
    assert_eq!(counts.len(), 24);
    assert!(
        counts.values().all(|count| (870..1130).contains(count)),
        "{counts:?}"
    );
}
