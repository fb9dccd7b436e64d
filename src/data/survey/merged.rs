//! What is known about all of a job's files. It is stored with the model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::positive::positive_class;
use super::row_size::fixed_bytes;
use super::scan::{
    ColumnStats, FileSurvey, Moments, SurveyedFile, check_classes, check_vocabulary,
    feature_of_each_column,
};
use crate::data::format::{NameIndex, is_number_or_truth, keys_of, show};
use crate::data::source::Split;
use crate::distributed::plan::{Plan, Runs};
use crate::job::{
    DataSpec, FeatureSpec, FeatureType, Job, LabelSpec, LabelType, USUAL_MISSING, suggest,
};

/// None of the followed files has a row yet.
#[derive(Debug)]
pub struct NoRows;

impl fmt::Display for NoRows {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("data.train has no rows yet")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub(in crate::data) files: Vec<SurveyedFile>,
    /// Of the images in IDX files.
    pub(in crate::data) image_shape: Vec<usize>,
    /// From the training files, one for each column of each feature.
    pub(in crate::data) columns: Vec<ColumnStats>,
    /// For each label, by class number. Empty for a label that is a number.
    pub(in crate::data) classes: Vec<Vec<String>>,
    /// With `data.follow`: for each label, its training rows' numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) label_moments: Vec<Moments>,
    /// The blocks of typed files were summed as text, so only their fingerprints can be checked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(in crate::data) has_checksums_of_text: bool,
    /// Its held-out rows were drawn by their position, as in format 1, so no later job finds them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holdout_by_position: bool,
    /// In place of files: the lengths of a Python dataset, by split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dataset: Option<[u64; 2]>,
    /// Without them, as in format 1, blocks are shuffled one by one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::data) runs: Option<Runs>,
}

impl Survey {
    pub fn of_dataset(lengths: [u64; 2]) -> Self {
        Self {
            dataset: Some(lengths),
            ..Self::default()
        }
    }

    /// Joins the surveys of the files of `list_files`, in that order.
    pub fn merge(job: &Job, parts: Vec<FileSurvey>) -> Result<Survey> {
        let Some(data) = &job.data else {
            return Ok(Survey::default());
        };
        if data.follow && parts_of(&parts, Split::Train).next().is_none() {
            bail!(NoRows);
        }
        check_rows(data, &parts)?;
        let class_files = fewest_files_of_a_class(&parts);
        let mut survey = Survey {
            image_shape: common_image_shape(&parts)?,
            columns: merge_columns(job, data, &parts)?,
            label_moments: (0..data.labels().filter(|_| data.follow).count())
                .map(|label| merge_label(label, &parts))
                .collect(),
            has_checksums_of_text: false,
            classes: (data.labels().enumerate())
                .map(|(index, label)| merge_classes(data, index, label, &parts))
                .collect::<Result<_>>()?,
            holdout_by_position: false,
            dataset: None,
            runs: None,
            files: parts.into_iter().map(|part| part.file).collect(),
        };
        survey.check_image_depths(job)?;
        let totals = Split::ALL.map(|split| survey.rows(split));
        for file in &mut survey.files {
            file.blocks.grow_for(totals[file.name.split as usize]);
            if let Some(held_out) = &mut file.held_out {
                held_out.grow_for(totals[Split::Eval as usize]);
            }
        }
        let files = survey.blocks_by_file(Split::Train);
        let files = files.map(|(_, blocks)| blocks.rows).collect();
        survey.runs = Runs::choose(job, files, survey.batch_row_bytes(job) as u64, class_files);
        Ok(survey)
    }

    /// It is of format 1, which did not note how the files spell their values.
    pub fn lacks_spellings(&self) -> bool {
        self.has_checksums_of_text
    }

    /// Then a worker opens only the files that its tasks draw on.
    pub(in crate::data) fn is_large(&self) -> bool {
        self.runs.is_some()
    }

    pub fn plan(&self, job: &Job) -> Plan {
        let files = Split::ALL.map(|split| self.block_sizes(split));
        Plan::new(job, files, self.batch_row_bytes(job) as u64, self.runs)
    }

    /// The good rows of each block, in file order.
    #[cfg(test)]
    pub fn blocks(&self, split: Split) -> Vec<u32> {
        self.block_sizes(split).concat()
    }

    fn block_sizes(&self, split: Split) -> Vec<Vec<u32>> {
        if self.dataset.is_some() {
            let (rows, most) = (self.rows(split), u64::from(u32::MAX));
            let blocks =
                (0..rows.div_ceil(most)).map(|block| (rows - block * most).min(most) as u32);
            return vec![blocks.collect()];
        }
        let files = self.blocks_by_file(split);
        files.map(|(_, blocks)| blocks.sizes().collect()).collect()
    }

