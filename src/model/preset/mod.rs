//! Presets, expanded into the layers that a user could have written.

mod images;
mod recommenders;

use anyhow::{Result, bail, ensure};

use super::build::unknown_name;
use super::head::outputs_for;
use crate::data::{InputKind, InputSchema, Schema};
use crate::job::{Activation, HeadSpec, InitSpec, LayerKind, LayerSpec, ModelSpec, Preset};

const DEFAULT_HIDDEN: [usize; 2] = [128, 64];
const DEFAULT_EMBEDDING_DIM: usize = 16;
/// A categorical feature with at most this many ids is one-hot, unless it is given a width.
const MAX_DEFAULT_ONE_HOT: u64 = 32;

/// Points the heads at their outputs. Each label has its own, and all share the layers before.
pub fn expand(
    preset: Preset,
    spec: &ModelSpec,
    schema: &Schema,
    heads: &mut [HeadSpec],
) -> Result<Vec<LayerSpec>> {
    check_tables(spec, schema)?;
    let mut labels: Vec<(Option<String>, usize)> = Vec::new();
    for head in heads.iter() {
        if labels.is_empty()
            || (head.input.is_none() && labels.iter().all(|(label, _)| *label != head.label))
        {
            labels.push((head.label.clone(), outputs_for(head, schema)?));
        }
    }
    let (outputs, features) = (
        labels.iter().map(|(_, outputs)| outputs).sum(),
        select("model.inputs", &spec.inputs, schema, |_| true)?,
    );
    let mut stack = Stack {
        spec,
        outputs,
        prefix: "",
        layers: Vec::new(),
    };
    let output = match preset {
        Preset::Linear => stack.linear(&features),
        Preset::Mlp => stack.mlp(&features)?,
        Preset::Fm | Preset::Deepfm => stack.fm(&features, preset == Preset::Deepfm)?,
        Preset::Dcn => stack.dcn(&features)?,
        Preset::Dlrm => stack.dlrm(&features)?,
        Preset::Cnn => stack.cnn(images::only(&features)?),
        Preset::Resnet18 => stack.resnet18(images::only(&features)?),
        Preset::MobilenetV2 => stack.mobilenet_v2(images::only(&features)?),
        Preset::WideAndDeep => {
            stack.prefix = "wide/";
            let wide = stack.linear(&select("model.wide", &spec.wide, schema, is_categorical)?);
            stack.prefix = "deep/";
            let deep = stack.mlp(&select("model.deep", &spec.deep, schema, |_| true)?)?;
            stack.prefix = "";
            stack.push("output", LayerKind::Add, vec![wide, deep], |_| ())
        }
    };
    let mut start = 0;
    for (index, (label, units)) in labels.iter().enumerate().filter(|_| labels.len() > 1) {
        let slice = stack.push(
            &format!("head_{index}"),
            LayerKind::Slice,
            vec![output.clone()],
            |layer| (layer.start, layer.units) = (Some(start), Some(*units)),
        );
        start += units;
        for head in heads.iter_mut().filter(|head| head.label == *label) {
            head.input.get_or_insert(slice.clone());
        }
    }
    Ok(stack.layers)
}

