//! A job for images: a folder for each class, or a table with a column of paths.

mod measure;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::print::drop_nulls;
use super::sample_table::{MOSTLY, SampleTable};
use crate::data::{SampleRow, has_image_extension, image_path, images_at};
use crate::storage::{absolute_text, join};
use measure::{ImageFile, MEASURED, Measures, measure};

/// Pooling goes on until the longest side is at most this.
const LAST_SIDE: usize = 8;
const STEPS: usize = 1000;
const EPOCHS: [usize; 2] = [5, 40];
const EVAL_FOLDERS: [&str; 5] = ["val", "valid", "validation", "eval", "test"];

/// Each image's name below some folder, and its path.
type Named = Vec<(String, PathBuf)>;

/// What lies in each folder, named from there.
fn by_folder(images: Named) -> BTreeMap<String, Named> {
    let mut folders = BTreeMap::<_, Named>::new();
    for (name, path) in images {
        if let Some((folder, rest)) = name.split_once('/') {
            let image = (rest.to_owned(), path);
            folders.entry(folder.to_owned()).or_default().push(image);
        }
    }
    folders
}

/// Whether `eval` has images in class folders, and training has all of those classes.
fn check_eval(eval: &BTreeMap<String, Named>, train: &BTreeMap<String, Named>) -> Result<()> {
    ensure!(!eval.is_empty(), "its images are in no class folders");
    match eval.keys().find(|class| !train.contains_key(*class)) {
        Some(class) => bail!("its class {class:?} has no images to train on"),
        None => Ok(()),
    }
}

/// `images` are named from `folder`.
pub fn job_for_folders(
    folder: &Path,
    eval: Option<&Path>,
    images: Named,
    positive: Option<&str>,
) -> Result<Value> {
    let (mut folder, mut classes) = (folder.to_owned(), by_folder(images));
    let mut beside = Vec::new();
    let is_split = |name: &String| name == "train" || EVAL_FOLDERS.contains(&&**name);
    if classes.keys().all(is_split)
        && let Some(train) = classes.remove("train")
    {
        let split = |name: &&str| Some((join(&folder, name), by_folder(classes.remove(*name)?)));
        beside.extend(EVAL_FOLDERS.iter().filter_map(split));
        (folder, classes) = (join(&folder, "train"), by_folder(train));
    }
    ensure!(
        classes.len() >= 2,
        "{} has images in fewer than two class folders; give each class a folder of its own, or name a table of paths with --label",
        folder.display()
    );
    let eval = match eval {
        Some(path) => {
            // Without images, it is a table.
            let images = images_at(path, false)?;
            let (is_table, found) = (images.is_empty(), by_folder(images));
            if !is_table {
                check_eval(&found, &classes)
                    .with_context(|| format!("--eval {}", path.display()))?;
            }
            Some((path.to_owned(), found))
        }
        None => beside.into_iter().find(|(path, found)| {
            let warn = |why: &_| warn!("{} is not used to evaluate: {why}", path.display());
            check_eval(found, &classes).inspect_err(warn).is_ok()
        }),
    };
    let rows: usize = classes.values().map(Vec::len).sum();
    info!("{rows} images in {} class folders", classes.len());
    let mut data = json!({
        "train": absolute_text(&folder)?,
        "eval": eval.as_ref().map(|(path, _)| absolute_text(path)).transpose()?,
        "holdout": (eval.is_none() && rows >= 10 * classes.len()).then_some(if rows < 10_000 { 0.2 } else { 0.1 }),
        "label": {"type": "class"},
    });
    let count = |(class, images): (&String, &Named)| (class.clone(), images.len() as u64);
    let class_rows = Vec::from_iter(classes.iter().map(count));
    super::positive::settle(&mut data["label"], &class_rows, true, positive)?;
    let listed = |classes: BTreeMap<String, Named>, is_trained: bool| {
        classes.into_iter().flat_map(move |(class, images)| {
            let class = is_trained.then_some(class);
            images.into_iter().map(move |(_, path)| ImageFile {
                path,
                class: class.clone(),
            })
        })
    };
    let mut files = Vec::from_iter(listed(classes, true));
    files.extend(listed(eval.unwrap_or_default().1, false));
    let mut job = job(data, "image", &files, [rows, files.len()])?;
    super::trial::choose_seed(&mut job, rows as u64)?;
    Ok(job)
}