    pub fn rows(&self, split: Split) -> u64 {
        let in_files = self.blocks_by_file(split).map(|(_, blocks)| blocks.rows);
        (self.dataset).map_or_else(|| in_files.sum(), |lengths| lengths[split as usize])
    }

    /// The skipped rows of both splits.
    pub fn bad_rows(&self) -> u64 {
        self.files.iter().map(|file| file.bad_rows).sum()
    }

    /// The mean size of an encoded row.
    pub fn row_bytes(&self, job: &Job) -> usize {
        self.row_bytes_in(job, &self.files)
    }

    pub(in crate::data) fn row_bytes_in(&self, job: &Job, files: &[SurveyedFile]) -> usize {
        let tails: u64 = files.iter().map(|file| file.tail_bytes).sum();
        let rows: u64 = files.iter().map(SurveyedFile::rows).sum();
        fixed_bytes(job, &self.image_shape) + tails.div_ceil(rows.max(1)) as usize
    }

    /// The mean size of a row in a batch.
    pub fn batch_row_bytes(&self, job: &Job) -> usize {
        self.row_bytes(job) + self.growth_in_batch(job)
    }

    /// In a batch a pixel is a float, and an id has an offset.
    pub(super) fn growth_in_batch(&self, job: &Job) -> usize {
        let mut pixels = 0;
        for feature in job.features.iter().filter(|f| f.kind == FeatureType::Image) {
            let shape = feature.image_shape(&self.image_shape);
            pixels += shape.iter().product::<usize>();
        }
        let numeric = job
            .features
            .iter()
            .filter(|f| f.kind == FeatureType::Numeric);
        let ramps = numeric
            .flat_map(|feature| &feature.boundaries)
            .flatten()
            .count();
        size_of::<f32>() * (pixels + ramps + job.features.len())
    }

    /// Names a block for a message, counting its file's good rows from 1.
    pub fn describe_block(&self, split: Split, block: usize) -> String {
        let mut rest = block;
        for (SurveyedFile { name, .. }, blocks) in self.blocks_by_file(split) {
            if rest < blocks.len() {
                return format!("{}, {}", name.name, blocks.describe(rest));
            }
            rest -= blocks.len();
        }
        match split {
            Split::Train => self.describe_block(Split::Eval, rest),
            Split::Eval => format!("block {block} of {split}"),
        }
    }

    /// The files that give rows to a split, each with those rows.
    fn blocks_by_file(&self, split: Split) -> impl Iterator<Item = (&SurveyedFile, &Blocks)> {
        let files = self.files.iter();
        files.filter_map(move |file| Some((file, file.blocks_of(split)?)))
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
        // Followed files have no end, so each has that allowance.
        bad_rows <= data.max_bad_rows || data.follow,
        "the files have {bad_rows} bad rows, and data.max_bad_rows allows {}; fix them or raise it{example}",
        data.max_bad_rows
    );
    if let Some(from) = data.holdout_from.as_ref().filter(|_| data.eval.is_empty()) {
        let held_out: u64 = parts
            .iter()
            .flat_map(|part| &part.file.held_out)
            .map(|it| it.rows)
            .sum();
        let others: u64 = parts.iter().map(|part| part.file.blocks.rows).sum();
        ensure!(
            (held_out == 0) == (others == 0),
            "data.holdout_from.value is {}, which {held_out} of the {} rows reach; choose one within the range of {:?}",
            serde_json::json!(from.value),
            held_out + others,
            from.feature
        );
    }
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
            "data.holdout is {holdout}, which takes no row from so few; raise or remove it, or change the seed"
        );
    }
    Ok(())
}

