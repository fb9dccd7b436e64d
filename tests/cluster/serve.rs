//! `gradwell serve`. `pytorch/serve.rs` has the Python models.

mod answers;
mod following;
mod limits;
mod security;

use serde_json::{Value, json};

use crate::harness::server::*;
use crate::harness::*;

const MODEL: &str = "--model_dir model";

/// The flags of a job that adds 1 to the prediction for id 0 in each of its steps, one an epoch.
fn step_counter(folder: &Folder) -> String {
    let flags = folder.counting_job(1);
    format!("{flags} --set checkpoint.keep=10")
}

fn train_to(folder: &Folder, step: u64) {
    let mut job = folder.gradwell(&step_counter(folder));
    job.set(&format!("train.epochs={step}")).exits(0);
}

/// Of [`step_counter`] at step 3.
fn small_server(folder: &Folder, words: &str) -> Server {
    train_to(folder, 3);
    Server::ready(folder, &format!("{MODEL} {words}"))
}

/// The step that the server names, after checking that its weights are those of that step.
#[track_caller]
fn served_step(client: &mut Client) -> u64 {
    // The job's batches have one row, so each of these is computed by itself.
    let answer = client.predict(json!(vec![json!({"id": 0}); 20]));
    let predictions = answer.predictions();
    let expected = json!({"prediction": answer.step() as f64});
    assert_eq!(predictions, vec![expected; 20]);
    answer.step()
}
