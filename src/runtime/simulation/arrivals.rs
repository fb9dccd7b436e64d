//! Files that arrive in a real folder, on the simulated clock.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use super::scenario::{FIRST_ROWS, ROWS, csv};
use super::world::{Scheduled, World};
use crate::distributed::protocol::Ledger;
use crate::model::Record;

pub const BAD_FILE: &str = "rows-bad.csv";
/// Longer than two files are apart.
pub const IDLE_SECS: u64 = 2;

pub enum Arrival {
    Write(String, String),
    Move(String, String),
}

/// The rows after the first file's, in files of all sizes. Some are written in two goes, one is bad,
/// and one gets another name.
pub fn schedule(world: &mut World) {
    let (mut at, mut next, mut steps) = (Duration::ZERO, FIRST_ROWS, Vec::new());
    while next < ROWS {
        let ids = next..ROWS.min(next + 1 + world.rng.below(14));
        let (name, text) = (format!("rows-{next}.csv"), csv(ids.clone()));
        if world.rng.below(3) == 0 {
            steps.push((at, Arrival::Write(name.clone(), csv(next..next + 1))));
            at += world.millis(150);
        }
        steps.push((at, Arrival::Write(name, text)));
        let longest = [10, 900][world.rng.below(2) as usize];
        (at, next) = (at + world.millis(longest), ids.end);
    }
    let bad = format!("{}7,1,1\n", csv(0..3));
    steps.push((at / 2, Arrival::Write(BAD_FILE.into(), bad)));
    let moved = format!("rows-{FIRST_ROWS}.csv");
    steps.push((
        at + Duration::from_millis(200),
        Arrival::Move(moved, "rows-moved.csv".into()),
    ));
    world.arrivals = steps;
    world.after(Duration::ZERO, Scheduled::Arrivals);
}

/// Those that get the epochs. A job that was begun anew has had more files to begin with.
pub fn first_rows(record: &Record) -> Ledger {
    let mut rows = Ledger::default();
    for (file, _, measures) in record.survey.first_files(&record.job) {
        let start = match file
            .name
            .trim_start_matches("rows-")
            .trim_end_matches(".csv")
        {
            "moved" => FIRST_ROWS,
            number => number.parse().unwrap_or(0),
        };
        rows.add(start..start + measures.rows);
    }
    rows
}

impl World {
    /// They begin once the job has its first file.
    pub fn deliver(&mut self) {
        const INTERVAL: Duration = Duration::from_millis(20);
        if self.model_dir().last_generation().unwrap().is_some() {
            for (at, arrival) in std::mem::take(&mut self.arrivals) {
                match at.checked_sub(INTERVAL) {
                    Some(later) => self.arrivals.push((later, arrival)),
                    None => arrival.happen(self.data_root.as_ref(), self.now),
                }
            }
        }
        if !self.arrivals.is_empty() {
            self.after(INTERVAL, Scheduled::Arrivals);
        }
    }
}

impl Arrival {
    /// A file's time is the simulation's, so that a seed always gives the same order.
    pub fn happen(self, folder: &Path, now: Duration) {
        match self {
            Self::Move(from, to) => fs::rename(folder.join(from), folder.join(to)).unwrap(),
            Self::Write(name, text) => {
                fs::write(folder.join(&name), text).unwrap();
                let file = File::open(folder.join(name)).unwrap();
                file.set_modified(UNIX_EPOCH + now).unwrap();
            }
        }
    }
}
