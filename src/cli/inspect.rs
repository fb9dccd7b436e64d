//! `gradwell inspect`: what a checkpoint holds.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Serialize;

use super::trained::{self, to_stdout, write_json};
use crate::job::suggest;
use crate::model::{Table, Variable};
use crate::shard::Store;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// Print this tensor's values
    #[arg(long, value_name = "NAME")]
    pub tensor: Option<String>,
}

#[derive(Serialize)]
struct Overview<'a> {
    checkpoint: String,
    global_step: u64,
    weights_sha256: String,
    tensors: Vec<Heading<'a>>,
}

#[derive(Serialize)]
struct Heading<'a> {
    name: &'a str,
    kind: &'static str,
    shape: Vec<usize>,
}

#[derive(Serialize)]
struct Tensor<'a, T> {
    #[serde(flatten)]
    heading: Heading<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ids: Option<&'a [u64]>,
    values: &'a [T],
}

impl<'a> Heading<'a> {
    fn dense(variable: &'a Variable) -> Self {
        Self {
            name: &variable.name,
            kind: "dense",
            shape: variable.shape.clone(),
        }
    }

    fn table(table: &'a Table, rows: usize) -> Self {
        Self {
            name: &table.name,
            kind: "table",
            shape: vec![rows, table.dim],
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let dir = trained::model_dir(&args.model_dir);
    let (_, manifest, store) = dir.open_model()?;
    if let Some(name) = &args.tensor {
        return write_tensor(&store, name, out);
    }
    let overview = Overview {
        checkpoint: manifest.name.to_string(),
        global_step: manifest.ledger.count(),
        weights_sha256: dir.weights_sha256(&manifest)?,
        tensors: headings(&store),
    };
    Ok(write_json(out, &overview)?)
}

fn headings(store: &Store) -> Vec<Heading<'_>> {
    let layout = store.layout();
    let tables = layout.tables.iter().enumerate();
    let tables =
        tables.map(|(number, table)| Heading::table(table, store.stored_ids(number).len()));
    layout
        .variables
        .iter()
        .map(Heading::dense)
        .chain(tables)
        .collect()
}

fn write_tensor(store: &Store, name: &str, out: &mut dyn Write) -> Result<()> {
    let layout = store.layout();
    if let Some(variable) = layout
        .variables
        .iter()
        .find(|variable| variable.name == name)
    {
        let tensor = Tensor {
            heading: Heading::dense(variable),
            ids: None,
            values: &store.pull(&[], true).dense[variable.range()],
        };
        return Ok(write_json(out, &tensor)?);
    }
    let Some(number) = layout.tables.iter().position(|table| table.name == name) else {
        let names: Vec<_> = headings(store)
            .iter()
            .map(|heading| heading.name.to_owned())
            .collect();
        bail!(
            "--tensor is {name:?}, which the model does not have; {}",
            suggest(name, &names)
        );
    };
    let (table, ids) = (&layout.tables[number], store.stored_ids(number));
    let mut wanted = vec![&[][..]; layout.tables.len()];
    wanted[number] = &ids[..];
    let pulled = store.pull(&wanted, false);
    let tensor = Tensor {
        heading: Heading::table(table, ids.len()),
        ids: Some(&ids),
        values: &pulled.rows[number]
            .chunks_exact(table.dim)
            .collect::<Vec<_>>(),
    };
    Ok(write_json(out, &tensor)?)
}
