use serde_json::{Value, json};

use super::{Method, Rule};
use crate::job::OptimizerSpec;
use crate::kernels::Rng;

fn spec(section: Value) -> anyhow::Result<OptimizerSpec> {
    let spec: OptimizerSpec = serde_json::from_value(section)?;
    spec.validate(false).map(|()| spec)
}

fn rule(section: Value) -> Rule {
    Rule::from_json(section)
}

fn rule_of(spec: &OptimizerSpec, variable: &str) -> Rule {
    Rule::new(spec.for_variable(variable, 2), false)
}

fn initial_state(rule: &Rule, len: usize) -> Vec<f32> {
    (0..rule.slots())
        .flat_map(|slot| vec![rule.initial_slot(slot); len])
        .collect()
}

fn rules() -> Vec<Rule> {
    let ftrl = json!({"type": "ftrl", "l1": 0.02, "l2": 0.3, "l2_shrinkage": 0.1, "beta": 1});
    let mut any_power = ftrl.clone();
    any_power["learning_rate_power"] = json!(-0.7);
    let adam =
        json!({"type": "adam", "learning_rate": 0.1, "beta1": 0.8, "beta2": 0.95, "epsilon": 0.01});
    let adagrad = json!({"type": "adagrad", "initial_accumulator": 0, "epsilon": 0.01});
    let mut sections = vec![adagrad, adam, ftrl, any_power];
    for kind in [
        "sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "adamw",
    ] {
        sections.push(json!({"type": kind, "learning_rate": 0.02}));
        sections.push(json!({"type": kind, "learning_rate": 0.002, "l1": 0.05, "l2": 0.2}));
    }
    for (centered, momentum) in [(true, 0.0), (false, 0.5), (true, 0.5)] {
        sections.push(
            json!({"type": "rmsprop", "rho": 0.8, "centered": centered, "momentum": momentum}),
        );
    }
    sections.push(json!({"type": "adamw", "learning_rate": 0.01, "weight_decay": 2}));
    sections.into_iter().map(rule).collect()
}

/// a and b start at zero and the loss is mean((a + b − 100)²). The answers for a + b were computed
/// in 64 bits, and TensorFlow 2.22 gives those of 20 steps within 1e-5.
#[test]
fn optimizers_give_their_known_answers() {
    for (section, steps, expected) in [
        (
            json!({"type": "sgd", "learning_rate": 1e-4}),
            1000,
            18.128562,
        ),
        (
            json!({"type": "adagrad", "learning_rate": 1}),
            20,
            14.724724,
        ),
        (json!({"type": "adam", "learning_rate": 1}), 20, 38.793222),
        (
            json!({"type": "ftrl", "learning_rate": 1, "l1": 10, "l2": 1}),
            20,
            14.396034,
        ),
        (
            json!({"type": "momentum", "learning_rate": 0.001}),
            20,
            22.732501,
        ),
        (
            json!({"type": "nesterov", "learning_rate": 0.001}),
            20,
            23.909268,
        ),
        (
            json!({"type": "rmsprop", "learning_rate": 0.1}),
            20,
            5.6623838,
        ),
        // Keras's defaults.
        (
            json!({"type": "rmsprop", "learning_rate": 0.1, "initial_accumulator": 0, "epsilon": 1e-7}),
            20,
            5.6629559,
        ),
        (json!({"type": "adamw", "learning_rate": 1}), 20, 37.370738),
        // From zero and without penalties, FTRL is Adagrad.
        (json!({"type": "ftrl", "learning_rate": 1}), 20, 14.724724),
    ] {
        let rule = rule(section);
        let (mut weights, mut state) = ([0.0; 2], initial_state(&rule, 2));
        for step in 1..=steps {
            let gradient = [weights[0] + weights[1] - 100.0; 2];
            rule.at_step(step)
                .apply(&mut weights, &mut state, &gradient);
        }
        let sum = f64::from(weights[0] + weights[1]);
        assert!((sum / expected - 1.0).abs() < 1e-5, "{rule:?} gave {sum}");
    }
}

