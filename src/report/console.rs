//! What the leader shows: results on stdout, progress on stderr.

use std::io::{self, Write};

use serde_json::json;

use super::progress;
use crate::control::Shown;
use crate::protocol::Watched;

pub struct Console {
    json: bool,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    pub fn show(&mut self, shown: Shown) {
        let line = match shown {
            Shown::Progress(now) => return progress::show(&now, self.json),
            Shown::Watched(watched) if self.json => json!(watched).to_string(),
            Shown::Watched(Watched { step, name, values }) => {
                let values: Vec<_> = values.iter().map(|value| format!("{value:.4}")).collect();
                format!("step {step}: {name} = [{}]", values.join(", "))
            }
            Shown::Evaluated { step, metrics } => return progress::evaluated(step, &metrics),
            Shown::Score(score) => score.to_string(),
            Shown::Summary(summary) => {
                progress::clear();
                summary.to_string()
            }
        };
        // Losing the reader is no reason to stop training.
        progress::suspend(|| drop(writeln!(io::stdout(), "{line}")));
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        progress::clear();
    }
}