fn check_tables(spec: &ModelSpec, schema: &Schema) -> Result<()> {
    let known = schema
        .inputs
        .iter()
        .filter(|feature| is_categorical(feature))
        .map(|feature| feature.name.as_str());
    let sharing: Vec<_> = spec.shared_tables.values().flatten().collect();
    for (key, names) in [
        ("combiners", &Vec::from_iter(spec.combiners.keys())),
        ("shared_tables", &sharing),
    ] {
        for (index, name) in names.iter().enumerate() {
            ensure!(
                known.clone().any(|known| known == *name),
                "model.{key} names {}",
                unknown_name(name, "a categorical feature", known)
            );
            ensure!(
                !names[..index].contains(name),
                "model.{key} names {name:?} twice; remove one"
            );
        }
    }
    Ok(())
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

    fn shared_table(&self, feature: &InputSchema) -> Option<&String> {
        let found = self
            .spec
            .shared_tables
            .iter()
            .find(|(_, features)| features.contains(&feature.name));
        found.map(|(table, _)| table)
    }

    fn embedding(&mut self, feature: &InputSchema, dim: usize, init: Option<InitSpec>) -> String {
        let table = self
            .shared_table(feature)
            .map(|table| format!("{}embedding/{table}", self.prefix));
        let combiner = self.spec.combiners.get(&feature.name).copied();
        self.encode("embedding", LayerKind::Embedding, feature, |layer| {
            (layer.dim, layer.init, layer.table, layer.combiner) =
                (Some(dim), init, table, combiner);
        })
    }

    fn dense(
        &mut self,
        name: &str,
        input: String,
        units: usize,
        activation: Option<Activation>,
    ) -> String {
        self.push(name, LayerKind::Dense, vec![input], |layer| {
            (layer.units, layer.activation) = (Some(units), activation)
        })
    }

    fn dropout(&mut self, name: &str, input: String) -> String {
        match self.spec.dropout.filter(|&rate| rate > 0.0) {
            Some(rate) => self.push(name, LayerKind::Dropout, vec![input], |layer| {
                layer.rate = Some(rate)
            }),
            None => input,
        }
    }

    fn hidden(&mut self, mut last: String, default: &[usize]) -> String {
        let spec = self.spec;
        for (number, &units) in (1..).zip(spec.hidden.as_deref().unwrap_or(default)) {
            last = self.dense(
                &format!("hidden_{number}"),
                last,
                units,
                spec.activation.or(Some(Activation::Relu)),
            );
            last = self.dropout(&format!("dropout_{number}"), last);
        }
        last
    }

    fn output(&mut self, input: String) -> String {
        self.dense("output", input, self.outputs, None)
    }

    fn flat(&mut self, feature: &InputSchema) -> String {
        match &feature.kind {
            InputKind::Dense { shape } if shape.len() > 1 => {
                self.encode("flatten", LayerKind::Flatten, feature, |_| ())
            }
            _ => feature.name.clone(),
        }
    }

    fn concat(&mut self, name: &str, mut parts: Vec<String>) -> String {
        match parts.len() {
            1 => parts.remove(0),
            _ => self.push(name, LayerKind::Concat, parts, |_| ()),
        }
    }

    /// The problem is convex, so every weight starts at zero.
    fn linear(&mut self, features: &[&InputSchema]) -> String {
        let outputs = self.outputs;
        let (mut terms, mut numbers) = (Vec::new(), Vec::new());
        for feature in features {
            if is_categorical(feature) {
                terms.push(self.embedding(feature, outputs, Some(InitSpec::Zeros)));
            } else {
                numbers.push(self.flat(feature));
            }
        }
        if !numbers.is_empty() {
            let numbers = self.concat("inputs", numbers);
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
        let inputs = self.vectors(features, true)?;
        let last = self.hidden(inputs, &DEFAULT_HIDDEN);
        Ok(self.output(last))
    }

    /// All the features in one vector.
    fn vectors(&mut self, features: &[&InputSchema], allows_one_hot: bool) -> Result<String> {
        let spec = self.spec;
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
            .map(|feature| self.vector(feature, allows_one_hot))
            .collect();
        Ok(self.concat("inputs", parts))
    }

    /// A feature as numbers that a dense layer can read.
    fn vector(&mut self, feature: &InputSchema, allows_one_hot: bool) -> String {
        if !is_categorical(feature) {
            return self.flat(feature);
        }
        let dim = self
            .spec
            .embeddings
            .get(&feature.name)
            .copied()
            .or(self.spec.embedding_dim);
        let is_plain = self.shared_table(feature).is_none()
            && !self.spec.combiners.contains_key(&feature.name);
        if allows_one_hot
            && is_plain
            && dim.is_none()
            && feature
                .first_size
                .is_some_and(|size| (1..=MAX_DEFAULT_ONE_HOT).contains(&size))
        {
            return self.encode("one_hot", LayerKind::OneHot, feature, |_| ());
        }
        self.embedding(feature, dim.unwrap_or(DEFAULT_EMBEDDING_DIM), None)
    }
}
