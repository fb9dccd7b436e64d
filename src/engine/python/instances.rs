//! The instances of a request to a model with a `dataset`, of which the user's file makes rows.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::PythonEngine;
use super::supervisor::Kind;
use crate::data::{BadInstance, Batch, Items};
use crate::kernels::mix_name;

#[derive(Deserialize)]
struct Collated {
    /// The instance at which the user's function raised, and what.
    refused: Option<(usize, String)>,
}

impl PythonEngine {
    /// Whether the file has all the functions that a request needs.
    pub fn check_serves(&self) -> Result<()> {
        self.check_predicts()?;
        if self.job.has_dataset() && !self.supervisor.module.has_from_instance {
            bail!(
                "the Python file has no function from_instance(instance, args); define it, to make a row like those of dataset() from a request's JSON"
            );
        }
        Ok(())
    }

    /// Hands their batches to `take`, in order.
    pub fn each_batch(
        &self,
        instances: &[Value],
        take: &mut dyn FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        let (size, supervisor) = (self.job.train.batch_size as usize, &self.supervisor);
        for (instances, first) in instances.chunks(size).zip((0..).step_by(size)) {
            let seed = mix_name(self.job.seed, "instances");
            let request = json!({"op": "collate", "first": first, "seed": seed});
            let payload = serde_json::to_vec(instances)?;
            let (Collated { refused }, pickled) = supervisor.with_child(|child| {
                let socket = &child.compute.lock().socket;
                supervisor.call(child, socket, Kind::Load, &request, &payload)
            })?;
            if let Some((index, problem)) = refused {
                bail!(BadInstance(index, problem));
            }
            take(Batch {
                rows: instances.len(),
                items: Some(Items {
                    indices: (first..).take(instances.len()).collect(),
                    pickled: pickled.into(),
                }),
                ..Batch::default()
            })?;
        }
        Ok(())
    }
}
