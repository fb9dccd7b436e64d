//! What is known about all of a job's files. It is stored with the model.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::encode::{self, Encoder};
use super::files::{FileName, Split};
use super::finder::show;
use super::scan::{self, CHANGED_ADVICE, Column, FileSurvey, SurveyedFile};
use super::schema::Schema;
use super::spelling::Names;
use crate::job::{DataSpec, FeatureType, Job, LabelType, suggest};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub(super) files: Vec<SurveyedFile>,
    /// Of the images in IDX files.
    pub(super) image_shape: Vec<usize>,
    /// From the training files, one for each column of each feature.
    pub(super) columns: Vec<Column>,
    /// For each label, by class number. Empty for a label that is a number.
    pub(super) classes: Vec<Vec<String>>,
}

impl Survey {
    /// Joins the surveys of the files of `list_files`, in that order.
    pub fn merge(job: &Job, parts: Vec<FileSurvey>) -> Result<Survey> {
        let Some(data) = &job.data else {
            return Ok(Survey::default());
        };
        check_rows(data, &parts)?;
        let mut survey = Survey {
            image_shape: common_image_shape(&parts)?,
            columns: merge_columns(job, &parts)?,
            classes: (0..data.labels().count())
                .map(|index| merge_classes(data, index, &parts))
                .collect::<Result<_>>()?,
            files: parts.into_iter().map(|part| part.file).collect(),
        };
        let totals = Split::ALL.map(|split| survey.rows(split));
        for file in &mut survey.files {
            file.blocks.grow_for(totals[file.name.split as usize]);
            if let Some(held_out) = &mut file.held_out {
                held_out.grow_for(totals[Split::Eval as usize]);
            }
        }
        Ok(survey)
    }

    pub fn schema(&self, job: &Job) -> Result<Schema> {
        if !job.has_data() {
            return Ok(Schema::default());
        }
        Ok(Encoder::new(job, self)?.schema)
    }

    /// The good rows of each block, in file order.
    pub fn blocks(&self, split: Split) -> Vec<u32> {
        let files = self.shares_of(split).map(|(_, blocks)| blocks);
        files
            .flat_map(|blocks| (0..blocks.len()).map(|block| blocks.rows_in(block)))
            .collect()
    }

    pub fn rows(&self, split: Split) -> u64 {
        self.shares_of(split).map(|(_, blocks)| blocks.rows).sum()
    }

    /// The skipped rows of both splits.
    pub fn bad_rows(&self) -> u64 {
        self.files.iter().map(|file| file.bad_rows).sum()
    }

    /// The mean size of an encoded row.
    pub fn row_bytes(&self, job: &Job) -> usize {
        let tails: u64 = self.files.iter().map(|file| file.tail_bytes).sum();
        let rows = self.rows(Split::Train) + self.rows(Split::Eval);
        encode::fixed_bytes(job, &self.image_shape) + tails.div_ceil(rows.max(1)) as usize
    }

    /// The mean size of a row in a batch, where a pixel is a float and an id has an offset.
    pub fn batch_row_bytes(&self, job: &Job) -> usize {
        let images = job
            .features
            .iter()
            .filter(|feature| feature.kind == FeatureType::Image);
        let pixels: usize = images
            .map(|image| {
                image
                    .image_shape(&self.image_shape)
                    .iter()
                    .product::<usize>()
            })
            .sum();
        self.row_bytes(job) + size_of::<f32>() * (pixels + job.features.len())
    }

    /// Names a block for a message, counting its file's good rows from 1.
    pub fn describe_block(&self, split: Split, block: usize) -> String {
        let mut rest = block;
        for (SurveyedFile { name, .. }, blocks) in self.shares_of(split) {
            if rest < blocks.len() {
                return format!("{}, {}", name.name, blocks.describe(rest));
            }
            rest -= blocks.len();
        }
        format!("block {block} of {split}")
    }

    /// Refuses a listing whose names or sizes are not the surveyed ones. It reads no file.
    pub fn check_files(&self, listed: &[FileName]) -> Result<()> {
        for split in Split::ALL {
            let ours: Vec<_> = listed.iter().filter(|file| file.split == split).collect();
            let surveyed: Vec<_> = self.files_of(split).map(|file| &file.name).collect();
            let has =
                |files: &[&FileName], file: &FileName| files.iter().any(|f| f.name == file.name);
            for index in 0..ours.len().max(surveyed.len()) {
                let problem = match (ours.get(index), surveyed.get(index)) {
                    (Some(a), Some(b)) if (&a.name, a.size) == (&b.name, b.size) => continue,
                    (Some(a), Some(b)) if a.name == b.name => format!(
                        "{} has {} bytes, but had {} when the job first saw it",
                        a.name, a.size, b.size
                    ),
                    (Some(a), Some(b)) if has(&ours, b) == has(&surveyed, a) => {
                        format!("{} stands where the job started with {}", a.name, b.name)
                    }
                    (a, Some(b)) if a.is_none() || !has(&ours, b) => {
                        format!("{}, which the job started with, is missing", b.name)
                    }
                    _ => format!("{} was not there when the job started", ours[index].name),
                };
                bail!("{split}: {problem}; {CHANGED_ADVICE}");
            }
        }
        Ok(())
    }