fn common_image_shape(parts: &[FileSurvey]) -> Result<Vec<usize>> {
    let first = &parts[0];
    let differs = |part: &&FileSurvey| part.image_shape != first.image_shape;
    if let Some(other) = parts.iter().find(differs) {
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

fn merge_columns(job: &Job, data: &DataSpec, parts: &[FileSurvey]) -> Result<Vec<ColumnStats>> {
    let merge = |(index, feature): (usize, &FeatureSpec)| {
        let mut merged = ColumnStats::default();
        let mut values = BTreeSet::new();
        for column in parts
            .iter()
            .filter_map(|part| part.columns.get::<usize>(index))
        {
            merged.moments.merge(column.moments);
            merged.written.merge(&column.written);
            values.extend(&column.values);
        }
        check_vocabulary(feature, values.len(), values.iter().map(|v| v.len()).sum())?;
        merged.values = values.into_iter().cloned().collect();
        let values = feature.values.as_ref().unwrap_or(&merged.values);
        check_keys(data, &format!("features.{}.values", feature.name), values)?;
        merged.written.keep_spellings_of(data, values);
        Ok(merged)
    };
    feature_of_each_column(job).enumerate().map(merge).collect()
}

/// Among the classes that have a hundredth of the rows, and lie mostly in under three quarters of the files.
fn fewest_files_of_a_class(parts: &[FileSurvey]) -> Option<f64> {
    let (mut sums, mut rows, mut squares) = (BTreeMap::new(), 0.0, 0.0);
    for part in parts_of(parts, Split::Train) {
        let own = part.file.rows() as f64;
        (rows, squares) = (rows + own, squares + own * own);
        for (class, &count) in part.class_rows.first().into_iter().flatten() {
            let (sum, squares) = sums.entry(class).or_insert((0.0, 0.0));
            (*sum, *squares) = (*sum + count as f64, *squares + (count as f64).powi(2));
        }
    }
    // So many equal files would be as uneven.
    let files = |(sum, squares): (f64, f64)| sum * sum / squares;
    let common = sums.into_values().filter(|&(sum, _)| sum >= rows / 100.0);
    let apart = common
        .map(files)
        .filter(|&own| own < 0.75 * files((rows, squares)));
    apart.reduce(f64::min)
}

fn merge_label(label: usize, parts: &[FileSurvey]) -> Moments {
    let mut merged = Moments::default();
    parts_of(parts, Split::Train).for_each(|part| merged.merge(part.label_moments[label]));
    merged
}

fn merge_classes(
    data: &DataSpec,
    index: usize,
    label: &LabelSpec,
    parts: &[FileSurvey],
) -> Result<Vec<String>> {
    let key = DataSpec::label_key(index);
    match (label.kind, &label.classes) {
        (LabelType::Number, _) => return Ok(Vec::new()),
        (LabelType::Class, Some(given)) => {
            check_keys(data, &format!("{key}.classes"), given)?;
            return Ok(given.clone());
        }
        (LabelType::Class, None) => {}
    }
    let seen = parts_of(parts, Split::Train)
        .flat_map(|part| part.classes.get(index))
        .flatten();
    let seen = Vec::from_iter(seen.map(|(class, _)| class.clone()));
    // By key, each as the first file to have it spells it.
    let seen = BTreeMap::from_iter(keys_of(data, &seen).into_iter().zip(seen).rev());
    check_classes(seen.len(), seen.keys().map(String::len).sum())?;
    let keys = in_class_order(seen.keys().cloned().collect())?;
    let mut classes = Vec::from_iter(keys.iter().map(|key| seen[key].clone()));
    let is_usual = |class: &&String| USUAL_MISSING.contains(&class.as_str());
    if let Some(word) = keys.iter().find(is_usual).filter(|_| !data.reads_as_text()) {
        ensure!(
            !keys
                .iter()
                .all(|class| is_usual(&class) || is_number_or_truth(class)),
            "the label {word:?} stands among numbers or truth values. If it is a class, list all in {key}.classes; if it marks a missing label, list it in data.missing_in, and allow for those rows in data.max_bad_rows"
        );
    }
    let (truths, digits) = (["false", "true"], ["0", "1"]);
    let has = |names: [&str; 2]| {
        keys.iter()
            .filter(|key| names.contains(&key.as_str()))
            .count()
    };
    ensure!(
        data.reads_as_text()
            || has(truths) == 0
            || has(digits) == 0
            || has(truths) + has(digits) < keys.len(),
        "the labels {classes:?} are truth values written in two ways; write them one way, or list all in {key}.classes"
    );
    ensure!(
        classes.len() >= 2,
        "every training row has the label {:?}; add rows of another class, or list the classes in {key}.classes",
        classes.concat()
    );
    let known = NameIndex::new(&keys);
    for part in parts_of(parts, Split::Eval) {
        let is_new = |(class, _): &&(String, u64)| {
            known
                .find(keys_of(data, std::slice::from_ref(class))[0].as_bytes())
                .is_none()
        };
        if let Some((class, line)) = part.classes.get(index).into_iter().flatten().find(is_new) {
            bail!(
                "{}, line {line}: the label {} is in no training file ({}). Fix it, or see {key}.strip_suffix and {key}.classes",
                part.file.name.name,
                show(class.as_bytes()),
                suggest(class, &classes)
            );
        }
    }
    if let [first, second] = &keys[..] {
        let mut rows = [0; 2];
        let counts = parts_of(parts, Split::Train).flat_map(|part| part.class_rows.get(index));
        for (class, count) in counts.flatten() {
            if let Some(at) = known.find(class.as_bytes()) {
                rows[at as usize] += count;
            }
        }
        let positive = positive_class([first, second], rows);
        classes.swap(positive, 1);
    }
    Ok(classes)
}

/// No row would reach the second of two names that have one key.
fn check_keys(data: &DataSpec, place: &str, names: &[String]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (key, name) in keys_of(data, names).into_iter().zip(names) {
        if let Some(first) = seen.insert(key, name) {
            bail!("{place} has {first:?} and {name:?}, which are one value; remove one");
        }
    }
    Ok(())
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
