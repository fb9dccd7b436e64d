//! A job's status as text, for `gradwell status`.

use crate::distributed::protocol::{FollowStatus, JobStatus, MemberView, Times};
use crate::job::Mode;

/// These columns hold words, and the rest numbers.
const LEFT_ALIGNED: usize = 3;
/// Of each kind. The JSON has more.
const MAX_LISTED_FILES: usize = 20;

pub fn table(job: &JobStatus) -> Vec<String> {
    let mut rows = vec![Vec::new()];
    let heads = ["member", "address", "state", "examples/s"].into_iter();
    rows[0].extend(heads.chain(Times::NAMES).chain(["busy"]).map(String::from));
    rows.extend(job.members.iter().map(row));
    let mut lines = heading(job);
    lines.push(String::new());
    lines.extend(aligned(&rows, LEFT_ALIGNED));
    lines.extend(job.follow.iter().flat_map(follow_lines));
    if !job.bottlenecks.is_empty() {
        lines.push(String::new());
        lines.extend(job.bottlenecks.iter().map(|found| found.message.clone()));
    }
    lines
}

/// They begin with an empty one.
pub fn follow_lines(follow: &FollowStatus) -> Vec<String> {
    let lag = match follow.untrained_files + follow.arriving_files {
        0 => "up to date".into(),
        _ => format!(
            "{} behind, with {} rows of {} file(s) to train, and {} file(s) arriving",
            duration(follow.lag_seconds),
            follow.untrained_rows,
            follow.untrained_files,
            follow.arriving_files
        ),
    };
    let mut lines = vec![
        String::new(),
        format!("{} file(s) taken; {lag}", follow.files),
    ];
    lines.extend(follow.problems.iter().map(|it| format!("data.train: {it}")));
    let set_aside = follow.set_aside.iter();
    let set_aside = Vec::from_iter(set_aside.map(|it| format!("{}: {}", it.file, it.reason)));
    for (count, what, files) in [
        (follow.set_aside_files, "set aside", &set_aside),
        (follow.deletable_files, "may be deleted", &follow.deletable),
    ] {
        let shown = &files[..files.len().min(MAX_LISTED_FILES)];
        lines.extend((count > 0).then(|| format!("{count} file(s) {what}:")));
        lines.extend(shown.iter().map(|file| format!("  {file}")));
        let more = count.saturating_sub(shown.len() as u64);
        lines.extend(
            (more > 0)
                .then(|| format!("  and {more} more; status --model_dir DIR --json lists all")),
        );
    }
    lines
}

fn heading(job: &JobStatus) -> Vec<String> {
    let mode = job.mode.map_or("", |mode| match mode {
        Mode::Async => " (async)",
        Mode::Sync => " (sync)",
    });
    let mut lines = vec![format!("{}: {}{mode}", job.model_dir, job.phase)];
    lines.extend(job.reason.clone());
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

/// The first `words` columns stand left, and the rest right.
pub fn aligned(rows: &[Vec<String>], words: usize) -> impl Iterator<Item = String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    rows.iter().map(move |row| {
        let cells = row.iter().zip(&widths).enumerate();
        let cells = cells.map(|(column, (cell, &width))| match column < words {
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
