use super::Precision::F32;
use super::convolution::Convolution;
use super::sparse::Side;
use super::*;

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::new(seed);
    (0..len).map(|_| rng.unit() - 0.5).collect()
}

/// Shapes that reach each path: vectors, tiny, ragged, deep, cut into parts, and shared among threads.
const SHAPES: [(usize, usize, usize); 10] = [
    (11, 5003, 24),
    (25, 5003, 40),
    (1, 1, 1),
    (1, 70, 33),
    (37, 2, 19),
    (40, 66, 1),
    (7, 9, 5),
    (67, 1301, 131),
    (128, 784, 512),
    (1001, 67, 97),
];

fn cases() -> impl Iterator<Item = ((usize, usize, usize), Precision)> {
    let both = |shape| [Precision::F32, Precision::Bf16].map(|precision| (shape, precision));
    SHAPES.into_iter().flat_map(both)
}

/// Every way to transpose the two sides, with and without a bias and a clamp.
fn products(
    (rows, depth, columns): (usize, usize, usize),
    precision: Precision,
    mut each: impl FnMut(&[f32], &dyn Fn(usize) -> f64),
) {
    let (left, right) = (random(rows * depth, 1), random(depth * columns, 2));
    let bias = random(columns, 3);
    let factor = |value: f32| match precision {
        Precision::Bf16 if rows.min(depth).min(columns) >= 24 => {
            half::bf16::from_f32(value).to_f64()
        }
        _ => f64::from(value),
    };
    for left in [matrix(&left, depth), matrix(&left, rows).reversed_axes()] {
        for right in [
            matrix(&right, columns),
            matrix(&right, depth).reversed_axes(),
        ] {
            for has_epilogue in [false, true] {
                let mut out = vec![f32::NAN; rows * columns];
                let epilogue = Epilogue {
                    bias: has_epilogue.then_some(&bias[..]),
                    ceiling: has_epilogue.then_some(0.5),
                };
                matmul(&mut out, left, right, epilogue, precision);
                each(&out, &|at| {
                    let term =
                        |k| factor(left[[at / columns, k]]) * factor(right[[k, at % columns]]);
                    let sum: f64 = (0..depth).map(term).sum();
                    match has_epilogue {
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
    for (shape, precision) in cases() {
        products(shape, precision, |out, expected| {
            for at in (0..out.len()).rev().step_by(1 + out.len() / 997) {
                assert!(
                    (f64::from(out[at]) - expected(at)).abs() < 1e-4,
                    "{shape:?} in {precision:?} at {at}"
                );
            }
        });
    }
}

#[test]
fn products_have_the_same_bits_on_any_threads() {
    let bits = || {
        let mut bits = Vec::new();
        for (shape, precision) in cases() {
            products(shape, precision, |out, _| {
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
            let [on_left, left_t, right_t, shared] = [1, 2, 4, 8].map(|bit| case & bit != 0);
            let (left, right) = match on_left {
                true => (mostly_zeros(rows * depth, 1), random(depth * columns, 2)),
                false => (random(rows * depth, 1), mostly_zeros(depth * columns, 2)),
            };
            let view = |values, rows, columns, is_transposed| match is_transposed {
                true => view::View::from(matrix(values, rows).reversed_axes()),
                false => matrix(values, columns).into(),
            };
            let left = view(&left[..], rows, depth, left_t);
            let right = view(&right[..], depth, columns, right_t);
            let epilogue = Epilogue {
                bias: on_left.then_some(&bias[..]),
                ceiling: on_left.then_some(0.5),
            };
            let side = if on_left { Side::Left } else { Side::Right };
            // A short product gains only on some CPUs.
            let chosen = sparse::side(&left, &right, epilogue, F32);
            assert!(chosen == Some(side) || (chosen.is_none() && depth < 784));
            let [mut skipped, mut tiled] = [(); 2].map(|()| vec![f32::NAN; rows * columns]);
            on_threads(if shared { 3 } else { 1 }, || {
                sparse::matmul(&mut skipped, left, right, epilogue, side)
            });
            let out_rows = view::Axis::plain(rows, columns);
            matrix::multiply(&mut tiled, out_rows, left, right, 0..depth, epilogue, F32);
            assert!(skipped == tiled, "{rows}×{depth}×{columns}, case {case}");
        }
    }
}

/// The outputs, and the gradients of the kernel and the input.
fn passes(of: Convolution, volumes: usize, round: impl Fn(f32) -> f32) -> [Vec<f32>; 3] {
    let random = |len, seed| Vec::from_iter(random(len, seed).into_iter().map(&round));
    let len = |sides: [usize; 3], channels| volumes * sides.iter().product::<usize>() * channels;
    let input = random(len(of.window.input, of.inputs), 1);
    let gradient = random(len(of.window.output(), of.outputs), 2);
    let (kernel, bias) = (
        random(of.window.taps() * of.inputs * of.outputs, 3),
        random(of.outputs, 4),
    );
    let epilogue = Epilogue {
        bias: Some(&bias),
        ceiling: Some(1.0),
    };
    let mut results = [&gradient, &kernel, &input].map(|like| vec![f32::NAN; like.len()]);
    let scratch = &mut AlignedVec::default();
    of.forward(&mut results[0], &input, &kernel, epilogue, scratch);
    of.kernel_gradient(&mut results[1], &input, &gradient, scratch);
    of.input_gradient(&mut results[2], &gradient, &kernel, scratch);
    results
}

#[track_caller]
fn assert_close(ours: &[Vec<f32>], theirs: &[Vec<f32>]) {
    for (ours, theirs) in ours.iter().flatten().zip(theirs.iter().flatten()) {
        assert!((ours - theirs).abs() < 5e-5, "{ours} is not {theirs}");
    }
}

fn convolution([height, width]: [usize; 2], stride: usize, padding: usize) -> Convolution {
    Convolution {
        window: Sliding {
            input: [1, height, width],
            size: [1, 3, 3],
            stride: [1, stride, stride],
            padding: [0, padding, padding],
        },
        inputs: 32,
        outputs: 40,
        precision: F32,
        is_training: false,
    }
}

#[test]
fn winograd_matches_the_direct_product_and_has_the_same_bits_on_any_threads() {
    for (sides, padding, volumes) in [
        ([14, 14], 1, 3),
        ([7, 9], 0, 31),
        ([5, 4], 2, 27),
        ([41, 23], 1, 1),
    ] {
        let direct = convolution(sides, 1, padding);
        let fast = Convolution {
            is_training: true,
            ..direct
        };
        let [expected, found] = [direct, fast].map(|it| passes(it, volumes, |value| value));
        assert!(
            found[0] != expected[0] && found[2] != expected[2],
            "{sides:?} is direct"
        );
        assert_close(&found, &expected);
        assert!(on_threads(3, || passes(fast, volumes, |value| value)) == found);
    }
}

#[test]
fn a_convolution_in_bf16_is_that_of_its_rounded_factors() {
    let rounded = |value| half::bf16::from_f32(value).to_f32();
    for (sides, stride, padding, inputs) in
        [([7, 7], 1, 1, 32), ([8, 5], 2, 1, 33), ([9, 6], 1, 0, 3)]
    {
        let exact = Convolution {
            inputs,
            ..convolution(sides, stride, padding)
        };
        let halved = Convolution {
            precision: Precision::Bf16,
            ..exact
        };
        assert_close(&passes(halved, 5, rounded), &passes(exact, 5, rounded));
        let [exact, halved] = [exact, halved].map(|it| passes(it, 5, |value| value));
        assert!(
            exact[0] != halved[0] && exact[1] != halved[1],
            "nothing was rounded"
        );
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
