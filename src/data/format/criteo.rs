//! Criteo's click logs: no header, and tabs between a label, 13 counts and 26 hashes.

use super::csv::HeadRow;

const COUNTS: usize = 13;
const HASHES: usize = 26;

/// The columns, if most of the rows have Criteo's form, or if the job says that they have.
pub fn columns(rows: &[HeadRow], is_certain: bool) -> Option<Vec<String>> {
    let fits = |row: &&HeadRow| {
        let Some(labels @ 0..=1) = row.cells.len().checked_sub(COUNTS + HASHES) else {
            return false;
        };
        let (numbers, hashes) = row.cells.split_at(labels + COUNTS);
        let is_count = |cell: &String| cell.is_empty() || cell.parse::<i64>().is_ok();
        let is_hash = |cell: &String| {
            matches!(cell.len(), 0 | 8) && cell.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        is_certain || (numbers.iter().all(is_count) && hashes.iter().all(is_hash))
    };
    // A header would come first, and its names would win.
    let first = rows
        .first()
        .filter(fits)
        .filter(|_| 2 * rows.iter().filter(fits).count() > rows.len());
    let has_label = first
        .map(|row| row.cells.len() > COUNTS + HASHES)
        .or(is_certain.then_some(true))?;
    let label = has_label.then(|| "label".to_owned());
    let counts = (1..=COUNTS).map(|number| format!("I{number}"));
    let hashes = (1..=HASHES).map(|number| format!("C{number}"));
    Some(label.into_iter().chain(counts).chain(hashes).collect())
}
