//! A snapshot as text, for `gradwell status`.

use crate::job::Mode;
use crate::protocol::{MemberView, Snapshot, Times};

/// These columns hold words, and the rest numbers.
const LEFT_ALIGNED: usize = 3;

pub fn table(job: &Snapshot) -> String {
    let mut rows = vec![Vec::new()];
    let heads = ["member", "address", "state", "examples/s"].into_iter();
    rows[0].extend(heads.chain(Times::NAMES).chain(["busy"]).map(String::from));
    rows.extend(job.members.iter().map(row));
    let mut lines = heading(job);
    lines.push(String::new());
    lines.extend(aligned(&rows));
    if !job.bottlenecks.is_empty() {
        lines.push(String::new());
        lines.extend(job.bottlenecks.iter().map(|found| found.message.clone()));
    }
    lines.join("\n") + "\n"
}

fn heading(job: &Snapshot) -> Vec<String> {
    let mode = job.mode.map_or("", |mode| match mode {
        Mode::Async => " (async)",
        Mode::Sync => " (sync)",
    });
    let mut lines = vec![format!("{}: {}{mode}", job.model_dir, job.phase)];
    if job.steps == 0 {
        return lines;
    }
    let mut place = format!("step {} of {}", job.step, job.steps);
    place += &format!(", epoch {} of {}", job.epoch, job.epochs);
    if let Some(seconds) = job.seconds_left {
        place += &format!(", {} left", duration(seconds));
    }
    let facts = [
        job.loss.map(|loss| format!("loss {loss:.4}")),
        Some(format!("{:.0} examples/s", job.examples_per_second)),
        job.staleness.map(|mean| format!("staleness {mean:.1}")),
        Some(format!("recoveries {}", job.recoveries)),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    lines.extend([place, facts.join(", ")]);
    if let Some(time) = job.time {
        let shares = Times::NAMES.iter().zip(time.to_array());
        let shares: Vec<_> = shares
            .map(|(name, share)| format!("{name} {}", percent(Some(share))))
            .collect();
        lines.push(format!("workers' time: {}", shares.join(", ")));
    }
    lines
}

fn row(member: &MemberView) -> Vec<String> {
    let speed = member.examples_per_second;
    let mut cells = vec![
        member.name.clone() + if member.leads { " (leads)" } else { "" },
        member.address.clone(),
        member.state.name().into(),
        speed.map_or(String::new(), |speed| format!("{speed:.0}")),
    ];
    cells.extend((0..4).map(|part| percent(member.time.map(|time| time.to_array()[part]))));
    cells.push(percent(member.busy));
    cells
}

fn aligned(rows: &[Vec<String>]) -> impl Iterator<Item = String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    rows.iter().map(move |row| {
        let cells = row.iter().zip(&widths).enumerate();
        let cells = cells.map(|(column, (cell, &width))| match column < LEFT_ALIGNED {
            true => format!("{cell:<width$}  "),
            false => format!("{cell:>width$}  "),
        });
        cells.collect::<String>().trim_end().to_owned()
    })
}

fn percent(share: Option<f64>) -> String {
    share.map_or(String::new(), |share| format!("{:.0}%", 100.0 * share))
}

fn duration(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}
