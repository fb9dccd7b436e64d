//! `/metrics`, in Prometheus's text format.

use super::history::History;
use crate::distributed::control::ProcessStatus;
use crate::distributed::protocol::{BottleneckKind, JobStatus, Times};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
pub struct Exposition(pub String);

impl Exposition {
    /// A name that ends in `_total` is a counter. A family without samples is left out.
    pub fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, f64)>,
    ) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let name = format!("gradwell_{name}");
        let mut head = Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        for (labels, value) in samples.into_iter().filter(|(_, value)| value.is_finite()) {
            self.0.extend(head.take());
            self.0 += &format!("{name}{labels} {value}\n");
        }
    }

    pub fn one(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.family(name, help, value.into().map(|value| (String::new(), value)));
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let (name, mut count) = (format!("gradwell_{name}"), 0);
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} histogram\n");
        let bounds = histogram.bounds.iter().map(f64::to_string);
        for (bound, own) in bounds.chain(["+Inf".into()]).zip(&histogram.counts) {
            count += own;
            self.0 += &format!("{name}_bucket{} {count}\n", labels(&[("le", &bound)]));
        }
        self.0 += &format!("{name}_sum {}\n{name}_count {count}\n", histogram.sum);
    }
}

pub struct Histogram {
    bounds: &'static [f64],
    /// One more than the bounds.
    counts: Vec<u64>,
    sum: f64,
}

impl Histogram {
    pub fn new(bounds: &'static [f64]) -> Self {
        Self {
            bounds,
            counts: vec![0; bounds.len() + 1],
            sum: 0.0,
        }
    }

    pub fn add(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
        self.sum += value;
    }
}

pub fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        let value = value.replace('\\', "\\\\").replace('"', "\\\"");
        format!("{name}=\"{}\"", value.replace('\n', "\\n"))
    };
    let pairs: Vec<_> = pairs.iter().map(pair).collect();
    format!("{{{}}}", pairs.join(","))
}

pub(super) fn render(status: &ProcessStatus, history: &History) -> String {
    let mut out = Exposition::default();
    let who = labels(&[
        ("role", status.me.role.name()),
        ("index", &status.me.index.to_string()),
        ("version", env!("CARGO_PKG_VERSION")),
    ]);
    out.family("info", "Who this process is.", [(who, 1.0)]);
    let leads = f64::from(status.job.is_some());
    out.one("leader", "1 if this process leads.", leads);
    if let Some(stats) = status.stats {
        let help = "Rows computed here, repeats included.";
        out.one("worker_rows_total", help, stats.rows as f64);
        let names = Times::NAMES.map(|name| labels(&[("activity", name)]));
        let seconds = names.into_iter().zip(stats.seconds.to_array());
        out.family("worker_seconds_total", "Where the time went.", seconds);
    }
    if let Some(served) = status.served {
        let (requests, updates) = (served.requests as f64, served.updates as f64);
        let help = "Pushes and pulls received.";
        out.one("shard_requests_total", help, requests);
        out.one("shard_updates_total", "Steps applied.", updates);
        let help = "Time with an update or a pull under way.";
        out.one("shard_busy_seconds_total", help, served.busy_seconds);
    }
    if let Some(job) = &status.job {
        render_job(job, history, &mut out);
    }
    out.0
}

fn render_job(job: &JobStatus, history: &History, out: &mut Exposition) {
    let (step, steps) = (job.step as f64, job.steps as f64);
    let (speed, left) = (job.examples_per_second, job.seconds_left);
    let (recoveries, generation) = (job.recoveries as f64, job.generation as f64);
    out.one("step", "Steps done. It falls at a rollback.", step);
    out.one("planned_steps", "Steps in the job.", steps);
    out.one("epoch", "The epoch, from 1.", job.epoch as f64);
    out.one("remaining_seconds", "Estimated time left.", left);
    out.one("loss", "Recent training loss.", job.loss);
    let help = "Recent mean staleness, in steps.";
    out.one("staleness", help, job.staleness);
    out.one("examples_per_second", "Recent speed.", speed);
    out.one("recoveries_total", "Rollbacks.", recoveries);
    out.one("generation", "Rises with each leader.", generation);
    let metrics = history.evaluation();
    let metrics = metrics.map(|(name, value)| (labels(&[("metric", name)]), value));
    out.family("eval", "The latest evaluation.", metrics);

    if let Some(follow) = &job.follow {
        let help = "The age of the oldest file that is not yet trained.";
        out.one("follow_lag_seconds", help, follow.lag_seconds);
        let help = "Rows that are taken and not yet trained.";
        out.one("follow_untrained_rows", help, follow.untrained_rows as f64);
        let files = [
            ("taken", follow.files),
            ("untrained", follow.untrained_files),
            ("arriving", follow.arriving_files),
            ("set_aside", follow.set_aside_files),
            ("deletable", follow.deletable_files),
        ];
        let files = files.map(|(state, count)| (labels(&[("state", state)]), count as f64));
        out.family("follow_files", "A file may be in several states.", files);
    }

    let members = || {
        job.members
            .iter()
            .map(|m| (labels(&[("member", &m.name)]), m))
    };
    let up = members().map(|(name, member)| (name, f64::from(member.state.is_up())));
    out.family("member_up", "0 if it is absent, has left or is lost.", up);
    let speeds = members().filter_map(|(name, member)| Some((name, member.examples_per_second?)));
    out.family("member_examples_per_second", "Its recent speed.", speeds);
    let found = job.bottlenecks.iter().map(|found| {
        let kind = match found.kind {
            BottleneckKind::Straggler => "straggler",
            BottleneckKind::OverloadedPs => "overloaded_ps",
        };
        (labels(&[("member", &found.member), ("kind", kind)]), 1.0)
    });
    out.family("bottleneck", "A member that holds the job back.", found);
}