/// `paths` are those of `rows` rows, or a sample of them.
pub fn job_for_table(data: Value, column: &str, paths: Vec<PathBuf>, rows: usize) -> Result<Value> {
    let files = paths
        .into_iter()
        .map(|path| ImageFile { path, class: None });
    job(data, column, &Vec::from_iter(files), [rows; 2])
}

/// The table's first column that names image files, and where they lie.
pub fn in_table(table: &SampleTable) -> Option<(String, Vec<PathBuf>)> {
    let rows = &table.sample.rows;
    let names_images = |&field: &usize| {
        table
            .values(field)
            .filter(|text| has_image_extension(text))
            .count() as f64
            > MOSTLY * rows.len() as f64
    };
    let field = (0..table.names.len()).find(names_images)?;
    let path =
        |row: &SampleRow| image_path(table.sample.files[row.file].as_ref(), &row.cells[field]);
    let paths = Vec::from_iter(rows.iter().map(path));
    let is_there = |path: &PathBuf| crate::storage::Input::open(path).is_ok();
    if !paths.iter().take(MEASURED).any(is_there) {
        warn!(
            "{}: not read as images, since there is no file such as {}",
            table.names[field],
            paths[0].display()
        );
        return None;
    }
    info!(
        "{}: the paths of images; other columns are left out",
        table.names[field]
    );
    Some((table.names[field].clone(), paths))
}

/// `rows` are those of `data.train`, and those of all the job's files.
fn job(
    mut data: Value,
    column: &str,
    files: &[ImageFile],
    [rows, all_rows]: [usize; 2],
) -> Result<Value> {
    let Measures {
        shape,
        mean,
        deviation,
        bad_rows,
        has_8_bits_only,
    } = measure(files, all_rows)?;
    data["max_bad_rows"] = json!(
        Some(bad_rows + data["max_bad_rows"].as_u64().unwrap_or(0)).filter(|&allowed| allowed > 0)
    );
    let axes = shape.len() - 1;
    let mut filters = Vec::new();
    let mut side = shape[..axes].iter().copied().fold(1, usize::max);
    let shortest = shape[..axes].iter().copied().fold(side, usize::min);
    while (filters.len() < 2 || side > LAST_SIDE) && shortest >> filters.len() >= 2 {
        filters.push(if axes == 2 { 16 } else { 8 } << filters.len());
        side /= 2;
    }
    let batch_size = if axes == 2 { 32 } else { 4 };
    let train_rows = rows as f64 * (1.0 - data["holdout"].as_f64().unwrap_or(0.0));
    let per_epoch = (train_rows as usize).div_ceil(batch_size).max(1);
    let epochs = STEPS.div_ceil(per_epoch).clamp(EPOCHS[0], EPOCHS[1]);
    // Deeper values are often measurements, whose level must stay.
    let light = has_8_bits_only.then_some(0.2);
    info!(
        "images are stretched to {shape:?}; for a pretrained network, which usually does better, see `gradwell init --example fine_tune`"
    );
    let mut job = json!({
        "data": data,
        "features": [{
            "name": "image", "type": "image", "column": Some(column).filter(|column| *column != "image"),
            "shape": shape, "mean": mean, "deviation": deviation,
            "augment": {"rotation": 10, "zoom": 0.1, "shift": 0.05, "brightness": light, "contrast": light},
        }],
        "model": if filters.is_empty() { json!({"preset": "mlp"}) } else { json!({"preset": "cnn", "filters": filters, "hidden": [128]}) },
        "optimizer": {
            "type": "adam", "learning_rate": 0.001,
            "schedule": {"type": "cosine", "final_factor": 0.02},
        },
        "train": {"epochs": epochs, "batch_size": batch_size},
    });
    drop_nulls(&mut job["features"][0]);
    drop_nulls(&mut job);
    Ok(job)
}
