//! A job for pictures: a folder for each class, or a table with a column of paths.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::print::{drop_nulls, rounded};
use super::table::{MOSTLY, Table};
use crate::data::read_picture_file;
use crate::pictures::{
    DEFAULT_MAX_PIXELS, Picture, Renderer, has_picture_extension, is_photo, shape_of,
};
use crate::storage::join;

/// How many pictures tell the shape and the scale. Of up to `MAX_TRIED`, all are tried.
const MEASURED: usize = 64;
const MAX_TRIED: usize = 2000;
/// The share of bad files allowed among those that were not tried.
const UNSEEN_BAD_SHARE: f64 = 0.001;
/// The longest side of a photo and of a volume. A small network gains little from more.
const LONGEST_SIDES: [usize; 2] = [64, 32];
/// Pooling goes on until the longest side is at most this.
const LAST_SIDE: usize = 8;
const STEPS: usize = 1000;
const EPOCHS: [usize; 2] = [5, 40];
const EVAL_FOLDERS: [&str; 5] = ["val", "valid", "validation", "eval", "test"];

/// The job's `data` and the paths of its training pictures. `pictures` are named from `folder`.
pub fn of_folders(
    folder: &Path,
    eval: Option<&Path>,
    pictures: Vec<(String, PathBuf)>,
) -> Result<(Value, Vec<PathBuf>)> {
    let split = |(name, path): (String, PathBuf)| {
        let (class, rest) = name.split_once('/')?;
        Some((class.to_owned(), (rest.to_owned(), path)))
    };
    let pictures = Vec::from_iter(pictures.into_iter().filter_map(split));
    let classes = BTreeSet::from_iter(pictures.iter().map(|(class, _)| class.as_str()));
    if classes.contains("train")
        && classes
            .iter()
            .all(|class| *class == "train" || EVAL_FOLDERS.contains(class))
    {
        let beside = EVAL_FOLDERS
            .iter()
            .find(|name| classes.contains(**name))
            .map(|name| join(folder, name));
        let inside = pictures
            .into_iter()
            .filter(|(class, _)| class == "train")
            .map(|(_, picture)| picture);
        return of_folders(
            &join(folder, "train"),
            eval.or(beside.as_deref()),
            inside.collect(),
        );
    }
    ensure!(
        classes.len() >= 2,
        "{} has pictures in fewer than two class folders; give each class a folder of its own, or name a table of paths with --label",
        folder.display()
    );
    info!(
        "{} pictures in {} class folders",
        pictures.len(),
        classes.len()
    );
    let data = json!({
        "train": super::absolute(folder)?,
        "eval": eval.map(super::absolute).transpose()?,
        "holdout": (eval.is_none() && pictures.len() >= 10 * classes.len()).then_some(if pictures.len() < 10_000 { 0.2 } else { 0.1 }),
        "label": {"type": "class"},
    });
    Ok((
        data,
        pictures.into_iter().map(|(_, (_, path))| path).collect(),
    ))
}

/// The table's first column that names picture files, and where they lie.
pub fn in_table(table: &Table) -> Option<(&str, Vec<PathBuf>)> {
    let rows = &table.sample.rows;
    let names_pictures = |&field: &usize| {
        table
            .values(field)
            .filter(|text| has_picture_extension(text))
            .count() as f64
            > MOSTLY * rows.len() as f64
    };
    let field = (0..table.names.len()).find(names_pictures)?;
    let folder = |file: usize| {
        Path::new(&table.sample.files[file])
            .parent()
            .unwrap_or(Path::new(""))
    };
    let paths = Vec::from_iter(
        rows.iter()
            .map(|row| join(folder(row.file), row.cells[field].replace('\\', "/"))),
    );
    let is_there = |path: &PathBuf| crate::storage::Input::open(path).is_ok();
    if !paths.iter().take(MEASURED).any(is_there) {
        warn!(
            "{}: not read as pictures, since there is no file such as {}",
            table.names[field],
            paths[0].display()
        );
        return None;
    }
    info!(
        "{}: the paths of pictures; other columns are left out",
        table.names[field]
    );
    Some((&table.names[field], paths))
}

fn spread<T>(items: &[T], most: usize) -> Vec<&T> {
    items
        .iter()
        .step_by(items.len().div_ceil(most).max(1))
        .collect()
}

