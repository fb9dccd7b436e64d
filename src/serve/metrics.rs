//! What `/metrics` says.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use http::StatusCode;
use parking_lot::Mutex;

use super::Server;
use crate::report::prometheus::{Exposition, Histogram, labels};

const SECONDS: [f64; 14] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0,
];

pub struct Metrics(Mutex<Counts>);

struct Counts {
    answers: BTreeMap<StatusCode, u64>,
    instances: u64,
    seconds: Histogram,
    loads: u64,
    failed_loads: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        Self(Mutex::new(Counts {
            answers: [(StatusCode::OK, 0)].into(),
            instances: 0,
            seconds: Histogram::new(&SECONDS),
            loads: 0,
            failed_loads: 0,
        }))
    }
}

impl Metrics {
    pub fn count_answer(&self, status: StatusCode) {
        *self.0.lock().answers.entry(status).or_default() += 1;
    }

    pub fn count_instances(&self, count: usize) {
        self.0.lock().instances += count as u64;
    }

    pub fn count_time(&self, time: Duration) {
        self.0.lock().seconds.add(time.as_secs_f64());
    }

    pub fn count_load(&self) {
        self.0.lock().loads += 1;
    }

    pub fn count_failed_load(&self) {
        self.0.lock().failed_loads += 1;
    }

    pub fn render(&self, server: &Server) -> String {
        let (mut out, counts) = (Exposition::default(), self.0.lock());
        let who = labels(&[
            ("model", &server.name),
            ("version", env!("CARGO_PKG_VERSION")),
        ]);
        out.family("serve_info", "Who this process is.", [(who, 1.0)]);
        let answers = (counts.answers.iter())
            .map(|(status, &count)| (labels(&[("code", status.as_str())]), count as f64));
        out.family("serve_requests_total", "Answers, on any route.", answers);
        let help = "From the end of a body to its predictions.";
        out.histogram("serve_request_seconds", help, &counts.seconds);
        let (instances, open) = (counts.instances as f64, server.connections.count() as f64);
        out.one("serve_instances_total", "Instances predicted.", instances);
        out.one("serve_connections", "Open connections.", open);
        let (loads, failures) = (counts.loads as f64, counts.failed_loads as f64);
        out.one("serve_loads_total", "Checkpoints taken up.", loads);
        let help = "Tries to read the newest or best checkpoint that failed.";
        out.one("serve_failed_loads_total", help, failures);
        drop(counts);
        let Ok(model) = server.model.read().clone() else {
            return out.0;
        };
        out.one("serve_step", "The step that is served.", model.step as f64);
        let time = model.loaded_at.duration_since(UNIX_EPOCH).ok();
        let (time, help) = (time.map(|it| it.as_secs_f64()), "When it was taken up.");
        out.one("serve_load_timestamp_seconds", help, time);
        let unseen = (model.job.encoder.iter().flat_map(|it| it.unseen()))
            .map(|(feature, count)| (labels(&[("feature", feature)]), count as f64));
        let help = "Values that a vocabulary lacks.";
        out.family("serve_unseen_values_total", help, unseen);
        out.0
    }
}
