//! The checks of the `features` section.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::{DatePart, FeatureSpec, FeatureType, first_repeat};
use crate::job::{DataSpec, Format, saturating_len, suggest};

/// A `size` fits an `int64`, which is what exported models compute with.
const MAX_IDS: u64 = i64::MAX as u64;
/// The survey keeps a mean and a deviation for each number of a feature.
const MAX_NUMBERS: usize = 100_000;
const MAX_PIECES: usize = 1000;
/// Of one image as the model takes it.
const MAX_IMAGE_VALUES: usize = 64 << 20;

impl FeatureSpec {
    /// `source` is its shape, or else that of the images in its IDX files.
    pub fn check_image(&self, source: &[usize]) -> Result<()> {
        let key = format!("features.{}", self.name);
        let fits = |sides: &[usize]| (1..=MAX_IMAGE_VALUES).contains(&saturating_len(sides));
        self.check_image_files(&key)?;
        let (&channels, sides) = source.split_last().unwrap_or((&0, &[]));
        ensure!(
            self.shape.is_none() || ((2..=3).contains(&sides.len()) && fits(source)),
            "{key}.shape is {source:?}; give [height, width, channels] or [depth, height, width, channels], with 1 to {MAX_IMAGE_VALUES} values"
        );

        ensure!(
            !self.changes_images() || (2..=3).contains(&sides.len()),
            "{key} can only resize, scale or augment images, and these have the shape {source:?}"
        );
        if let Some(resize) = &self.resize {
            ensure!(
                resize.len() == sides.len() && fits(&[resize, &[channels][..]].concat()),
                "{key}.resize is {resize:?}; give {} sides, without the channels, and at most {MAX_IMAGE_VALUES} values",
                sides.len()
            );
            ensure!(
                self.shape.is_none() || resize.iter().zip(sides).all(|(whole, cut)| whole >= cut),
                "{key}.resize is {resize:?}, from which the shape {source:?} cannot be cut; raise or remove it"
            );
            ensure!(
                self.shape.is_none()
                    || self
                        .augment
                        .as_ref()
                        .is_none_or(|augment| augment.crop == 1.0),
                "{key} has both resize and augment.crop; keep one"
            );
        }
        for (name, values, least) in [
            ("mean", &self.mean, f32::MIN),
            ("deviation", &self.deviation, f32::MIN_POSITIVE),
        ] {
            let Some(values) = values else { continue };
            ensure!(
                [1, channels].contains(&values.len())
                    && values
                        .iter()
                        .all(|value| (least..=f32::MAX).contains(value)),
                "{key}.{name} is {values:?}; give one number, or one for each of the {channels} channel(s); a deviation must be above 0"
            );
        }
        self.augment.as_ref().map_or(Ok(()), |augment| {
            augment.validate(sides.len() == 3).context(key)
        })
    }

    pub(in crate::job) fn validate(&self, earlier: &[FeatureSpec], data: &DataSpec) -> Result<()> {
        let key = format!("features.{}", self.name);
        self.check_keys(&key)?;
        self.check_date(&key)?;
        self.check_list(&key, earlier)?;
        let declared: BTreeSet<_> = data.columns.iter().flatten().collect();
        for column in self.all_columns() {
            if !declared.contains(column) {
                data.check_column(&format!("{key}.column"), column)?;
            }
            ensure!(
                data.labels()
                    .all(|label| column.to_lowercase() != label.column.to_lowercase()),
                "{key} reads {column:?}, which is the label; remove the feature"
            );
        }
        if let Some(size) = self.size {
            ensure!(
                (1..=MAX_IDS).contains(&size),
                "{key}.size is {size}; use 1 to {MAX_IDS}"
            );
        }
        if let Some(default) = self.default {
            ensure!(
                (default as f32).is_finite(),
                "{key}.default is {default:e}; use a number that fits 32 bits"
            );
        }
        if let Some(clip) = self.clip {
            ensure!(
                clip > 0.0 && clip.is_finite(),
                "{key}.clip is {clip}; use a number above 0, such as 5"
            );
        }
        for (list, items) in [("columns", &self.columns), ("values", &self.values)] {
            let Some(items) = items else { continue };
            ensure!(
                !items.is_empty(),
                "{key}.{list} is empty; fill or remove it"
            );
            if let Some(item) = first_repeat(items) {
                bail!("{key}.{list} has {item:?} twice; remove one");
            }
        }
        match self.kind {
            FeatureType::Bucketized => self.check_boundaries(&key),
            FeatureType::Numeric if self.boundaries.is_some() => self.check_pieces(&key),
            FeatureType::Crossed => self.check_cross(&key, earlier),
            FeatureType::Image => self
                .shape
                .as_ref()
                .map_or(Ok(()), |shape| self.check_image(shape)),
            _ => Ok(()),
        }
    }