/// The usual shape among the pictures, shrunk, and whether they are photos.
fn usual_shape(paths: &[PathBuf]) -> Result<(Vec<usize>, bool)> {
    let look = |path: &PathBuf| {
        let bytes = read_picture_file(path, DEFAULT_MAX_PIXELS)?;
        Ok((shape_of(&bytes)?, is_photo(&bytes)))
    };
    let mut shapes = Vec::from_iter(spread(paths, MEASURED).into_iter().flat_map(look));
    shapes.sort();
    let middle = shapes.get(shapes.len() / 2).cloned();
    let (mut shape, are_photos) = middle
        .map_or_else(|| look(&paths[0]), Ok::<_, anyhow::Error>)
        .with_context(|| paths[0].display().to_string())?;
    let axes = shape.len() - 1;
    let (longest, limit) = (
        shape[..axes].iter().copied().fold(1, usize::max),
        LONGEST_SIDES[axes - 2],
    );
    for side in &mut shape[..axes] {
        *side = (*side * limit.min(longest)).div_ceil(longest);
    }
    if are_photos {
        shape[axes] = if shapes.iter().any(|(shape, _)| shape.last() > Some(&2)) {
            3
        } else {
            1
        };
    }
    Ok((shape, are_photos))
}

/// Each channel's mean and mean square.
fn moments(path: &Path, shape: &[usize]) -> Result<Vec<[f64; 2]>> {
    let picture = Picture::decode(
        &read_picture_file(path, DEFAULT_MAX_PIXELS)?,
        shape,
        DEFAULT_MAX_PIXELS,
    )?;
    let (mut values, channels) = (vec![0.0; shape.iter().product()], shape[shape.len() - 1]);
    Renderer::new(shape, None, &[], &[]).render(&picture, None, &mut values);
    let mean = |channel: usize, power| {
        let each = values[channel..]
            .iter()
            .step_by(channels)
            .map(|&value| f64::from(value).powi(power));
        each.sum::<f64>() / (values.len() / channels) as f64
    };
    Ok((0..channels)
        .map(|channel| [mean(channel, 1), mean(channel, 2)])
        .collect())
}

/// `paths` are those of `rows` rows, or a sample of them.
pub fn job(mut data: Value, column: &str, paths: &[PathBuf], rows: usize) -> Result<Value> {
    let (shape, are_photos) = usual_shape(paths)?;
    let tried = spread(
        paths,
        if rows <= MAX_TRIED {
            MAX_TRIED
        } else {
            MEASURED
        },
    );
    let measure =
        |path: &&PathBuf| moments(path, &shape).with_context(|| path.display().to_string());
    let (good, broken): (Vec<_>, Vec<_>) = tried.par_iter().map(measure).partition(Result::is_ok);
    let good = Vec::from_iter(good.into_iter().flatten());
    if let Some(Err(first)) = broken.first() {
        ensure!(
            broken.len() < good.len(),
            "{first:#}, and {} of {} files cannot be read either",
            broken.len() - 1,
            tried.len()
        );
        warn!(
            "training will skip {} broken file(s), such as {first:#}",
            broken.len()
        );
    }
    let untried = (rows - tried.len().min(rows)) as f64;
    let allowed = broken.len()
        + ((2.0 * broken.len() as f64 / tried.len() as f64 + UNSEEN_BAD_SHARE) * untried) as usize;
    data["max_bad_rows"] = json!(
        Some(allowed as u64 + data["max_bad_rows"].as_u64().unwrap_or(0))
            .filter(|&allowed| allowed > 0)
    );

    let (axes, count) = (shape.len() - 1, good.len() as f64);
    let scale = |channel: usize| {
        let [mean, square] =
            [0, 1].map(|power| good.iter().map(|each| each[channel][power]).sum::<f64>() / count);
        let deviation = Some((square - mean * mean).sqrt())
            .filter(|&deviation| deviation > 0.0)
            .unwrap_or(1.0);
        (
            rounded(mean, deviation / 100.0),
            rounded(deviation, deviation / 100.0),
        )
    };
    let (mean, deviation): (Vec<_>, Vec<_>) = (0..shape[axes]).map(scale).unzip();
    let (mut filters, mut side) = (
        Vec::new(),
        shape[..axes].iter().copied().fold(1, usize::max),
    );
    let shortest = shape[..axes].iter().copied().fold(side, usize::min);
    while (filters.len() < 2 || side > LAST_SIDE) && shortest >> filters.len() >= 2 {
        filters.push(if axes == 2 { 16 } else { 8 } << filters.len());
        side /= 2;
    }
    let batch_size = if axes == 2 { 32 } else { 4 };
    let train_rows = rows as f64 * (1.0 - data["holdout"].as_f64().unwrap_or(0.0));
    let per_epoch = (train_rows as usize).div_ceil(batch_size).max(1);
    let epochs = STEPS.div_ceil(per_epoch).clamp(EPOCHS[0], EPOCHS[1]);
    let light = are_photos.then_some(0.2);
    info!(
        "pictures are stretched to {shape:?}; for a pretrained network, which usually does better, see `gradwell init --example fine_tune`"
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
            "schedule": {"type": "cosine", "decay_steps": epochs * per_epoch, "final_factor": 0.02},
        },
        "train": {"epochs": epochs, "batch_size": batch_size},
    });
    drop_nulls(&mut job["features"][0]);
    drop_nulls(&mut job);
    Ok(job)
}
