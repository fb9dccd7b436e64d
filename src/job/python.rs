//! The keys of a job whose model is a Python file. See `docs/pytorch-reference.md`.

use anyhow::{Result, bail, ensure};

use super::model::check_size;
use super::{DataSpec, Job, OptimizerKind, Precision, first_repeat};

/// Those of `model`.
pub(super) const KEYS: &[&str] = &[
    "python",
    "args",
    "device",
    "threads",
    "loaders",
    "deterministic",
    "embeddings",
    "shared_tables",
    "heads",
];
const MAX_THREADS: usize = 1024;
const MAX_LOADERS: usize = 64;

impl Job {
    pub fn is_python(&self) -> bool {
        self.model.python.is_some()
    }

    /// Its rows are the items of the Python file's `dataset`.
    pub fn has_dataset(&self) -> bool {
        self.is_python() && !self.has_data()
    }

    pub fn cure_for_no_eval_rows(&self) -> &'static str {
        match self.has_dataset() {
            true => r#"return some from dataset("eval")"#,
            false => "set data.eval or data.holdout",
        }
    }

    pub fn loaders(&self) -> usize {
        self.model.loaders.unwrap_or(1)
    }

    /// Whether PyTorch must give the same bits on every worker.
    pub fn is_deterministic(&self) -> bool {
        self.train.is_sync() && self.model.deterministic != Some(false)
    }

    /// A job that states its lanes is to give the same bits on any cluster, so its threads cannot
    /// follow the first worker's cores.
    pub fn fix_threads_with_lanes(&mut self) {
        if self.is_python() && self.train.batches_per_step.is_some() {
            self.model.threads.get_or_insert(1);
        }
    }

    pub(super) fn validate_python(&self) -> Result<()> {
        let model = &self.model;
        let Some(file) = &model.python else {
            return Ok(());
        };
        ensure!(
            file.ends_with(".py"),
            "model.python is {file:?}; name a file that ends in .py. The interpreter is --python"
        );
        if let Some(device) = &model.device {
            let number = device.strip_prefix("cuda:").map(str::parse::<u8>);
            ensure!(
                matches!(&**device, "auto" | "cpu" | "cuda") || matches!(number, Some(Ok(_))),
                "model.device is {device:?}; use auto, cpu, cuda or cuda:N"
            );
        }
        ensure!(
            self.train.precision == Precision::F32,
            "train.precision applies to built-in layers; remove it, and use torch.autocast in the loss of {file}"
        );
        check_size("model.threads", model.threads.unwrap_or(1), MAX_THREADS)?;
        check_size("model.loaders", self.loaders(), MAX_LOADERS)?;
        self.validate_local_optimizer()?;
        match &self.data {
            Some(data) => self.validate_batch(data),
            None if !model.embeddings.is_empty() || !model.shared_tables.is_empty() => bail!(
                "model.embeddings and model.shared_tables name features, but the job has none; add data and features, or use nn.Embedding"
            ),
            None if !model.heads.is_empty() => {
                bail!("model.heads needs data.label; remove it, and define metrics in {file}")
            }
            None => Ok(()),
        }
    }

    fn validate_batch(&self, data: &DataSpec) -> Result<()> {
        let model = &self.model;
        ensure!(
            model.loaders.is_none(),
            "model.loaders applies to a dataset in Python, but the job has data; remove it"
        );
        ensure!(
            !model.args.contains_key("features"),
            "model.args has \"features\", which gradwell fills in with their sizes; rename it"
        );
        ensure!(
            model.heads.len() <= data.labels().count()
                && (model.heads.iter()).all(|head| head.input.is_none() && head.target.is_none()),
            "the heads of a Python model read the columns of predict in turn; give at most one for each label, without input or target"
        );
        let mut keys = Vec::from_iter(data.label.iter().map(|_| "label".to_owned()));
        keys.extend(data.weight.iter().map(|_| "weight".into()));
        keys.extend(data.extra_labels.iter().map(|label| label.column.clone()));
        for feature in &self.features {
            let name = &feature.name;
            keys.extend([name.clone(), format!("{name}_mask")]);
            keys.extend(feature.weights.iter().map(|_| format!("{name}_weights")));
        }
        if let Some(key) = first_repeat(&keys) {
            bail!(
                "a batch would have two entries called {key:?}; rename the feature, and say what it reads with \"column\""
            );
        }
        Ok(())
    }

    /// Local steps run in `torch.optim`.
    fn validate_local_optimizer(&self) -> Result<()> {
        let Some(local) = self.local_optimizer() else {
            return Ok(());
        };
        for section in std::iter::once(&local).chain(&local.groups) {
            let kind = section.kind.or(local.kind);
            ensure!(
                kind != Some(OptimizerKind::Ftrl)
                    && section.l1.is_none()
                    && (kind != Some(OptimizerKind::Adamw) || section.l2.is_none()),
                "the local steps of a Python model run in torch.optim, which has no ftrl, no l1, and no l2 beside adamw; give train.local_optimizer without them"
            );
            ensure!(
                kind != Some(OptimizerKind::Rmsprop)
                    || section.initial_accumulator.is_none_or(|start| start == 0.0),
                "the local steps of a Python model run in torch.optim, whose rmsprop starts at 0; give train.local_optimizer without initial_accumulator"
            );
        }
        Ok(())
    }
}