    fn check_keys(&self, key: &str) -> Result<()> {
        let written = serde_json::to_value(self)?;
        let allowed = [&["name", "type"], self.kind.keys()].concat();
        for name in written.as_object().into_iter().flat_map(|map| map.keys()) {
            ensure!(
                allowed.contains(&name.as_str()),
                "{key}.{name} does not apply to type {}, whose keys are {}",
                written["type"],
                allowed.join(", ")
            );
        }
        ensure!(
            self.column.is_none() || self.columns.is_none(),
            "{key} has both column and columns; keep one"
        );
        Ok(())
    }

    fn check_list(&self, key: &str, earlier: &[FeatureSpec]) -> Result<()> {
        let reads_list = self.is_list() || self.list_length().is_some();
        ensure!(
            reads_list || (self.separator.is_none() && self.weights.is_none()),
            "{key} has a separator or weights, but reads no list; set list to true, or give a numeric feature one column and its shape"
        );
        if let Some(mark) = self.separator {
            ensure!(
                mark.is_ascii(),
                "{key}.separator is {mark:?}; use one ASCII character"
            );
        }
        ensure!(
            self.weights
                .as_ref()
                .is_none_or(|column| !self.sources().contains(column)),
            "{key}.weights names the list itself; name a second column"
        );
        if let (FeatureType::Numeric, Some(shape)) = (self.kind, &self.shape) {
            let count = saturating_len(shape);
            ensure!(
                (1..=4).contains(&shape.len()) && (1..=MAX_NUMBERS).contains(&count),
                "{key}.shape is {shape:?}; give 1 to 4 sides that hold 1 to {MAX_NUMBERS} numbers"
            );
            ensure!(
                count == self.width(),
                "{key}.shape {shape:?} holds {count} numbers, but there are {} columns; change one of them",
                self.width()
            );
        }
        let form = |feature: &FeatureSpec| {
            (
                feature.is_list(),
                feature.list_length(),
                feature.reads_image_files(),
                feature.kind == FeatureType::Text,
            )
        };
        for other in earlier.iter().filter(|other| form(other) != form(self)) {
            if let Some(column) = self
                .all_columns()
                .find(|own| other.all_columns().any(|c| c == *own))
            {
                bail!(
                    "{key} and features.{} disagree on whether {column:?} is a list, free text or an image, or on its length; read it one way",
                    other.name
                );
            }
        }
        Ok(())
    }

    fn check_date(&self, key: &str) -> Result<()> {
        let Some(format) = &self.date else {
            ensure!(
                self.part.is_none(),
                "{key}.part needs {key}.date, such as \"%Y-%m-%d\""
            );
            return Ok(());
        };
        ensure!(
            format.contains('%') && chrono::format::StrftimeItems::new(format).parse().is_ok(),
            "{key}.date is {format:?}; use a format such as \"%Y-%m-%d\" or \"%d/%m/%Y\""
        );
        ensure!(self.log.is_none(), "{key} has both date and log; keep one");
        let (least, part) = match self.part.unwrap_or_default() {
            _ if self.kind != FeatureType::Identity => return Ok(()),
            DatePart::Days => bail!("{key}.part must be month, weekday or hour for this type"),
            DatePart::Month => (13, "month"),
            DatePart::Weekday => (7, "weekday"),
            DatePart::Hour => (24, "hour"),
        };
        ensure!(
            self.size.is_none_or(|size| size >= least),
            "{key}.size is too small for the {part}; use {least}"
        );
        Ok(())
    }

