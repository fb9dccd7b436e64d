//! From a job's layers and a schema to a graph: names, shapes, variables and their rules.

mod layers;
mod spatial;
mod weights;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::graph::{Graph, Node, Op};
use super::head::{self, Head};

use super::preset;
use crate::data::{InputKind, Schema};
use crate::job::{
    FreezeSpec, HeadSpec, Job, LayerSpec, MAX_LAYER_WIDTH, OptimizerSpec, Preset, WarmStartSpec,
    suggest,
};

const MAX_NAMES_LISTED: usize = 12;

/// A layer's operation, its inputs and its shape.
type Built = (Op, Vec<usize>, Vec<usize>);

pub fn graph(job: &Job, schema: &Schema) -> Result<Graph> {
    let Job {
        model: spec,
        optimizer,
        freeze,
        ..
    } = job;
    let mut heads = spec.heads.clone();
    if heads.is_empty() {
        let extra = schema
            .extra_labels
            .iter()
            .map(|(column, _)| Some(column.clone()));
        heads.extend([None].into_iter().chain(extra).map(|label| HeadSpec {
            label,
            ..HeadSpec::default()
        }));
    }
    let layers = match spec.chosen_preset() {
        Some(preset) => preset::expand(preset, spec, schema, &mut heads)?,
        None => spec.layers.clone(),
    };
    let mut builder = Builder {
        seed: job.seed,
        optimizer,
        freeze,
        warm_start: job.warm_start.as_ref(),
        is_freezing: false,
        schema,
        graph: Graph::default(),
    };
    builder.graph.has_torch_names =
        matches!(spec.preset, Some(Preset::Resnet18 | Preset::MobilenetV2));
    let first_trained = weights::first_trained(freeze, &layers)?;
    for (index, layer) in layers.iter().enumerate() {
        builder.is_freezing = index < first_trained;
        builder
            .layer(layer)
            .with_context(|| format!("model layer {:?}", layer.name))?;
    }
    let last = builder.graph.nodes.len() - 1;
    builder.arrange_variables()?;
    for (index, head) in heads.iter().enumerate() {
        builder
            .head(head, last)
            .with_context(|| match spec.heads.is_empty() {
                true => "the model's head".to_string(),
                false => format!("model.heads[{index}]"),
            })?;
    }
    for name in &spec.watch {
        let node = builder.values(name).context("model.watch")?;
        builder.graph.watch.push(node);
    }
    builder.graph.class_weights = head::class_weights(&spec.class_weights, &builder.graph.heads)?;
    check_all_used(&builder.graph)?;
    builder.graph.mark_pooled();
    let Graph { heads, nodes, .. } = &builder.graph;
    ensure!(
        heads.iter().any(|head| nodes[head.node].learns),
        "the freeze section leaves no weights to train; freeze fewer"
    );
    check_groups(&builder.graph, optimizer)?;
    Ok(builder.graph)
}

/// Says that `name` is not `role`, and what is.
pub fn unknown_name<'a>(name: &str, role: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    format!("{name:?}, which is not {role}; {}", suggest(name, &known))
}

fn list(names: &[&str]) -> String {
    let shown = names[..names.len().min(MAX_NAMES_LISTED)].join(", ");
    match names.len().saturating_sub(MAX_NAMES_LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn check_all_used(graph: &Graph) -> Result<()> {
    let mut used = vec![false; graph.nodes.len()];
    let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
    for &index in inputs
        .chain(graph.heads.iter().map(|head| &head.node))
        .chain(&graph.watch)
    {
        used[index] = true;
    }
    if let Some(index) = used.iter().position(|used| !used) {
        let name = &graph.nodes[index].name;
        bail!("model layer {name:?} feeds no layer and no head; use it as an input, or remove it");
    }
    Ok(())
}

fn check_groups(graph: &Graph, optimizer: &OptimizerSpec) -> Result<()> {
    let names: Vec<_> = graph.layout.names().collect();
    let mut left = names.clone();
    for (index, group) in optimizer.groups.iter().enumerate() {
        let pattern = group.variables.as_deref().unwrap_or_default();
        let key = format!("optimizer.groups[{index}].variables is {pattern:?}");
        ensure!(
            names.iter().any(|name| group.matches(name)),
            "{key}, which matches no variable; the model has {}",
            list(&names)
        );
        ensure!(
            left.iter().any(|name| group.matches(name)),
            "{key}, but earlier groups take every variable that it matches; move it before them"
        );
        left.retain(|name| !group.matches(name));
    }
    Ok(())
}

struct Builder<'a> {
    seed: u64,
    optimizer: &'a OptimizerSpec,
    freeze: &'a FreezeSpec,
    warm_start: Option<&'a WarmStartSpec>,
    /// The layer being built lies before `freeze.before`.
    is_freezing: bool,
    schema: &'a Schema,
    graph: Graph,
}

impl Builder<'_> {
    fn head(&mut self, spec: &HeadSpec, last: usize) -> Result<()> {
        let index = spec
            .input
            .as_ref()
            .map_or(Ok(last), |name| self.values(name))?;
        let node = &self.graph.nodes[index];
        ensure!(
            node.learns || *self.freeze != FreezeSpec::default(),
            "no weights lead to {:?}, so there is nothing to train; add a dense layer",
            node.name
        );
        self.graph
            .heads
            .push(Head::new(spec, index, node, self.schema)?);
        Ok(())
    }

    fn only_input(&mut self, layer: &LayerSpec) -> Result<usize> {
        match (layer.inputs.as_deref(), &self.schema.inputs[..]) {
            (Some([name]), _) => self.values(name),
            (Some(names), _) => bail!(
                "it has {} inputs but takes one; join several with a concat layer first",
                names.len()
            ),
            (None, _) if !self.graph.nodes.is_empty() => Ok(self.graph.nodes.len() - 1),
            (None, [feature]) => self.values(&feature.name),
            (None, _) => bail!("no layer comes before it; name a feature in its inputs"),
        }
    }

    /// The node of an earlier layer or else of a numeric feature, which gets one at its first use.
    fn values(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.graph.nodes.iter().rposition(|node| node.name == name) {
            return Ok(index);
        }
        let features = &self.schema.inputs;
        let Some(feature) = features.iter().position(|feature| feature.name == name) else {
            let layers = self
                .graph
                .nodes
                .iter()
                .filter(|node| !matches!(node.op, Op::Input { .. }));
            let known = layers
                .map(|node| &node.name)
                .chain(features.iter().map(|feature| &feature.name));
            let role = "a feature or an earlier layer";
            bail!(
                "it reads {}",
                unknown_name(name, role, known.map(String::as_str))
            );
        };
        match &features[feature].kind {
            InputKind::Dense { shape } => {
                self.push(name, Op::Input { feature }, vec![], shape.clone())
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
        let width = shape
            .iter()
            .fold(1usize, |width, &side| width.saturating_mul(side));
        ensure!(
            (1..=MAX_LAYER_WIDTH).contains(&width),
            "{name:?} has the shape {shape:?}, but a row may hold 1 to {MAX_LAYER_WIDTH} values; change its size"
        );
        let learns = self.has_trained_weights(op)
            || inputs.iter().any(|&input| self.graph.nodes[input].learns);
        self.graph.nodes.push(Node {
            name: name.to_string(),
            op,
            inputs,
            shape,
            learns,
            is_pooled: false,
        });
        Ok(self.graph.nodes.len() - 1)
    }
}
