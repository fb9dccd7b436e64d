//! Presets, expanded into the layers that a user could have written.

mod images;
mod recommenders;

use anyhow::{Result, bail, ensure};

use crate::data::{InputKind, InputSchema, Schema};
use crate::job::{Activation, HeadSpec, InitSpec, LayerKind, LayerSpec, ModelSpec, Preset};
use crate::model::{outputs_for, unknown_name};

const DEFAULT_HIDDEN: [usize; 2] = [128, 64];
const DEFAULT_EMBEDDING_DIM: usize = 16;
const DEFAULT_NUMBER_DIM: usize = 4;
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
    let features = select("model.inputs", &spec.inputs, schema, |_| true)?;
    let mut builder = PresetBuilder {
        spec,
        outputs: labels.iter().map(|(_, outputs)| outputs).sum(),
        prefix: String::new(),
        layers: Vec::new(),
    };
    let output = match preset {
        Preset::Linear => builder.linear(&features),
        Preset::Mlp => builder.mlp(&features)?,
        Preset::Fm | Preset::Deepfm => builder.fm(&features, preset == Preset::Deepfm)?,
        Preset::Dcn => builder.dcn(&features)?,
        Preset::Dlrm => builder.dlrm(&features)?,
        Preset::Cnn => builder.cnn(images::only_image(&features)?),
        Preset::Resnet18 => builder.resnet18(images::only_image(&features)?),
        Preset::MobilenetV2 => builder.mobilenet_v2(images::only_image(&features)?),
        Preset::WideAndDeep => builder.wide_and_deep(
            &select("model.wide", &spec.wide, schema, is_categorical)?,
            &select("model.deep", &spec.deep, schema, |_| true)?,
        )?,
    };
    let mut start = 0;
    for (index, (label, units)) in labels.iter().enumerate().filter(|_| labels.len() > 1) {
        let slice = builder.layer(&format!("head_{index}"), LayerKind::Slice, [output.clone()]);
        (slice.start, slice.units) = (Some(start), Some(*units));
        start += units;
        for head in heads.iter_mut().filter(|head| head.label == *label) {
            head.input.get_or_insert(slice.name.clone());
        }
    }
    Ok(builder.layers)
}

fn check_tables(spec: &ModelSpec, schema: &Schema) -> Result<()> {
    let known = categorical_names(schema.inputs.iter());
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

fn categorical_names<'a>(
    features: impl Iterator<Item = &'a InputSchema> + Clone,
) -> impl Iterator<Item = &'a str> + Clone {
    let categorical = features.filter(|feature| is_categorical(feature));
    categorical.map(|feature| feature.name.as_str())
}

/// The features that `key` names, or else those that suit.
fn select<'a>(
    key: &str,
    names: &Option<Vec<String>>,
    schema: &'a Schema,
    suits: fn(&InputSchema) -> bool,
) -> Result<Vec<&'a InputSchema>> {
    let Some(names) = names else {
        let features = Vec::from_iter(schema.inputs.iter().filter(|feature| suits(feature)));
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
struct PresetBuilder<'a> {
    spec: &'a ModelSpec,
    outputs: usize,
    prefix: String,
    layers: Vec<LayerSpec>,
}

