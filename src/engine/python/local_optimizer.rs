//! A window's local rules as the classes and settings of `torch.optim`.

use serde_json::{Value, json};

use crate::engine::Window;
use crate::optim::{Method, Rule};

/// The optimizer has made so many `updates` before this window.
pub fn request(window: &Window, variables: usize, updates: u64) -> Value {
    // Each distinct rule, with its variables and its tables.
    let mut groups: Vec<(&Rule, [Vec<usize>; 2])> = Vec::new();
    for (at, rule) in window
        .rules
        .iter()
        .enumerate()
        .filter(|(_, rule)| rule.is_optimizer())
    {
        let group = groups
            .iter()
            .position(|(known, _)| *known == rule)
            .unwrap_or_else(|| {
                groups.push((rule, Default::default()));
                groups.len() - 1
            });
        match at.checked_sub(variables) {
            None => groups[group].1[0].push(at),
            Some(table) => groups[group].1[1].push(table),
        }
    }
    let rules = groups.iter().map(|(rule, [variables, tables])| {
        let (class, settings) = in_torch(rule);
        json!({"class": class, "settings": settings, "variables": variables, "tables": tables})
    });
    let rates = (0..window.batches.len() as u64).map(|index| {
        let step = window.schedule_step(index, updates + index + 1);
        Vec::from_iter(groups.iter().map(|(rule, _)| rule.rate_at(step)))
    });
    json!({
        "window": window.job.train.window,
        "is_fresh": updates == 0,
        "clip_value": window.job.optimizer.clip_value,
        "clip_norm": window.job.optimizer.clip_norm,
        "rules": Value::from_iter(rules),
        "rates": Value::from_iter(rates),
    })
}

fn in_torch(rule: &Rule) -> (&'static str, Value) {
    let (class, mut settings) = match rule.method {
        Method::Momentum { momentum, nesterov } => (
            "SGD",
            json!({"momentum": momentum, "nesterov": nesterov && momentum > 0.0}),
        ),
        Method::Adagrad {
            initial_accumulator,
            epsilon,
            ..
        } => (
            "Adagrad",
            json!({"initial_accumulator_value": initial_accumulator, "eps": epsilon}),
        ),
        Method::RmsProp {
            rho,
            momentum,
            epsilon,
            centered,
            ..
        } => (
            "RMSprop",
            json!({"alpha": rho, "momentum": momentum, "eps": epsilon, "centered": centered}),
        ),
        Method::Adam {
            beta1,
            beta2,
            epsilon,
        } => ("Adam", json!({"betas": [beta1, beta2], "eps": epsilon})),
        // The job's validation leaves only SGD.
        _ => ("SGD", json!({})),
    };
    settings["lr"] = json!(rule.learning_rate);
    let (class, decay) = match rule.penalties.weight_decay {
        0.0 => (class, 2.0 * rule.penalties.l2),
        decay => ("AdamW", decay),
    };
    settings["weight_decay"] = json!(decay);
    (class, settings)
}
