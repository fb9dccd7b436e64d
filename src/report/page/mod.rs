//! The live page, and `report.html`, which is the same page with its data inside.

use serde_json::json;

use super::history::History;
use crate::protocol::{Overview, Snapshot};

pub fn live() -> String {
    assemble("null")
}

/// What the live page asks for every second.
pub fn data(overview: &Overview, history: &History) -> String {
    let ask = overview.ask.as_ref().map(ToString::to_string);
    match &overview.job {
        Some(job) => json!({"job": job, "history": history}),
        None => json!({"me": overview.me.to_string(), "ask": ask}),
    }
    .to_string()
}

pub fn saved(job: &Snapshot, history: &History) -> String {
    // Inside a script element only `<` can end the data, and in JSON it occurs only in strings.
    let data = json!({"job": job, "history": history}).to_string();
    assemble(&data.replace('<', "\\u003c"))
}

fn assemble(data: &str) -> String {
    let script = concat!(include_str!("plot.js"), include_str!("page.js"));
    include_str!("page.html")
        .replacen("/* style */", include_str!("page.css"), 1)
        .replacen("/* script */", script, 1)
        .replacen("/* data */", data, 1)
}