    fn check_boundaries(&self, key: &str) -> Result<()> {
        let boundaries = self.boundaries.as_deref().unwrap_or_default();
        ensure!(
            !boundaries.is_empty(),
            "{key}.boundaries is missing; give rising numbers, such as [18, 30, 65]"
        );
        if let Some(pair) = boundaries.windows(2).find(|pair| pair[0] >= pair[1]) {
            bail!(
                "{key}.boundaries has {} before {}; each must be larger than the last",
                pair[0],
                pair[1]
            );
        }
        Ok(())
    }

    fn check_pieces(&self, key: &str) -> Result<()> {
        let count = self.boundaries.as_ref().map_or(0, Vec::len);
        ensure!(
            (2..=MAX_PIECES + 1).contains(&count),
            "{key}.boundaries has {count} number(s); give 2 to {}, from the least that the model should see to the largest",
            MAX_PIECES + 1
        );
        for (other, is_given) in [
            ("columns", self.columns.is_some()),
            ("shape", self.shape.is_some()),
            ("log", self.log.is_some()),
            ("clip", self.clip.is_some()),
        ] {
            ensure!(!is_given, "{key} has both boundaries and {other}; keep one");
        }
        self.check_boundaries(key)
    }

    fn check_cross(&self, key: &str, earlier: &[FeatureSpec]) -> Result<()> {
        let parts = self.of.as_deref().unwrap_or_default();
        ensure!(
            parts.len() >= 2,
            "{key}.of must name at least two categorical features listed before it"
        );
        for part in parts {
            let found = earlier.iter().find(|feature| feature.name == *part);
            let found = found.with_context(|| {
                let names: Vec<_> = earlier.iter().map(|feature| &feature.name).collect();
                format!(
                    "{key}.of names {part:?}, which is not a feature listed before it; {}",
                    suggest(part, &names)
                )
            })?;
            ensure!(
                found.kind.is_categorical(),
                "{key}.of names {part:?}, which is not categorical; cross a bucketized feature instead"
            );
            ensure!(
                !found.is_list(),
                "{key}.of names {part:?}, which is a list; cross features that have one value a row"
            );
        }
        Ok(())
    }
}

pub(in crate::job) fn validate(features: &[FeatureSpec], data: &DataSpec) -> Result<()> {
    ensure!(
        !features.is_empty(),
        r#"features is empty; list the inputs, such as [{{"name": "age", "type": "numeric"}}]"#
    );
    if let Some(name) = first_repeat(features.iter().map(|feature| &feature.name)) {
        bail!("two features are named {name:?}; rename one, and say what it reads with \"column\"");
    }
    for (index, feature) in features.iter().enumerate() {
        ensure!(
            !feature.name.is_empty(),
            "features[{index}].name is empty; give it a name"
        );
        feature.validate(&features[..index], data)?;
    }
    let columns = features.iter().flat_map(FeatureSpec::all_columns);
    let columns = columns.chain(data.labels().map(|label| &label.column));
    let columns = Vec::from_iter(columns.chain(&data.weight).chain(&data.group));
    if let Some(column) = data.missing_in.keys().find(|name| !columns.contains(name)) {
        bail!(
            "data.missing_in names {column:?}, which the job does not read; {}",
            suggest(column, &columns)
        );
    }
    let images = Vec::from_iter(features.iter().filter(|f| f.kind == FeatureType::Image));
    ensure!(
        images.len() <= 1,
        "two features have the type \"image\"; keep one"
    );
    let reads_idx = images.iter().any(|image| !image.reads_image_files());
    if reads_idx || data.format == Some(Format::Idx) {
        ensure!(
            reads_idx && features.len() == 1 && matches!(data.format, None | Some(Format::Idx)),
            r#"an image feature without a shape reads IDX files, which hold nothing else; use data.format "idx" and features [{{"name": "image", "type": "image"}}], or give it a shape to read image files"#
        );
    }
    Ok(())
}