/// The formulas of `docs/models.md`, as written there, in 64 bits.
fn reference_step(rule: &Rule, t: i32, w: f64, [a, b, c]: [f64; 3], g: f64) -> (f64, [f64; 3]) {
    let (rate, l1, l2) = (rule.learning_rate, rule.penalties.l1, rule.penalties.l2);
    let (unpenalized, g) = (g, g + l1 * w.signum() + 2.0 * l2 * w);
    let w = w - rate * rule.penalties.weight_decay * w;
    match rule.method {
        Method::Frozen | Method::MovingAverage { .. } | Method::Buffer { .. } => {
            unreachable!("not an optimizer")
        }
        Method::Sgd => (w - rate * g, [a, b, c]),
        Method::Momentum { momentum, nesterov } => {
            let u = momentum * a + g;
            (
                w - rate * if nesterov { g + momentum * u } else { u },
                [u, b, c],
            )
        }
        Method::Adagrad { epsilon, .. } => {
            let n = a + g * g;
            (w - rate * g / (n + epsilon).sqrt(), [n, b, c])
        }
        Method::RmsProp {
            rho,
            momentum,
            epsilon,
            centered,
            ..
        } => {
            let (v, m) = (rho * a + (1.0 - rho) * g * g, rho * b + (1.0 - rho) * g);
            let variance = if centered { v - m * m } else { v };
            let u = momentum * c + rate * g / (variance + epsilon).sqrt();
            (w - u, [v, m, u])
        }
        Method::Adam {
            beta1,
            beta2,
            epsilon,
        } => {
            let m = beta1 * a + (1.0 - beta1) * g;
            let v = beta2 * b + (1.0 - beta2) * g * g;
            let rate = rate * (1.0 - beta2.powi(t)).sqrt() / (1.0 - beta1.powi(t));
            (w - rate * m / (v.sqrt() + epsilon), [m, v, c])
        }
        Method::Ftrl {
            l2_shrinkage,
            beta,
            learning_rate_power,
            ..
        } => {
            let (g, p) = (unpenalized, -learning_rate_power);
            let n = a + g * g;
            let z = b + g + 2.0 * l2_shrinkage * w - (n.powf(p) - a.powf(p)) * w / rate;
            (
                (z.clamp(-l1, l1) - z) / ((n.powf(p) + beta) / rate + 2.0 * l2),
                [n, z, c],
            )
        }
    }
}

#[test]
fn every_setting_follows_the_plain_formula() {
    let mut rng = Rng::new(1);
    for rule in rules() {
        let (mut weights, mut state) = ([0.4], initial_state(&rule, 1));
        let mut reference = (
            0.4,
            [0, 1, 2].map(|slot| f64::from(rule.initial_slot(slot))),
        );
        for step in 1..=50 {
            let gradient = rng.unit() - 0.4;
            rule.at_step(step as u64)
                .apply(&mut weights, &mut state, &[gradient]);
            reference = reference_step(&rule, step, reference.0, reference.1, gradient.into());
            assert!(
                (f64::from(weights[0]) - reference.0).abs() < 1e-5,
                "{rule:?} at step {step}"
            );
        }
    }
}

