//! The lines of `metrics.jsonl`, and a bounded summary of them for the page.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const MAX_POINTS: usize = 600;
const MAX_CURVES: usize = 128;
const MAX_EVENTS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Train,
    Eval,
    Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MetricRecord {
    pub kind: Kind,
    pub step: u64,
    /// Seconds since 1970.
    pub time: f64,
    #[serde(flatten)]
    pub values: Map<String, Value>,
}

impl MetricRecord {
    /// Its numbers, under names such as `train/loss`.
    pub fn scalars(&self) -> impl Iterator<Item = (String, f64)> {
        let group = match self.kind {
            Kind::Eval => "eval",
            Kind::Train | Kind::Event => "train",
        };
        let values = self.values.iter();
        values.filter_map(move |(name, value)| Some((format!("{group}/{name}"), value.as_f64()?)))
    }
}

#[derive(Default, Serialize)]
pub struct History {
    curves: BTreeMap<String, Curve>,
    events: VecDeque<MetricRecord>,
}

/// Each point is the mean of up to `stride` values, at the step of the last of them.
#[derive(Serialize)]
struct Curve {
    points: Vec<(u64, f64)>,
    #[serde(skip)]
    stride: u64,
    #[serde(skip)]
    in_last: u64,
    latest: f64,
}

impl Curve {
    fn add(&mut self, step: u64, value: f64) {
        self.latest = value;
        if let Some((at, mean)) = self
            .points
            .last_mut()
            .filter(|_| self.in_last < self.stride)
        {
            self.in_last += 1;
            (*at, *mean) = (step, *mean + (value - *mean) / self.in_last as f64);
            return;
        }
        if self.points.len() == MAX_POINTS {
            let pairs = self.points.chunks_exact(2);
            self.points = pairs.map(|p| (p[1].0, p[0].1.midpoint(p[1].1))).collect();
            self.stride *= 2;
        }
        self.points.push((step, value));
        self.in_last = 1;
    }
}

impl History {
    pub fn add(&mut self, record: &MetricRecord) {
        if record.kind == Kind::Event {
            if self.events.len() == MAX_EVENTS {
                self.events.pop_front();
            }
            return self.events.push_back(record.clone());
        }
        self.add_points(record.step, record.scalars());
    }

    pub fn add_points(&mut self, step: u64, values: impl Iterator<Item = (String, f64)>) {
        for (name, value) in values {
            if self.curves.len() < MAX_CURVES || self.curves.contains_key(&name) {
                let new = || Curve {
                    points: Vec::new(),
                    stride: 1,
                    in_last: 0,
                    latest: value,
                };
                let curve = self.curves.entry(name).or_insert_with(new);
                curve.add(step, value);
            }
        }
    }

    /// The latest value of each of the evaluation's metrics.
    pub fn evaluation(&self) -> impl Iterator<Item = (&str, f64)> {
        let curves = self.curves.iter();
        curves.filter_map(|(name, curve)| Some((name.strip_prefix("eval/")?, curve.latest)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_is_thinned_to_means_and_keeps_its_end() {
        let mut history = History::default();
        for step in 1..=10_000 {
            let values = Map::from_iter([("loss".into(), step.into())]);
            let (kind, time) = (Kind::Train, 0.0);
            history.add(&MetricRecord {
                kind,
                step,
                time,
                values,
            });
        }
        let points = &history.curves["train/loss"].points;
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&points.len()));
        assert_eq!(points[..2], [(32, 16.5), (64, 48.5)]);
        assert_eq!(points.last(), Some(&(10_000, 9992.5)));
    }
}