impl PresetBuilder<'_> {
    /// Adds a layer whose keys are yet to be set.
    fn layer(
        &mut self,
        name: &str,
        kind: LayerKind,
        inputs: impl Into<Vec<String>>,
    ) -> &mut LayerSpec {
        let name = format!("{}{name}", self.prefix);
        self.layers
            .push_mut(LayerSpec::new(name, kind, inputs.into()))
    }

    fn plain(&mut self, name: &str, kind: LayerKind, inputs: impl Into<Vec<String>>) -> String {
        self.layer(name, kind, inputs).name.clone()
    }

    fn shared_table(&self, feature: &InputSchema) -> Option<&String> {
        let mut tables = self.spec.shared_tables.iter();
        tables.find_map(|(table, features)| features.contains(&feature.name).then_some(table))
    }

    fn embedding(&mut self, feature: &InputSchema, dim: usize, init: Option<InitSpec>) -> String {
        let (name, shared) = (feature.name.clone(), self.shared_table(feature));
        let table = shared.map(|table| format!("{}embedding/{table}", self.prefix));
        let combiner = self.spec.combiners.get(&name).copied();
        let layer = self.layer(&format!("embedding/{name}"), LayerKind::Embedding, [name]);
        (layer.dim, layer.init, layer.table, layer.combiner) = (Some(dim), init, table, combiner);
        layer.name.clone()
    }

    fn dense(
        &mut self,
        name: &str,
        input: String,
        units: usize,
        activation: Option<Activation>,
    ) -> String {
        let layer = self.layer(name, LayerKind::Dense, [input]);
        (layer.units, layer.activation) = (Some(units), activation);
        layer.name.clone()
    }

    /// A dense layer without a bias or an activation.
    fn projection(&mut self, name: &str, input: String, units: usize, init: InitSpec) -> String {
        let layer = self.layer(name, LayerKind::Dense, [input]);
        (layer.units, layer.bias, layer.init) = (Some(units), Some(false), Some(init));
        layer.name.clone()
    }

    fn dropout(&mut self, name: &str, input: String) -> String {
        let Some(rate) = self.spec.dropout.filter(|&rate| rate > 0.0) else {
            return input;
        };
        let layer = self.layer(name, LayerKind::Dropout, [input]);
        layer.rate = Some(rate);
        layer.name.clone()
    }

    fn hidden(&mut self, mut last: String, default: &[usize]) -> String {
        let spec = self.spec;
        let activation = spec.activation.or(Some(Activation::Relu));
        for (number, &units) in (1..).zip(spec.hidden.as_deref().unwrap_or(default)) {
            last = self.dense(&format!("hidden_{number}"), last, units, activation);
            last = self.dropout(&format!("dropout_{number}"), last);
        }
        last
    }

    fn output(&mut self, input: String) -> String {
        self.dense("output", input, self.outputs, None)
    }

    fn flat(&mut self, feature: &InputSchema) -> String {
        let name = feature.name.clone();
        match &feature.kind {
            InputKind::Dense { shape } if shape.len() > 1 => {
                self.plain(&format!("flatten/{name}"), LayerKind::Flatten, [name])
            }
            _ => name,
        }
    }

    fn concat(&mut self, name: &str, mut parts: Vec<String>) -> String {
        match parts.len() {
            1 => parts.remove(0),
            _ => self.plain(name, LayerKind::Concat, parts),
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
            terms.push(self.projection("dense", numbers, outputs, InitSpec::Zeros));
        }
        if self.spec.bias.unwrap_or(true) {
            let bias = self.layer("bias", LayerKind::Variable, []);
            bias.shape = Some(vec![outputs]);
            terms.push(bias.name.clone());
        }
        self.plain("output", LayerKind::Add, terms)
    }

    fn mlp(&mut self, features: &[&InputSchema]) -> Result<String> {
        let inputs = self.vectors(features, true)?;
        let last = self.hidden(inputs, &DEFAULT_HIDDEN);
        Ok(self.output(last))
    }

    /// The members share the linear half and the network's inputs.
    fn wide_and_deep(&mut self, wide: &[&InputSchema], deep: &[&InputSchema]) -> Result<String> {
        self.prefix = "wide/".into();
        let wide = self.linear(wide);
        self.prefix = "deep/".into();
        let inputs = self.vectors(deep, true)?;
        let member = |builder: &mut Self, prefix: String, name: &str| {
            builder.prefix = prefix;
            let last = builder.hidden(inputs.clone(), &DEFAULT_HIDDEN);
            let deep = builder.output(last);
            builder.prefix.clear();
            builder.plain(name, LayerKind::Add, [wide.clone(), deep])
        };
        Ok(match self.spec.members {
            None | Some(1) => member(self, "deep/".into(), "output"),
            Some(count) => {
                let names = (1..=count).map(|number| format!("member_{number}"));
                let members =
                    Vec::from_iter(names.map(|name| member(self, format!("deep/{name}/"), &name)));
                self.plain("output", LayerKind::Ensemble, members)
            }
        })
    }

    /// All the features in one vector.
    fn vectors(&mut self, features: &[&InputSchema], allows_one_hot: bool) -> Result<String> {
        let known = categorical_names(features.iter().copied());
        let mut named = self.spec.embeddings.keys();
        if let Some(name) = named.find(|name| !known.clone().any(|known| known == *name)) {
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
        let (spec, name) = (self.spec, feature.name.clone());
        if feature.is_piecewise {
            let dim = spec.number_dim.unwrap_or(DEFAULT_NUMBER_DIM);
            let init = InitSpec::Normal((dim as f32).sqrt().recip());
            return self.projection(&format!("number/{name}"), name, dim, init);
        }
        if !is_categorical(feature) {
            return self.flat(feature);
        }
        let dim = spec.embeddings.get(&name).copied().or(spec.embedding_dim);
        let is_plain = self.shared_table(feature).is_none() && !spec.combiners.contains_key(&name);
        let is_small = matches!(feature.first_size, Some(1..=MAX_DEFAULT_ONE_HOT));
        if allows_one_hot && is_plain && dim.is_none() && is_small {
            return self.plain(&format!("one_hot/{name}"), LayerKind::OneHot, [name]);
        }
        self.embedding(feature, dim.unwrap_or(DEFAULT_EMBEDDING_DIM), None)
    }
}
