//! What a warm start keeps of an earlier survey, so that the earlier weights keep their meaning.

use anyhow::Result;

use super::scan::{Column, check_vocabulary};
use super::spelling::Names;
use super::survey::Survey;
use crate::job::{FeatureSpec, FeatureType, Job};

impl Survey {
    /// By feature name, keeps the earlier scaling, and the earlier vocabulary with the new values
    /// appended. A label keeps its earlier classes if they cover the new ones.
    pub fn inherit(&mut self, job: &Job, earlier_job: &Job, earlier: &Survey) -> Result<()> {
        let mut rest = &mut self.columns[..];
        for feature in &job.features {
            let columns = rest.split_off_mut(..feature.width()).unwrap_or_default();
            let found = earlier.columns_of(earlier_job, &feature.name);
            let Some((old_feature, old)) =
                found.filter(|(f, old)| f.kind == feature.kind && old.len() == columns.len())
            else {
                continue;
            };
            for (column, old) in columns.iter_mut().zip(old) {
                match feature.kind {
                    FeatureType::Numeric if feature.log == old_feature.log => {
                        column.moments = old.moments
                    }
                    FeatureType::Vocabulary => {
                        column.append_to(feature, old, old.vocabulary(old_feature))?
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
                let known = Names::new(old);
                if classes
                    .iter()
                    .all(|class| known.find(class.as_bytes()).is_some())
                {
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
    ) -> Option<(&'a FeatureSpec, &'a [Column])> {
        let index = job
            .features
            .iter()
            .position(|feature| feature.name == name)?;
        let (feature, start) = (
            &job.features[index],
            job.features[..index]
                .iter()
                .map(FeatureSpec::width)
                .sum::<usize>(),
        );
        Some((feature, self.columns.get(start..start + feature.width())?))
    }
}

impl Column {
    fn append_to(
        &mut self,
        feature: &FeatureSpec,
        old: &Column,
        old_values: &[String],
    ) -> Result<()> {
        self.first_size = old.first_size.or(Some(old_values.len() as u64 + 1));
        if feature.values.is_none() {
            let known = Names::new(old_values);
            self.values
                .retain(|value| known.find(value.as_bytes()).is_none());
            self.values.splice(..0, old_values.iter().cloned());
        }
        check_vocabulary(
            feature,
            self.values.len(),
            self.values.iter().map(String::len).sum(),
        )
    }
}