#[test]
fn slices_rows_and_single_weights_give_the_same_bits() {
    const LEN: usize = 16 * 19 * 3;
    let mut rng = Rng::new(2);
    let mut draw = |_| (rng.unit() - 0.5) * 10f32.powi(-(rng.below(25) as i32));
    let start: Vec<f32> = (0..LEN).map(&mut draw).collect();
    let gradients: Vec<f32> = (0..3 * LEN).map(&mut draw).collect();
    for rule in rules() {
        let train = |dim: usize, as_rows: bool| -> Vec<u32> {
            let with_state = |weights: &[f32]| [weights, &initial_state(&rule, dim)].concat();
            let mut rows: Vec<Vec<f32>> = start.chunks(dim).map(with_state).collect();
            for (step, gradient) in (1..).zip(gradients.chunks(LEN)) {
                if as_rows {
                    rule.at_step(step)
                        .apply_rows(dim, &mut rows, gradient.chunks(dim).enumerate());
                    continue;
                }
                for (row, gradient) in rows.iter_mut().zip(gradient.chunks(dim)) {
                    let (weights, state) = row.split_at_mut(dim);
                    rule.at_step(step).apply(weights, state, gradient);
                }
            }
            rows.iter()
                .flat_map(|row| &row[..dim])
                .map(|weight| weight.to_bits())
                .collect()
        };
        let whole = train(LEN, false);
        for dim in [1, 3, 8, 16, 19, 57] {
            assert!(train(dim, false) == whole, "{rule:?} in slices of {dim}");
            assert!(train(dim, true) == whole, "{rule:?} in rows of {dim}");
        }
    }
}

#[test]
fn decaying_state_reaches_zero_without_becoming_denormal() {
    let rule = rule(json!({"type": "adam", "beta2": 0.9}));
    let (mut weights, mut state) = ([1.0], [1.0, 1.0]);
    for step in 1..1000 {
        rule.at_step(step).apply(&mut weights, &mut state, &[0.0]);
        assert!(!state.iter().any(|value| value.is_subnormal()));
    }
    assert_eq!(state, [0.0, 0.0]);
}

#[test]
fn a_nan_gradient_is_never_hidden() {
    for rule in rules() {
        let mut weights = [0.5];
        rule.at_step(1)
            .apply(&mut weights, &mut initial_state(&rule, 1), &[f32::NAN]);
        assert!(weights[0].is_nan(), "{rule:?}");
    }
}

#[test]
fn the_first_matching_group_decides() {
    let spec = spec(
        json!({"type": "adagrad", "learning_rate": 0.2, "epsilon": 0.5, "groups": [
            {"variables": "wide/bias", "learning_rate": 0.7},
            {"variables": "wide/*", "type": "sgd"},
        ]}),
    )
    .unwrap();
    let adagrad = |rate| rule(json!({"type": "adagrad", "learning_rate": rate, "epsilon": 0.5}));
    assert_eq!(rule_of(&spec, "deep/output/bias"), adagrad(0.2));
    assert_eq!(rule_of(&spec, "wide/bias"), adagrad(0.7));
    assert_eq!(
        rule_of(&spec, "wide/embedding/age"),
        rule(json!({"type": "sgd", "learning_rate": 0.01}))
    );
}