    /// The files that give rows to a split, each with those rows.
    fn shares_of(&self, split: Split) -> impl Iterator<Item = (&SurveyedFile, &Blocks)> {
        let files = self.files.iter();
        files.filter_map(move |file| Some((file, file.blocks_of(split)?)))
    }

    fn files_of(&self, split: Split) -> impl Iterator<Item = &SurveyedFile> {
        self.files
            .iter()
            .filter(move |file| file.name.split == split)
    }
}

fn parts_of(parts: &[FileSurvey], split: Split) -> impl Iterator<Item = &FileSurvey> {
    parts
        .iter()
        .filter(move |part| part.file.name.split == split)
}

fn check_rows(data: &DataSpec, parts: &[FileSurvey]) -> Result<()> {
    let bad_rows: u64 = parts.iter().map(|part| part.file.bad_rows).sum();
    let first_bad = parts.iter().find_map(|part| part.first_bad_row.as_ref());
    let example = first_bad.map_or(String::new(), |row| format!(". The first bad row is {row}"));
    ensure!(
        bad_rows <= data.max_bad_rows,
        "the files have {bad_rows} bad rows, and data.max_bad_rows allows {}; fix them or raise it{example}",
        data.max_bad_rows
    );
    for split in Split::ALL {
        let patterns = split.patterns(data);
        ensure!(
            patterns.is_empty() || parts_of(parts, split).any(|part| part.file.blocks.rows > 0),
            "{split} has no rows to use in {}; give files with data in them{example}",
            patterns.join(", ")
        );
    }
    if let Some(holdout) = data.held_out_share() {
        let mut held_out = parts.iter().flat_map(|part| &part.file.held_out);
        ensure!(
            held_out.any(|blocks| blocks.rows > 0),
            "data.holdout is {holdout}, which takes no row from so few; raise or remove it"
        );
    }
    Ok(())
}

fn common_image_shape(parts: &[FileSurvey]) -> Result<Vec<usize>> {
    let first = &parts[0];
    if let Some(other) = parts
        .iter()
        .find(|part| part.image_shape != first.image_shape)
    {
        bail!(
            "{} has images of shape {:?}, but {} has {:?}; resize them to one shape",
            other.file.name.name,
            other.image_shape,
            first.file.name.name,
            first.image_shape
        );
    }
    Ok(first.image_shape.clone())
}

fn merge_columns(job: &Job, parts: &[FileSurvey]) -> Result<Vec<Column>> {
    let merge = |(index, feature)| {
        let mut merged = Column::default();
        let mut values = BTreeSet::new();
        for column in parts
            .iter()
            .filter_map(|part| part.columns.get::<usize>(index))
        {
            merged.moments.merge(column.moments);
            values.extend(&column.values);
        }
        scan::check_vocabulary(feature, values.len(), values.iter().map(|v| v.len()).sum())?;
        merged.values = values.into_iter().cloned().collect();
        Ok(merged)
    };
    scan::feature_of_each_column(job)
        .enumerate()
        .map(merge)
        .collect()
}

fn merge_classes(data: &DataSpec, index: usize, parts: &[FileSurvey]) -> Result<Vec<String>> {
    let (label, key) = (
        data.labels().nth(index).unwrap_or(&data.label),
        DataSpec::label_key(index),
    );
    match (label.kind, &label.classes) {
        (LabelType::Number, _) => return Ok(Vec::new()),
        (LabelType::Class, Some(given)) => return Ok(given.clone()),
        (LabelType::Class, None) => {}
    }
    let seen = parts_of(parts, Split::Train)
        .flat_map(|part| part.classes.get(index))
        .flatten();
    let seen: BTreeSet<&String> = seen.map(|(class, _)| class).collect();
    scan::check_classes(seen.len(), seen.iter().map(|class| class.len()).sum())?;
    let classes = in_class_order(seen.iter().copied().cloned().collect())?;
    ensure!(
        classes.len() >= 2,
        "every training row has the label {:?}; add rows of another class, or list the classes in {key}.classes",
        classes.concat()
    );
    let known = Names::new(&classes);
    for part in parts_of(parts, Split::Eval) {
        let is_new = |(class, _): &&(String, u64)| known.find(class.as_bytes()).is_none();
        if let Some((class, line)) = part
            .classes
            .get(index)
            .and_then(|found| found.iter().find(is_new))
        {
            bail!(
                "{}, line {line}: the label {} is in no training file ({}). Fix it, or see {key}.strip_suffix and {key}.classes",
                part.file.name.name,
                show(class.as_bytes()),
                suggest(class, &classes)
            );
        }
    }
    Ok(classes)
}

/// Leaves sorted names as they are, unless all are numbers: then 10 comes after 9.
fn in_class_order(names: Vec<String>) -> Result<Vec<String>> {
    let number = |name: &String| Some((name.parse::<f64>().ok()?, name.clone()));
    let Some(mut numbers) = names.iter().map(number).collect::<Option<Vec<_>>>() else {
        return Ok(names);
    };
    numbers.sort_by(|a, b| a.0.total_cmp(&b.0));
    if let Some(pair) = numbers.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!(
            "the labels {:?} and {:?} are one number written in two ways; write it one way, or list both in data.label.classes",
            pair[0].1,
            pair[1].1
        );
    }
    Ok(numbers.into_iter().map(|(_, name)| name).collect())
}
