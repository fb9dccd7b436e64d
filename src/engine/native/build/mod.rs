//! From a job's layers and a schema to a graph: names, shapes and weights.

mod layers;
mod spatial;
mod weights;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Graph, Node, Op, preset};
use crate::data::{InputKind, Schema};
use crate::job::{FreezeSpec, HeadSpec, Job, LayerSpec, MAX_LAYER_WIDTH, Preset, saturating_len};
use crate::model::{Head, head_specs, unknown_name};

/// The most values that all layers together may hold for one batch: 8 GiB of them.
const MAX_BATCH_VALUES: usize = 1 << 31;

impl Graph {
    pub fn build(job: &Job, schema: &Schema) -> Result<Self> {
        let (spec, freeze) = (&job.model, &job.freeze);
        let mut heads = head_specs(spec, schema);
        let layers = match spec.chosen_preset() {
            Some(preset) => preset::expand(preset, spec, schema, &mut heads)?,
            None => spec.layers.clone(),
        };
        let mut builder = Builder {
            seed: job.seed,
            freeze,
            is_freezing: false,
            schema,
            dense_len: 0,
            graph: Graph::default(),
        };
        builder.graph.has_torch_names =
            matches!(spec.preset, Some(Preset::Resnet18 | Preset::MobilenetV2));
        let first_trained = weights::first_trained(freeze, &layers)?;
        for (index, layer) in layers.iter().enumerate() {
            builder.is_freezing = index < first_trained;
            let added = builder.layer(layer);
            added.with_context(|| format!("model layer {:?}", layer.name))?;
        }
        let last = builder.graph.nodes.len() - 1;
        let names = Vec::from_iter(builder.graph.description.names());
        freeze
            .variables
            .check_each_matches("freeze.variables", &names)?;
        builder.sort_variables();
        for (index, head) in heads.iter().enumerate() {
            builder.head(head, last).context(match spec.heads.len() {
                0 => "the model's head".to_string(),
                _ => format!("model.heads[{index}]"),
            })?;
        }
        for name in &spec.watch {
            let node = builder.node_named(name).context("model.watch")?;
            builder.graph.watch.push(node);
        }
        let mut graph = builder.graph;
        Head::set_class_weights(&mut graph.description.heads, &spec.class_weights)?;
        graph.mark_fused();
        graph.check(job.train.batch_size as usize)?;
        Ok(graph)
    }

    fn check(&self, rows: usize) -> Result<()> {
        for (index, (node, readers)) in self.nodes.iter().zip(self.readers()).enumerate() {
            ensure!(
                readers > 0 || self.watch.contains(&index),
                "model layer {:?} feeds no layer and no head; use it as an input, or remove it",
                node.name
            );
        }
        ensure!(
            self.outputs.iter().any(|&at| self.nodes[at].requires_grad),
            "the freeze section leaves no weights to train; freeze fewer"
        );
        let per_row: usize = self.nodes.iter().map(Node::width).sum();
        ensure!(
            rows.saturating_mul(per_row) <= MAX_BATCH_VALUES,
            "train.batch_size is {rows} and the layers hold {per_row} values for each row, more than \
             {MAX_BATCH_VALUES} in all; use a smaller batch or narrower layers"
        );
        Ok(())
    }
}

struct Builder<'a> {
    seed: u64,
    freeze: &'a FreezeSpec,
    /// The layer being built lies before `freeze.before`.
    is_freezing: bool,
    schema: &'a Schema,
    /// The weights of all variables so far.
    dense_len: usize,
    graph: Graph,
}

impl Builder<'_> {
    fn head(&mut self, spec: &HeadSpec, last: usize) -> Result<()> {
        let input = spec.input.as_ref();
        let index = input.map_or(Ok(last), |name| self.node_named(name))?;
        let node = &self.graph.nodes[index];
        ensure!(
            node.requires_grad || *self.freeze != FreezeSpec::default(),
            "no weights lead to {:?}, so there is nothing to train; add a dense layer",
            node.name
        );
        let head = Head::new(spec, &node.name, &node.shape, self.schema)?;
        self.graph.description.heads.push(head);
        self.graph.outputs.push(index);
        Ok(())
    }

    fn only_input(&mut self, layer: &LayerSpec) -> Result<usize> {
        match (layer.inputs.as_deref(), &self.schema.inputs[..]) {
            (Some([name]), _) => self.node_named(name),
            (Some(names), _) => bail!(
                "it has {} inputs but takes one; join several with a concat layer first",
                names.len()
            ),
            (None, _) if !self.graph.nodes.is_empty() => Ok(self.graph.nodes.len() - 1),
            (None, [feature]) => self.node_named(&feature.name),
            (None, _) => bail!("no layer comes before it; name a feature in its inputs"),
        }
    }

    /// The node of an earlier layer or else of a numeric feature, which gets one at its first use.
    fn node_named(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.graph.nodes.iter().rposition(|node| node.name == name) {
            return Ok(index);
        }
        let features = &self.schema.inputs;
        let Some(feature) = features.iter().position(|feature| feature.name == name) else {
            let nodes = self.graph.nodes.iter();
            let layers = nodes.filter(|node| !matches!(node.op, Op::Input(_)));
            let known = layers
                .map(|node| &*node.name)
                .chain(features.iter().map(|feature| &*feature.name));
            let role = "a feature or an earlier layer";
            bail!("it reads {}", unknown_name(name, role, known));
        };
        match &features[feature].kind {
            InputKind::Dense { shape } => {
                self.push(name, Op::Input(feature), vec![], shape.clone())
            }
            InputKind::Categorical { .. } => {
                bail!(
                    "the feature {name:?} is categorical; pass it through an embedding or one_hot layer first"
                )
            }
        }
    }

    /// The place and size of the one categorical feature that `layer` reads.
    fn categorical(&self, layer: &LayerSpec) -> Result<(usize, Option<u64>)> {
        let Some([name]) = layer.inputs.as_deref() else {
            bail!("its inputs must name exactly one categorical feature");
        };
        let features = self.schema.inputs.iter().enumerate();
        let known = features.filter_map(|(index, feature)| match feature.kind {
            InputKind::Categorical { size } => Some((feature.name.as_str(), (index, size))),
            InputKind::Dense { .. } => None,
        });
        let found = known.clone().find(|(known, _)| known == name);
        found.map(|(_, feature)| feature).ok_or_else(|| {
            let names = known.map(|(name, _)| name);
            anyhow!(
                "it reads {}",
                unknown_name(name, "a categorical feature", names)
            )
        })
    }

    fn push(&mut self, name: &str, op: Op, inputs: Vec<usize>, shape: Vec<usize>) -> Result<usize> {
        ensure!(
            (1..=MAX_LAYER_WIDTH).contains(&saturating_len(&shape)),
            "{name:?} has the shape {shape:?}, but a row may hold 1 to {MAX_LAYER_WIDTH} values; change its size"
        );
        let requires_grad = self.has_trained_weights(op)
            || inputs
                .iter()
                .any(|&input| self.graph.nodes[input].requires_grad);
        self.graph.nodes.push(Node {
            name: name.to_string(),
            op,
            inputs,
            shape,
            requires_grad,
            is_fused: false,
        });
        Ok(self.graph.nodes.len() - 1)
    }
}
