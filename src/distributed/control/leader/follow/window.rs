//! The segments that are next, as the workers get them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::distributed::control::leader::workers::SegmentWindow;
use crate::distributed::follow::{History, listed_file};
use crate::distributed::protocol::{Blob, Ledger, Segment};

/// How many segments, from the first unfinished one on, may be dealt.
const SEGMENTS: usize = 256;
/// Of the surveys that wait for their turn. Workers survey the other files again.
const MAX_SURVEY_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Window {
    /// Numbers of taken files, like the keys below.
    files: Range<usize>,
    /// Every step before this one was done. A rollback lowers it.
    from: u64,
    segments: BTreeMap<usize, Arc<Segment>>,
    surveys: BTreeMap<usize, Blob>,
    survey_bytes: usize,
}

impl Window {
    pub fn keep_survey(&mut self, number: usize, survey: String) {
        if self.survey_bytes + survey.len() <= MAX_SURVEY_BYTES {
            self.survey_bytes += survey.len();
            self.surveys.insert(number, Blob::new(survey.into_bytes()));
        }
    }

    /// The file was moved or lost, so its segment is sent again.
    pub fn renew(&mut self, number: usize) {
        self.segments.remove(&number);
    }

    /// The step before which the workers have every segment.
    pub fn end(&self, history: &History) -> u64 {
        history.taken[self.files.end.max(1) - 1].steps.end
    }

    /// Gives the new window, if it has changed.
    pub fn advance(&mut self, history: &History, done: &Ledger) -> Option<SegmentWindow> {
        let finished = history.files_before(done.first_open());
        let first = finished.max(history.first_files);
        let files = first..history.taken.len().min(first + SEGMENTS);
        let from = (history.taken[..finished].last()).map_or(0, |it| it.steps.end);
        if (&files, from) == (&self.files, self.from) && self.segments.len() == files.len() {
            return None;
        }
        while let Some(old) = self.surveys.first_entry().filter(|it| *it.key() < first) {
            self.survey_bytes -= old.remove().data.len();
        }
        self.segments.retain(|number, _| files.contains(number));
        for number in files.clone() {
            let taken = &history.taken[number];
            self.segments.entry(number).or_insert_with(|| {
                Arc::new(Segment {
                    first_step: taken.steps.start,
                    rows: taken.measures.rows,
                    row_bytes: taken.measures.row_bytes,
                    content: taken.measures.content,
                    file: listed_file(&taken.file, taken.stamp),
                    lost: taken.lost.clone(),
                    survey: self.surveys.get(&number).cloned().unwrap_or_default(),
                })
            });
        }
        (self.files, self.from) = (files, from);
        Some(SegmentWindow {
            from,
            segments: Arc::new(self.segments.values().cloned().collect()),
        })
    }
}
