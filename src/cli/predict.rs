//! `gradwell predict`: a trained model's answer for each row, as CSV.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::trained::{Trained, to_stdout};
use crate::data::{Batch, Input, PATH_COLUMN, Stream};
use crate::model::{Model, Workspace};

pub const EXAMPLES: &str = "\
Examples:
  gradwell predict --model_dir run new.csv > predictions.csv
  gradwell predict --model_dir run --keep order_id 'orders/*.csv.gz'
  gradwell predict --model_dir run photos/";

/// What is read while the round before is scored: a batch for each thread, and at least this many rows.
const ROUND_ROWS: usize = 4096;
/// Fewer rows do if they hold this many numbers, as pictures may.
const ROUND_VALUES: usize = 4 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// A file, folder or glob in the format of the job's data; it needs no labels
    pub data: PathBuf,
    /// Copy these columns, such as ids, to the start of each row
    #[arg(
        long,
        visible_alias = "id",
        value_name = "COLUMN,...",
        value_delimiter = ','
    )]
    pub keep: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let trained = Trained::open(&args.model_dir)?;
    let mut stream = trained.batches(&args.data, false)?;
    let columns = trained.model.prediction_columns();
    if let Some(name) = args.keep.iter().find(|name| columns.contains(name)) {
        bail!("--keep {name} would give two columns of that name; rename it in the data");
    }
    let mut keep = args.keep.clone();
    if stream.is_of_pictures {
        keep.retain(|name| name != PATH_COLUMN);
        keep.insert(0, PATH_COLUMN.into());
    }
    stream.keep(&keep)?;
    out.write_all(&to_csv(&[keep], &[columns])?)?;
    let mut round = Round::read(&mut stream);
    loop {
        let score = |workspace: &mut Workspace, (batch, kept): &(Batch, Vec<_>)| {
            to_csv(kept, &trained.run(Model::predict, workspace, batch)?)
        };
        let (texts, next): (Result<Vec<_>>, _) = rayon::join(
            || {
                round
                    .batches
                    .par_iter()
                    .map_init(Workspace::default, score)
                    .collect()
            },
            || Round::read(&mut stream),
        );
        texts?.iter().try_for_each(|text| out.write_all(text))?;
        if let Some(ending) = round.ending {
            return ending;
        }
        round = next;
    }
}

#[derive(Default)]
struct Round {
    /// Each with its rows' kept cells.
    batches: Vec<(Batch, Vec<Vec<String>>)>,
    /// How the stream ended after them, if it did.
    ending: Option<Result<()>>,
}

impl Round {
    fn read(stream: &mut Stream) -> Self {
        let (mut round, mut rows, mut values) = (Self::default(), 0, 0);
        while round.ending.is_none()
            && ((rows < ROUND_ROWS && values < ROUND_VALUES)
                || round.batches.len() < rayon::current_num_threads())
        {
            match stream.next() {
                Some(Ok(batch)) => {
                    rows += batch.rows;
                    for input in &batch.inputs {
                        if let Input::Dense(numbers) = input {
                            values += numbers.len();
                        }
                    }
                    round.batches.push((batch, stream.take_kept()));
                }
                Some(Err(error)) => round.ending = Some(Err(error)),
                None => round.ending = Some(Ok(())),
            }
        }
        round
    }
}

/// Goes through memory, since the CSV writer's errors would hide a closed pipe.
fn to_csv(kept: &[Vec<String>], rows: &[Vec<String>]) -> Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for (index, row) in rows.iter().enumerate() {
        csv.write_record(kept.get(index).into_iter().flatten().chain(row))?;
    }
    Ok(csv.into_inner()?)
}
