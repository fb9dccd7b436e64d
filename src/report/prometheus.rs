//! `/metrics`, in Prometheus's text format.

use super::history::History;
use crate::protocol::{BottleneckKind, Overview, Snapshot, Times};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// A name that ends in `_total` is a counter. A family without samples is left out.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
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

    fn one(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.family(name, help, value.into().map(|value| (String::new(), value)));
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        let value = value.replace('\\', "\\\\").replace('"', "\\\"");
        format!("{name}=\"{}\"", value.replace('\n', "\\n"))
    };
    format!(
        "{{{}}}",
        pairs.iter().map(pair).collect::<Vec<_>>().join(",")
    )
}

pub fn render(overview: &Overview, history: &History) -> String {
    let mut out = Exposition::default();
    let who = labels(&[
        ("role", overview.me.role.name()),
        ("index", &overview.me.index.to_string()),
        ("version", env!("CARGO_PKG_VERSION")),
    ]);
    out.family("info", "Who this process is.", [(who, 1.0)]);
    let leads = f64::from(overview.job.is_some());
    out.one("leader", "1 if this process leads.", leads);
    if let Some(effort) = overview.effort {
        let help = "Rows computed here, repeats included.";
        out.one("worker_rows_total", help, effort.rows as f64);
        let names = Times::NAMES.map(|name| labels(&[("activity", name)]));
        let seconds = names.into_iter().zip(effort.seconds.to_array());
        out.family("worker_seconds_total", "Where the time went.", seconds);
    }
    if let Some(served) = overview.served {
        let (requests, updates) = (served.requests as f64, served.updates as f64);
        out.one(
            "shard_requests_total",
            "Pushes and pulls received.",
            requests,
        );
        out.one("shard_updates_total", "Steps applied.", updates);
        let help = "Time with an update or a pull under way.";
        out.one("shard_busy_seconds_total", help, served.busy_seconds);
    }
    if let Some(job) = &overview.job {
        render_job(job, history, &mut out);
    }
    out.0
}

fn render_job(job: &Snapshot, history: &History, out: &mut Exposition) {
    out.one(
        "step",
        "Steps done. It falls at a rollback.",
        job.step as f64,
    );
    out.one("planned_steps", "Steps in the job.", job.steps as f64);
    out.one("epoch", "The epoch, from 1.", job.epoch as f64);
    out.one(
        "remaining_seconds",
        "Estimated time left.",
        job.seconds_left,
    );
    out.one("loss", "Recent training loss.", job.loss);
    out.one(
        "staleness",
        "Recent mean staleness, in steps.",
        job.staleness,
    );
    out.one(
        "examples_per_second",
        "Recent speed.",
        job.examples_per_second,
    );
    out.one("recoveries_total", "Rollbacks.", job.recoveries as f64);
    out.one(
        "generation",
        "Rises with each leader.",
        job.generation as f64,
    );
    let metrics = history.evaluation();
    let metrics = metrics.map(|(name, value)| (labels(&[("metric", name)]), value));
    out.family("eval", "The latest evaluation.", metrics);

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
