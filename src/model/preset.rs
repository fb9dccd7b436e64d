//! Presets, expanded into the layers that a user could have written.

use anyhow::{Result, bail, ensure};

use super::build::unknown_name;
use crate::data::{InputKind, InputSchema, Schema};
use crate::job::{Activation, InitSpec, LayerKind, LayerSpec, ModelSpec, Preset};

const DEFAULT_HIDDEN: [usize; 2] = [128, 64];
const DEFAULT_EMBEDDING_DIM: usize = 16;
/// A categorical feature with at most this many ids is one-hot, unless it is given a width.
const MAX_DEFAULT_ONE_HOT: u64 = 32;

/// The last of the layers has `outputs` values.
pub fn expand(
    preset: Preset,
    spec: &ModelSpec,
    schema: &Schema,
    outputs: usize,
) -> Result<Vec<LayerSpec>> {
    let mut stack = Stack {
        spec,
        outputs,
        prefix: "",
        layers: Vec::new(),
    };
    match preset {
        Preset::Linear => {
            let features = select("model.inputs", &spec.inputs, schema, |_| true)?;
            stack.linear(&features);
        }
        Preset::Mlp => {
            stack.mlp(&select("model.inputs", &spec.inputs, schema, |_| true)?)?;
        }
        Preset::WideAndDeep => {
            stack.prefix = "wide/";
            let wide = stack.linear(&select("model.wide", &spec.wide, schema, is_categorical)?);
            stack.prefix = "deep/";
            let deep = stack.mlp(&select("model.deep", &spec.deep, schema, |_| true)?)?;
            stack.prefix = "";
            stack.push("output", LayerKind::Add, vec![wide, deep], |_| ());
        }
    }
    Ok(stack.layers)
}

fn is_categorical(feature: &InputSchema) -> bool {
    matches!(feature.kind, InputKind::Categorical { .. })
}

/// The features that `key` names, or else those that suit.
fn select<'a>(
    key: &str,
    names: &Option<Vec<String>>,
    schema: &'a Schema,
    suits: fn(&InputSchema) -> bool,
) -> Result<Vec<&'a InputSchema>> {
    let Some(names) = names else {
        let features: Vec<_> = schema
            .inputs
            .iter()
            .filter(|feature| suits(feature))
            .collect();
        ensure!(
            !schema.inputs.is_empty(),
            "the model has no features to read; give the job data and features, or write model.layers"
        );
        ensure!(
            !features.is_empty(),
            "{key} is left out and no feature is categorical; list its features, or use the preset \"mlp\""
        );
        return Ok(features);
    };
    ensure!(
        !names.is_empty(),
        "{key} is empty; name at least one feature, or leave it out"
    );
    let mut features = Vec::new();
    for (index, name) in names.iter().enumerate() {
        ensure!(
            !names[..index].contains(name),
            "{key} names {name:?} twice; remove one"
        );
        match schema.inputs.iter().find(|feature| feature.name == *name) {
            Some(feature) => features.push(feature),
            None => {
                let known = schema.inputs.iter().map(|feature| feature.name.as_str());
                bail!("{key} names {}", unknown_name(name, "a feature", known));
            }
        }
    }
    Ok(features)
}

/// Its methods add layers and return the name of the last.
struct Stack<'a> {
    spec: &'a ModelSpec,
    outputs: usize,
    prefix: &'static str,
    layers: Vec<LayerSpec>,
}