#[test]
fn bad_settings_name_their_key() {
    for (section, expected) in [
        (
            json!({"learning_rate": -1}),
            "optimizer.learning_rate is -1.0; use 0 or more",
        ),
        (json!({"learning_rate": 1e300}), "fits 32 bits"),
        (json!({"beta2": 1}), "optimizer.beta2 is 1.0"),
        (json!({"epsilon": 0}), "optimizer.epsilon is 0.0"),
        (
            json!({"type": "sgd", "momentum": 0.5}),
            "optimizer.momentum does not apply to the optimizer \"sgd\"",
        ),
        (
            json!({"type": "nesterov", "momentum": 1}),
            "optimizer.momentum is 1.0",
        ),
        (
            json!({"weight_decay": 0.1}),
            "optimizer.weight_decay does not apply",
        ),
        (json!({"clip_norm": 0}), "optimizer.clip_norm is 0.0"),
        (
            json!({"groups": [{"variables": "a", "clip_value": 1}]}),
            "move it to optimizer.clip_value",
        ),
        (
            json!({"schedule": {"type": "exponential", "decay_rate": 0.5, "staircase": true}}),
            "optimizer.schedule.decay_steps is missing",
        ),
        (
            json!({"schedule": {"decay_steps": 5}}),
            "optimizer.schedule.decay_steps does not apply",
        ),
        (
            json!({"schedule": {"type": "piecewise", "boundaries": [5], "factors": [1]}}),
            "give 2",
        ),
        (
            json!({"type": "adagrad", "initial_accumulator": 0}),
            "optimizer.initial_accumulator",
        ),
        (json!({"variables": "a"}), "only applies to a group"),
        (
            json!({"groups": [{"type": "sgd"}]}),
            "optimizer.groups[0].variables is missing",
        ),
        (
            json!({"groups": [{"variables": "a["}]}),
            "optimizer.groups[0].variables is \"a[\"",
        ),
        (
            json!({"groups": [{"variables": "a", "rho": 0.5}]}),
            "optimizer.groups[0].rho does not apply",
        ),
    ] {
        let message = spec(section).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn schedules_give_their_rates() {
    let check = |schedule: Value, expected: &[(u64, f32)]| {
        let rule = rule(json!({"type": "sgd", "learning_rate": 2, "schedule": schedule}));
        for &(step, rate) in expected {
            let mut weights = [0.0];
            rule.at_step(step).apply(&mut weights, &mut [], &[-1.0]);
            assert!(
                (weights[0] - rate).abs() < 1e-6,
                "{rule:?} at step {step}: {weights:?}"
            );
            assert_eq!(rule.rate_at(step), weights[0]);
        }
    };
    check(
        json!({"warmup_steps": 4}),
        &[(1, 0.5), (3, 1.5), (4, 2.0), (u64::MAX, 2.0)],
    );
    check(
        json!({"type": "piecewise", "boundaries": [3, 7], "factors": [1, 0.1, 0.01]}),
        &[(1, 2.0), (3, 2.0), (4, 0.2), (7, 0.2), (8, 0.02)],
    );
    let mut exponential = json!({"type": "exponential", "decay_steps": 10, "decay_rate": 0.25});
    check(
        exponential.clone(),
        &[(1, 2.0), (6, 1.0), (11, 0.5), (21, 0.125)],
    );
    exponential["staircase"] = json!(true);
    check(exponential, &[(10, 2.0), (11, 0.5), (20, 0.5)]);
    check(
        json!({"type": "cosine", "warmup_steps": 10, "decay_steps": 30, "final_factor": 0.2}),
        &[
            (5, 1.0),
            (11, 2.0),
            (21, 1.6),
            (26, 1.2),
            (41, 0.4),
            (99, 0.4),
        ],
    );
}

#[test]
fn groups_follow_the_sections_schedule_unless_they_have_one() {
    let spec = spec(json!({"schedule": {"warmup_steps": 2}, "groups": [
        {"variables": "a", "type": "sgd", "learning_rate": 1},
        {"variables": "b", "learning_rate": 1, "schedule": {}},
    ]}))
    .unwrap();
    assert_eq!(
        ["a", "b"].map(|name| rule_of(&spec, name).rate_at(1)),
        [0.5, 1.0]
    );
}

#[test]
fn scaling_an_update_scales_its_rate() {
    for rule in rules() {
        let slower = Rule {
            learning_rate: rule.learning_rate / 4.0,
            ..rule.clone()
        };
        let [scaled, expected] = [rule.at_step(3).scaled(0.25), slower.at_step(3)].map(|update| {
            let (mut weights, mut state) = ([0.4], initial_state(&rule, 1));
            update.apply(&mut weights, &mut state, &[0.7]);
            (weights, state)
        });
        assert_eq!(scaled, expected, "{rule:?}");
    }
}

#[test]
fn ftrl_keeps_its_weights_when_the_rate_falls() {
    let rule = rule(json!({"type": "ftrl"}));
    let (mut weights, mut state) = ([0.0], initial_state(&rule, 1));
    rule.at_step(1).apply(&mut weights, &mut state, &[-3.0]);
    let learned = weights[0];
    rule.at_step(2)
        .scaled(0.0)
        .apply(&mut weights, &mut state, &[1.0]);
    assert!(learned > 0.04 && (weights[0] - learned).abs() < 1e-7);
}

#[test]
fn rowwise_adagrad_accumulates_the_mean_square_of_a_row() {
    const DIM: usize = 11;
    let rule =
        rule(json!({"type": "rowwise_adagrad", "learning_rate": 0.3, "epsilon": 0.01, "l2": 0.1}));
    assert_eq!((rule.slots(), rule.row_state_len(DIM)), (1, 1));
    let mut rng = Rng::new(1);
    let mut rows = [[&[0.5; DIM][..], &[rule.initial_slot(0)]].concat()];
    let (mut weights, mut squares) = ([0.5_f64; DIM], 0.1);
    for step in 1..=20 {
        let gradient = [(); DIM].map(|()| rng.unit() - 0.5);
        rule.at_step(step)
            .apply_rows(DIM, &mut rows, [(0, &gradient[..])].into_iter());
        let grads: [f64; DIM] =
            std::array::from_fn(|at| f64::from(gradient[at]) + 0.2 * weights[at]);
        squares += grads.iter().map(|grad| grad * grad).sum::<f64>() / DIM as f64;
        for (weight, grad) in weights.iter_mut().zip(grads) {
            *weight -= 0.3 * grad / (squares + 0.01).sqrt();
        }
    }
    for (found, expected) in rows[0].iter().zip(weights.into_iter().chain([squares])) {
        assert!(
            (f64::from(*found) - expected).abs() < 1e-5,
            "{found} instead of {expected}"
        );
    }
}

/// A gradient of 1 and then only zeros, with no more scaling than momentum's own.
#[test]
fn a_late_gradient_moves_the_weight_at_once_to_where_it_would_be_by_now() {
    for kind in ["momentum", "nesterov"] {
        let rule = rule(json!({"type": kind, "learning_rate": 1, "momentum": 0.8}));
        let path = |staleness| {
            let (mut weight, mut state) = ([0.0], [0.0]);
            let step = |step| {
                let update =
                    rule.at_step(step)
                        .late_by(if step == 1 { staleness } else { step % 4 });
                update.apply(&mut weight, &mut state, &[f32::from(step == 1)]);
                weight[0]
            };
            Vec::from_iter((1..20).map(step))
        };
        for (late, prompt) in path(3).into_iter().zip(&path(0)[3..]) {
            assert!((late - prompt).abs() < 1e-5, "{kind}: {late} {prompt}");
        }
    }
}

/// The loss is w²/2. With so large an ε, Adam is linear.
#[test]
fn momentum_converges_on_stale_gradients_where_it_would_oscillate() {
    for section in [
        json!({"type": "momentum", "learning_rate": 0.04}),
        json!({"type": "adam", "learning_rate": 5e5, "epsilon": 1e6, "beta2": 0.999}),
    ] {
        let rule = rule(section);
        let distance = |told| {
            let (mut weights, mut state) = (vec![1.0_f32; 4], initial_state(&rule, 1));
            for step in 1..=300 {
                let (mut weight, gradient) = ([weights[step + 2]], [weights[step - 1]]);
                (rule.at_step(100_000).late_by(told)).apply(&mut weight, &mut state, &gradient);
                weights.extend(weight);
            }
            weights[280..]
                .iter()
                .map(|weight| weight.abs())
                .sum::<f32>()
        };
        assert!(
            distance(3) < 0.01 && distance(0) > 10.0,
            "{} {}",
            distance(3),
            distance(0)
        );
    }
}

#[test]
fn adam_moves_a_weight_little_after_its_gradients_stop_however_stale() {
    let rule = rule(json!({"type": "adam", "learning_rate": 1, "beta2": 0.95}));
    for staleness in [0, 7, 1000] {
        let (mut weight, mut state) = ([0.0_f32], [0.0; 2]);
        for step in 1000..3000 {
            let gradient = [if step == 1000 { 0.01 } else { 0.0 }];
            (rule.at_step(step).late_by(staleness)).apply(&mut weight, &mut state, &gradient);
        }
        assert!(weight[0].abs() < 10.0, "{weight:?} at {staleness}");
    }
}
