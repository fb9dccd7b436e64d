//! Folders of images. Each class folder counts as one file, whose rows are its images.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::file::DataFile;
use super::pattern::{image_format_of, warn_once};
use crate::job::FeatureSpec;

/// What file managers leave in a folder of photos, beside the hidden files that are never listed.
const SYSTEM_FILES: [&str; 5] = [
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "picasa.ini",
    "icon\r",
];
/// How many endings or folders a warning names.
const MAX_NAMED: usize = 5;

/// Whether the file is named like an image that the feature takes.
pub fn is_image_of(feature: &FeatureSpec, file: &DataFile) -> bool {
    image_format_of(&file.name).is_some_and(|format| feature.takes_format(format))
}

/// Gathers the images by class folder, or all as one without `by_class`, and drops other files.
/// Where there is no image, the files are tables of paths, and stay as they are.
pub fn group_by_class(
    found: Vec<DataFile>,
    feature: &FeatureSpec,
    by_class: bool,
) -> Vec<DataFile> {
    let (images, others): (Vec<_>, _) = found.into_iter().partition(|f| is_image_of(feature, f));
    if images.is_empty() {
        return others;
    }
    warn_of_passed_over(&images, &others, by_class);
    let mut classes: BTreeMap<String, Vec<DataFile>> = BTreeMap::new();
    for file in images {
        if let Some(class) = if by_class { class_of(&file) } else { Some("") } {
            classes.entry(class.into()).or_default().push(file);
        }
    }
    classes
        .into_iter()
        .map(|(name, images)| class_folder(name, images))
        .collect()
}

fn class_of(file: &DataFile) -> Option<&str> {
    Some(file.name.split_once('/')?.0)
}

pub fn warn_of_passed_over(images: &[DataFile], others: &[DataFile], by_class: bool) {
    let strays = by_class.then(|| without_class(images)).flatten();
    let warnings = strays
        .into_iter()
        .chain(not_images(images, others, by_class));
    warnings.for_each(warn_once);
}

fn without_class(images: &[DataFile]) -> Option<String> {
    let strays = Vec::from_iter(images.iter().filter(|file| class_of(file).is_none()));
    Some(format!(
        "{} image(s) have no class, since they are in no class folder, such as {}",
        strays.len(),
        strays.first()?.path.display()
    ))
}

/// With `by_class`, a README beside the class folders is not worth a word.
fn not_images(images: &[DataFile], others: &[DataFile], by_class: bool) -> Option<String> {
    let name = |file: &DataFile| file.name.rsplit('/').next().unwrap_or("").to_lowercase();
    let passed = Vec::from_iter(others.iter().filter(|file| {
        !SYSTEM_FILES.contains(&&*name(file)) && (!by_class || class_of(file).is_some())
    }));
    let example = passed.first()?.path.display();
    let mut counts = BTreeMap::<String, usize>::new();
    for file in &passed {
        let ending = name(file)
            .rsplit_once('.')
            .map(|(_, end)| format!(".{end}"));
        *counts
            .entry(ending.unwrap_or("without an ending".into()))
            .or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let endings = first_few(counts.iter().map(|(end, count)| format!("{count} {end}")));
    let mut warning = format!(
        "passing over {} file(s) that are not read as images ({endings}), such as {example}",
        passed.len()
    );
    let classes = BTreeSet::from_iter(images.iter().filter_map(class_of));
    let mut lost = BTreeSet::from_iter(passed.iter().filter_map(|file| class_of(file)));
    lost.retain(|class| !classes.contains(class));
    if by_class && !lost.is_empty() {
        let lost = first_few(lost.iter().map(|class| format!("{class:?}")));
        warning += &format!("; that leaves no image, and so no class, in {lost}");
    }
    Some(warning)
}

fn first_few(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = (items.len() > MAX_NAMED).then(|| "...".to_owned());
    Vec::from_iter(items.take(MAX_NAMED).chain(more)).join(", ")
}

/// `images` has at least one, named from the folder above the class folder.
pub fn class_folder(name: String, images: Vec<DataFile>) -> DataFile {
    let below = Path::new(&images[0].name).components().count() - usize::from(!name.is_empty());
    let folder = images[0].path.ancestors().nth(below);
    DataFile {
        encoding: None,
        may_have_points: false,
        modified: 0,
        path: folder.map(Path::to_owned).unwrap_or_default(),
        name,
        size: images.iter().map(|image| image.size).sum(),
        images: Some(images.into()),
    }
}