impl Stack<'_> {
    fn push(
        &mut self,
        name: &str,
        kind: LayerKind,
        inputs: Vec<String>,
        set: impl FnOnce(&mut LayerSpec),
    ) -> String {
        let name = format!("{}{name}", self.prefix);
        let mut layer = LayerSpec::new(&name, kind, inputs);
        set(&mut layer);
        self.layers.push(layer);
        name
    }

    /// A layer that reads one feature, and is named after it.
    fn encode(
        &mut self,
        role: &str,
        kind: LayerKind,
        feature: &InputSchema,
        set: impl FnOnce(&mut LayerSpec),
    ) -> String {
        self.push(
            &format!("{role}/{}", feature.name),
            kind,
            vec![feature.name.clone()],
            set,
        )
    }

    fn flat(&mut self, feature: &InputSchema) -> String {
        match &feature.kind {
            InputKind::Dense { shape } if shape.len() > 1 => {
                self.encode("flatten", LayerKind::Flatten, feature, |_| ())
            }
            _ => feature.name.clone(),
        }
    }

    fn concat(&mut self, mut parts: Vec<String>) -> String {
        match parts.len() {
            1 => parts.remove(0),
            _ => self.push("inputs", LayerKind::Concat, parts, |_| ()),
        }
    }

    /// The problem is convex, so every weight starts at zero.
    fn linear(&mut self, features: &[&InputSchema]) -> String {
        let outputs = self.outputs;
        let (mut terms, mut numbers) = (Vec::new(), Vec::new());
        for feature in features {
            if is_categorical(feature) {
                terms.push(
                    self.encode("embedding", LayerKind::Embedding, feature, |layer| {
                        layer.dim = Some(outputs);
                        layer.init = Some(InitSpec::Zeros);
                    }),
                );
            } else {
                numbers.push(self.flat(feature));
            }
        }
        if !numbers.is_empty() {
            let numbers = self.concat(numbers);
            terms.push(
                self.push("dense", LayerKind::Dense, vec![numbers], |layer| {
                    layer.units = Some(outputs);
                    layer.bias = Some(false);
                    layer.init = Some(InitSpec::Zeros);
                }),
            );
        }
        if self.spec.bias.unwrap_or(true) {
            terms.push(self.push("bias", LayerKind::Variable, vec![], |layer| {
                layer.shape = Some(vec![outputs]);
            }));
        }
        self.push("output", LayerKind::Add, terms, |_| ())
    }

    fn mlp(&mut self, features: &[&InputSchema]) -> Result<String> {
        let (spec, outputs) = (self.spec, self.outputs);
        let categorical = features.iter().filter(|feature| is_categorical(feature));
        let known = categorical.map(|feature| feature.name.as_str());
        if let Some(name) = spec
            .embeddings
            .keys()
            .find(|name| !known.clone().any(|k| k == *name))
        {
            let role = "a categorical feature that the hidden layers read";
            bail!("model.embeddings names {}", unknown_name(name, role, known));
        }
        let parts = features
            .iter()
            .map(|feature| self.vector(feature))
            .collect();
        let mut last = self.concat(parts);
        for (number, &units) in (1..).zip(spec.hidden.as_deref().unwrap_or(&DEFAULT_HIDDEN)) {
            last = self.push(
                &format!("hidden_{number}"),
                LayerKind::Dense,
                vec![last],
                |layer| {
                    layer.units = Some(units);
                    layer.activation = spec.activation.or(Some(Activation::Relu));
                },
            );
            if spec.dropout.is_some_and(|rate| rate > 0.0) {
                last = self.push(
                    &format!("dropout_{number}"),
                    LayerKind::Dropout,
                    vec![last],
                    |layer| {
                        layer.rate = spec.dropout;
                    },
                );
            }
        }
        Ok(self.push("output", LayerKind::Dense, vec![last], |layer| {
            layer.units = Some(outputs)
        }))
    }

    /// A feature as numbers that a dense layer can read.
    fn vector(&mut self, feature: &InputSchema) -> String {
        let InputKind::Categorical { size } = feature.kind else {
            return self.flat(feature);
        };
        let dim = self
            .spec
            .embeddings
            .get(&feature.name)
            .copied()
            .or(self.spec.embedding_dim);
        if dim.is_none() && size.is_some_and(|size| (1..=MAX_DEFAULT_ONE_HOT).contains(&size)) {
            return self.encode("one_hot", LayerKind::OneHot, feature, |_| ());
        }
        self.encode("embedding", LayerKind::Embedding, feature, |layer| {
            layer.dim = dim.or(Some(DEFAULT_EMBEDDING_DIM));
        })
    }
}
