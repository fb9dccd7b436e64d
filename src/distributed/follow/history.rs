//! The numbered decisions about a job's files. A successor that adds the same ones has the same plan.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{FileKey, Folder, Stamp};
use crate::distributed::plan::Plan;
use crate::distributed::protocol::Ledger;

const MAX_REASON_CHARS: usize = 600;
const MAX_REUSED_NAMES: usize = 100;
const CHANGED: &str = "it has changed since it was taken, and is not trained again; save new rows \
                       under a new name";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measures {
    pub rows: u64,
    /// The mean size of one in a batch.
    pub row_bytes: u64,
    pub bad_rows: u64,
    /// The file's fingerprint.
    pub content: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub file: FileKey,
    pub stamp: Stamp,
    pub verdict: Verdict,
}

/// A number in it counts the taken files, from the first ones on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Its segment comes next.
    Taken(Measures),
    /// It is bad. None of it is trained, so it may yet be taken.
    SetAside(Arc<str>),
    /// It is a taken file, moved or touched.
    SameAs(usize),
    /// A taken file had this name.
    Changed,
    /// A taken file cannot be read any more, so these steps have no rows.
    Lost {
        number: usize,
        steps: Ledger,
        cause: Arc<str>,
    },
}

pub struct TakenFile {
    /// Where it was last seen.
    pub file: FileKey,
    pub stamp: Stamp,
    pub measures: Measures,
    /// The first files share theirs.
    pub steps: Range<u64>,
    /// Those that were given up.
    pub lost: Ledger,
}

impl TakenFile {
    /// Its steps that are neither `done` nor given up.
    pub fn untrained(&self, done: &Ledger) -> Ledger {
        self.all_steps().without(done).without(&self.lost)
    }

    fn all_steps(&self) -> Ledger {
        self.steps.clone().into()
    }

    pub fn is_lost(&self) -> bool {
        self.lost.count() > 0
    }
}

/// What the latest decision on a name says.
#[derive(Clone, Copy)]
pub(super) enum Known {
    Taken(usize, Stamp),
    SetAside(Stamp),
    Changed,
}

#[derive(Default)]
pub struct History {
    pub decisions: Vec<Decision>,
    /// In the order of their steps.
    pub taken: Vec<TakenFile>,
    /// How many of them were there at the start.
    pub first_files: usize,
    /// Of the later ones.
    pub bad_rows: u64,
    /// The files that were not trained as they are, and why.
    pub(super) reasons: BTreeMap<FileKey, Arc<str>>,
    pub(super) names: BTreeMap<FileKey, Known>,
    /// Each taken file's content and time, which a move keeps, and its number.
    originals: BTreeSet<(u64, u64, usize)>,
}

impl History {
    /// `plan` has no segment yet, and gets those of the `decisions`.
    pub fn new(
        first: Vec<(FileKey, Stamp, Measures)>,
        decisions: Vec<Decision>,
        plan: &mut Plan,
    ) -> Result<Self> {
        let mut history = Self {
            first_files: first.len(),
            ..Self::default()
        };
        for (file, stamp, measures) in first {
            history.take(file, stamp, measures, 0..plan.first_steps());
        }
        (decisions.into_iter()).try_for_each(|decision| history.add(decision, plan))?;
        Ok(history)
    }

    pub fn add(&mut self, decision: Decision, plan: &mut Plan) -> Result<()> {
        let (file, stamp, at) = (decision.file.clone(), decision.stamp, self.decisions.len());
        let misfit = || {
            format!(
                "record {at} in model_dir's segments/, on {}, does not fit the earlier ones; restore that folder from a backup",
                decision.file.name
            )
        };
        match &decision.verdict {
            &Verdict::Taken(measures) => {
                let known = self.names.get(&file);
                ensure!(matches!(known, None | Some(Known::SetAside(_))), misfit());
                self.bad_rows += measures.bad_rows;
                let steps = plan.append(measures.rows, measures.row_bytes);
                self.take(file, stamp, measures, steps);
            }
            &Verdict::SameAs(number) => {
                let taken = self.taken.get_mut(number).with_context(misfit)?;
                (taken.file, taken.stamp) = (file.clone(), stamp);
                self.remember(number);
            }
            Verdict::SetAside(reason) => {
                self.reasons.insert(file.clone(), reason.clone());
                self.names.insert(file, Known::SetAside(stamp));
            }
            Verdict::Changed => {
                self.reasons.entry(file.clone()).or_insert(CHANGED.into());
                self.names.insert(file, Known::Changed);
            }
            Verdict::Lost {
                number,
                steps,
                cause,
            } => {
                let taken = self.taken.get_mut(*number).with_context(misfit)?;
                taken.lost.add_all(steps);
                plan.lose(steps);
                let rows = (taken.measures.rows).saturating_sub(plan.rows_in(&taken.all_steps()));
                let reason = format!("{rows} of its rows are not trained, since {cause}");
                self.reasons.insert(file, reason.into());
            }
        }
        self.decisions.push(decision);
        Ok(())
    }

