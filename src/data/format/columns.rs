//! Finds columns by name.

use anyhow::{Result, ensure};

use super::value::{NameIndex, shorten};
use crate::job::suggest;

/// How many absent columns an error lists.
const MAX_LISTED_COLUMNS: usize = 10;

/// Looks columns up in a header, and then reports all that it lacks.
pub struct ColumnFinder<'a> {
    columns: &'a [String],
    names: NameIndex,
    problems: Vec<String>,
    unlisted: usize,
}

impl<'a> ColumnFinder<'a> {
    pub fn new(columns: &'a [String]) -> Self {
        Self {
            columns,
            names: NameIndex::new(columns),
            problems: Vec::new(),
            unlisted: 0,
        }
    }

    /// Of no use unless [`Self::finish`] succeeds.
    pub fn field(&mut self, column: &str, user: &str) -> usize {
        if let Some(field) = self.names.find(column.as_bytes()) {
            return field as usize;
        }
        if self.problems.len() == MAX_LISTED_COLUMNS {
            self.unlisted += 1;
        } else if self.names.has(column) {
            let problem =
                format!("two columns are named {column:?}, which {user} reads; rename one");
            self.problems.push(problem);
        } else {
            let names: Vec<String> = self.columns.iter().map(|name| shorten(name)).collect();
            let advice = suggest(column, &names);
            let mut problem = format!("no column is named {column:?}, which {user} reads");
            if !self
                .problems
                .iter()
                .any(|earlier| earlier.ends_with(&advice))
            {
                problem = format!("{problem}; {advice}");
            }
            self.problems.push(problem);
        }
        0
    }

    pub fn finish(mut self) -> Result<()> {
        if self.unlisted > 0 {
            self.problems
                .push(format!("and so for {} more", self.unlisted));
        }
        ensure!(self.problems.is_empty(), self.problems.join("; "));
        Ok(())
    }
}
