//! What a warm start keeps of an earlier survey, so that the earlier weights keep their meaning.

use anyhow::Result;
use tracing::warn;

use super::merged::Survey;
use super::scan::{ColumnStats, check_vocabulary};
use crate::data::format::{NameIndex, keys_of};
use crate::job::{FeatureSpec, FeatureType, Job};

impl Survey {
    /// A feature of the same name and meaning keeps the earlier scaling, and the earlier vocabulary
    /// with the new values appended. A label keeps its earlier classes if they cover the new ones.
    pub fn inherit(&mut self, job: &Job, earlier_job: &Job, earlier: &Survey) -> Result<()> {
        let warn_of = |spelling: Option<&String>| {
            if let Some(text) = spelling.filter(|_| job.held_out_share().is_some()) {
                warn!(
                    "the score may overlap with rows that the source trained on, if these files repeat them: it spelled {text:?} otherwise, and the holdout goes by the spelling"
                );
            }
        };
        let mut rest = &mut self.columns[..];
        for feature in &job.features {
            let columns = rest.split_off_mut(..feature.width()).unwrap_or_default();
            let found = earlier.columns_of(earlier_job, &feature.name);
            let Some((old_feature, old)) = found.filter(|(was, old)| {
                feature.change_of_meaning(was).is_none() && old.len() == columns.len()
            }) else {
                continue;
            };
            for (column, old) in columns.iter_mut().zip(old) {
                match feature.kind {
                    FeatureType::Numeric => column.moments = old.moments,
                    FeatureType::Vocabulary => {
                        let before = &column.written.spellings | &old.written.spellings;
                        column.append_to(feature, old, old.vocabulary(old_feature))?;
                        warn_of(column.written.spellings.difference(&before).next());
                    }
                    _ => {}
                }
            }
        }
        let (Some(data), Some(old_data)) = (&job.data, &earlier_job.data) else {
            return Ok(());
        };
        for (index, (label, classes)) in data.labels().zip(&mut self.classes).enumerate() {
            let same_column = old_data.labels().position(|old| old.column == label.column);
            let old = same_column
                .or((index == 0).then_some(0))
                .and_then(|at| earlier.classes.get(at));
            if let Some(old) = old.filter(|_| label.classes.is_none() && !classes.is_empty()) {
                let known = NameIndex::new(old);
                if classes
                    .iter()
                    .all(|class| known.find(class.as_bytes()).is_some())
                {
                    let old_keys = keys_of(data, old);
                    warn_of(
                        keys_of(data, classes)
                            .iter()
                            .find(|key| !old_keys.contains(key)),
                    );
                    classes.clone_from(old);
                }
            }
        }
        Ok(())
    }

    /// The known values of the named feature, in the order of their ids.
    pub fn vocabulary<'a>(&'a self, job: &'a Job, name: &str) -> &'a [String] {
        match self.columns_of(job, name) {
            Some((feature, [column, ..])) => column.vocabulary(feature),
            _ => &[],
        }
    }

    fn columns_of<'a>(
        &'a self,
        job: &'a Job,
        name: &str,
    ) -> Option<(&'a FeatureSpec, &'a [ColumnStats])> {
        let mut rest = &self.columns[..];
        let with_columns =
            |feature: &'a FeatureSpec| Some((feature, rest.split_off(..feature.width())?));
        let mut features = job.features.iter().map_while(with_columns);
        features.find(|(feature, _)| feature.name == name)
    }
}

impl ColumnStats {
    fn append_to(
        &mut self,
        feature: &FeatureSpec,
        old: &ColumnStats,
        old_values: &[String],
    ) -> Result<()> {
        self.first_size = old.first_size.or(Some(old_values.len() as u64 + 1));
        if feature.values.is_none() {
            let known = NameIndex::new(old_values);
            let is_known = |value: &mut String| known.find(value.as_bytes()).is_some();
            let respelled = self.values.extract_if(.., is_known);
            let is_old = |value: &String| known.exact.contains_key(value.as_bytes());
            (self.written.spellings).extend(respelled.filter(|value| !is_old(value)));
            self.values.splice(..0, old_values.iter().cloned());
        }
        let bytes = self.values.iter().map(String::len).sum();
        check_vocabulary(feature, self.values.len(), bytes)
    }
}