    fn take(&mut self, file: FileKey, stamp: Stamp, measures: Measures, steps: Range<u64>) {
        self.taken.push(TakenFile {
            file,
            stamp,
            measures,
            steps,
            lost: Ledger::default(),
        });
        self.remember(self.taken.len() - 1);
    }

    fn remember(&mut self, number: usize) {
        let taken = &self.taken[number];
        let (file, stamp) = (taken.file.clone(), taken.stamp);
        if !taken.is_lost() {
            self.reasons.remove(&file);
        }
        self.names.insert(file, Known::Taken(number, stamp));
        (self.originals).insert((taken.measures.content, stamp.modified, number));
    }

    /// Whether nothing has been decided about the file as it is now.
    pub fn is_new(&self, file: &FileKey, stamp: Stamp) -> bool {
        match self.names.get(file) {
            // It may have been moved away and back.
            Some(&Known::Taken(number, _)) if self.taken[number].file != *file => true,
            Some(&(Known::Taken(_, known) | Known::SetAside(known))) => {
                (known.size, known.modified) != (stamp.size, stamp.modified)
            }
            Some(Known::Changed) => false,
            None => true,
        }
    }

    /// Those of taken files that now hold something else, as a link called `latest.csv` does.
    pub fn reused_names(&self) -> Vec<String> {
        let is_reused = |file: &&FileKey| matches!(self.names.get(file), Some(Known::Changed));
        let reused = self.reasons.keys().filter(is_reused).take(MAX_REUSED_NAMES);
        reused.map(|file| file.name.to_string()).collect()
    }

    /// Whether a file of this name was.
    pub fn was_taken(&self, file: &FileKey) -> bool {
        self.names.contains_key(file) && !self.is_set_aside(file)
    }

    pub fn is_set_aside(&self, file: &FileKey) -> bool {
        matches!(self.names.get(file), Some(Known::SetAside(_)))
    }

    pub fn reason(&self, file: &FileKey) -> Option<&str> {
        self.reasons.get(file).map(|reason| &**reason)
    }

    /// What a survey of the file means. `None` if it tells nothing new.
    pub fn judge(
        &self,
        file: &FileKey,
        stamp: Stamp,
        surveyed: Result<Measures, &str>,
        folder: &Folder,
    ) -> Option<Verdict> {
        let content = surveyed.ok().map(|measures| measures.content);
        let has_left = |&number: &usize| {
            let taken = &self.taken[number];
            folder.files.get(&taken.file) != Some(&taken.stamp)
        };
        let original = content.and_then(|it| {
            let alike =
                (self.originals).range((it, stamp.modified, 0)..=(it, stamp.modified, usize::MAX));
            alike.map(|&(.., number)| number).find(has_left)
        });
        Some(match (self.names.get(file), surveyed) {
            (Some(Known::Changed), _) => return None,
            (Some(&Known::Taken(number, _)), _) => {
                match Some(self.taken[number].measures.content) == content {
                    true => Verdict::SameAs(number),
                    false => Verdict::Changed,
                }
            }
            _ if let Some(number) = original => Verdict::SameAs(number),
            (_, Ok(measures)) => Verdict::Taken(measures),
            (_, Err(_)) if !self.is_new(file, stamp) => return None,
            (_, Err(reason)) => Verdict::SetAside(shortened(reason)),
        })
    }

    /// Gives up the steps of a taken file that are not `done`.
    pub fn loss(&self, number: usize, done: &Ledger, cause: &str) -> Decision {
        let taken = &self.taken[number];
        Decision {
            file: taken.file.clone(),
            stamp: taken.stamp,
            verdict: Verdict::Lost {
                number,
                steps: taken.untrained(done),
                cause: shortened(cause),
            },
        }
    }

    /// How many taken files have all their steps before this one.
    pub fn files_before(&self, step: u64) -> usize {
        self.taken.partition_point(|it| it.steps.end <= step)
    }
}

fn shortened(text: &str) -> Arc<str> {
    String::from_iter(text.chars().take(MAX_REASON_CHARS)).into()
}
