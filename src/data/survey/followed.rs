//! The files of a job with `data.follow`. The first ones make its survey, and later ones only add rows.

use anyhow::{Result, ensure};

use super::merged::Survey;
use super::scan::{
    FileSurvey, Moments, Scope, SurveyedFile, feature_of_each_column, is_constant, scan,
    survey_file,
};
use crate::data::format::{ParsedRow, Value};
use crate::data::source::{DataFile, FileName, Split, locate_file};
use crate::distributed::follow::{FileKey, Measures, Stamp};
use crate::distributed::protocol::ListedFile;
use crate::job::{DataRoot, FeatureType, Job};

/// A number this many deviations from the first files' mean is a mistake. The scaling is fixed, so it
/// would make the weights infinite, at every resume too.
const MAX_DEVIATIONS: f64 = 1e6;
/// Of a row or a list's item. Nothing scales it, and a gradient's square must stay finite.
const MAX_WEIGHT: f32 = 1e15;

/// `None` if it has no rows.
pub fn survey_first_file(
    job: &Job,
    root: DataRoot,
    file: &ListedFile,
) -> Result<Option<FileSurvey>> {
    let survey = survey_file(job, root, &file.into())?;
    Ok((survey.file.rows() > 0).then_some(survey))
}

impl Survey {
    pub fn survey_new_file(
        &self,
        job: &Job,
        root: &DataRoot,
        file: &ListedFile,
    ) -> Result<SurveyedFile> {
        let name = FileName::from(file);
        let copy = self.locate_new_file(job, root, &name)?;
        let path = copy.path.display().to_string();
        let FileSurvey {
            file,
            first_bad_row,
            ..
        } = scan(
            job,
            copy,
            &name,
            Scope::Rows(&self.classes, &self.image_depths(), &|row| {
                self.check_sizes(job, row)
            }),
        )?;
        ensure!(
            file.rows() > 0,
            first_bad_row.unwrap_or_else(|| format!("{path} has no rows"))
        );
        Ok(file)
    }

    fn check_sizes(&self, job: &Job, row: &ParsedRow) -> Result<()> {
        let check = |name: &str, value: &Value, moments: Moments, is_scaled: bool| {
            let (&Value::Number(number), mean, deviation) =
                (value, moments.mean, moments.deviation())
            else {
                return Ok(());
            };
            let unit = match is_scaled && !is_constant(mean, deviation) {
                true => deviation,
                false => deviation.max(mean.abs()).max(1.0),
            };
            ensure!(
                (number - mean).abs() <= MAX_DEVIATIONS * unit,
                "{name} is {number:e}, which would ruin a model whose first files had {mean:.3e} ± {deviation:.1e}; correct it, or give a feature `clip` or `log` in a new job"
            );
            Ok(())
        };
        let columns = feature_of_each_column(job).zip(&self.columns);
        for ((feature, column), value) in columns.zip(&row.values) {
            if feature.kind == FeatureType::Numeric
                && feature.clip.is_none()
                && feature.boundaries.is_none()
            {
                check(
                    &feature.name,
                    value,
                    column.moments,
                    feature.standardize != Some(false),
                )?;
            }
        }
        for weight in row.item_weights.iter().chain([&row.weight]) {
            ensure!(
                weight.abs() <= MAX_WEIGHT,
                "a weight is {weight:e}, which would ruin the model; correct it"
            );
        }
        let mut labels = self.label_moments.iter().zip(&row.labels);
        labels.try_for_each(|(&moments, value)| check("the label", value, moments, false))
    }

    /// Its text is read as that of a file given to `predict`.
    pub(in crate::data) fn locate_new_file(
        &self,
        job: &Job,
        root: &DataRoot,
        name: &FileName,
    ) -> Result<DataFile> {
        let mut copy = locate_file(job, root, name)?;
        self.expect_alike(&mut copy);
        Ok(copy)
    }

    pub fn measure(&self, job: &Job, file: &SurveyedFile) -> Measures {
        let row_bytes = self.row_bytes_in(job, std::slice::from_ref(file));
        Measures {
            rows: file.blocks.rows,
            row_bytes: (row_bytes + self.growth_in_batch(job)) as u64,
            bad_rows: file.bad_rows,
            content: file.fingerprint.digest(),
        }
    }

    pub fn first_files(&self, job: &Job) -> Vec<(FileKey, Stamp, Measures)> {
        let describe = |file: &SurveyedFile| {
            let FileName { entry, name, .. } = &file.name;
            let key = FileKey {
                entry: *entry as u32,
                name: name.as_str().into(),
            };
            let stamp = Stamp {
                size: file.name.size,
                modified: file.name.modified.unwrap_or(0),
                is_open: false,
            };
            (key, stamp, self.measure(job, file))
        };
        let files = self.files.iter();
        (files
            .filter(|file| file.name.split == Split::Train)
            .map(describe))
        .collect()
    }
}
