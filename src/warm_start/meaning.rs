//! Whether the inputs and the head of a weight still mean what they did in the source.
//!
//! Each function gives the first change, with its key.

use std::collections::BTreeSet;

use super::JobModel;
use super::channels::{dense_kernel_input, sources};
use crate::engine::native::{Node, Op};
use crate::job::{DataSpec, Difference, FeatureSpec, FeatureType};
use crate::model::Head;

fn changed(key: String, is: impl ToString, was: impl ToString) -> Option<Difference> {
    let (ours, theirs) = (is.to_string(), was.to_string());
    (ours != theirs).then_some(Difference { key, ours, theirs })
}

/// Of any feature or label, since any weight of a Python model may meet it.
pub fn of_python(old: &JobModel, new: &JobModel) -> Option<Difference> {
    let (was, is) = (
        old.job.data.as_ref()?,
        new.job.data.as_ref().filter(|_| new.job.is_python())?,
    );
    let mut features = new.job.features.iter();
    let labels =
        |data: &DataSpec| format!("{:?}", Vec::from_iter(data.labels().map(|it| &it.column)));
    let classes =
        |model: &JobModel| format!("{:?}", (&model.schema.label, &model.schema.extra_labels));
    (features.find_map(|is| of_feature(old, new, old.feature(&is.name)?, is)))
        .or_else(|| changed("the label's column".into(), labels(is), labels(was)))
        .or_else(|| changed("the label".into(), classes(new), classes(old)))
}

/// Of the features that the named variable or table reads, with no other weight between.
pub fn of_inputs(old: &JobModel, new: &JobModel, name: &str) -> Option<Difference> {
    let (before, now) = (layers_with(old, name), layers_with(new, name));
    let features = |model, layers: &[&Node]| {
        BTreeSet::from_iter(layers.iter().flat_map(|layer| features_of(model, layer)))
    };
    let (were, are) = (features(old, &before), features(new, &now));
    let in_both = |model: &JobModel, at: &usize| {
        let name = &model.job.features[*at].name;
        old.feature(name).zip(new.feature(name))
    };
    let mut kept = are.iter().filter_map(|at| in_both(new, at));
    kept.find_map(|(was, is)| of_feature(old, new, was, is))
        .or_else(|| {
            // A table is then all that ties a feature to the one that it replaces.
            let [was, is] = [(old, &were), (new, &are)].map(|(model, places)| {
                Vec::from_iter(places.iter().map(|&at| &model.job.features[at]))
            });
            let is_replaced = new.layout.table_named(name).is_some()
                && !is
                    .iter()
                    .any(|is| was.iter().any(|was| was.name == is.name));
            let mut pairs = was.iter().zip(&is).filter(|_| is_replaced);
            pairs.find_map(|(was, is)| of_feature(old, new, was, is))
        })
        .or_else(|| {
            let mut pairs = before.iter().zip(&now);
            pairs.find_map(|(was, is)| of_layer(old, new, name, was, is))
        })
}

fn of_feature(
    old: &JobModel,
    new: &JobModel,
    was: &FeatureSpec,
    is: &FeatureSpec,
) -> Option<Difference> {
    let key = |key| format!("features.{}.{key}", is.name);
    is.change_of_meaning(was).or_else(|| match is.kind {
        // Their statistics are inherited by name.
        FeatureType::Numeric | FeatureType::Vocabulary
            if is.name != was.name && is.standardize != Some(false) =>
        {
            changed(key("name"), &is.name, &was.name)
        }
        FeatureType::Vocabulary => {
            let values = new.vocabulary(&is.name);
            let mut before = old.vocabulary(&was.name).iter().enumerate();
            before.find_map(|(at, value)| {
                let now = values.get(at).map(|now| format!("{now:?}"));
                let key = format!("{}[{at}]", key("values"));
                changed(key, now.unwrap_or("left out".into()), format!("{value:?}"))
            })
        }
        _ => (is.of.iter().flatten())
            .find_map(|part| of_feature(old, new, old.feature(part)?, new.feature(part)?)),
    })
}

/// How a layer combines a list, and which features lie side by side in its input.
fn of_layer(
    old: &JobModel,
    new: &JobModel,
    name: &str,
    was: &Node,
    is: &Node,
) -> Option<Difference> {
    if let (Op::Embedding(before), Op::Embedding(now)) = (was.op, is.op) {
        let is_same_list = was.name == is.name && new.schema.inputs[now.feature].is_list;
        let [now, before] = [now, before].map(|layer| serde_json::json!(layer.combiner));
        return changed(format!("the combiner of {}", is.name), now, before)
            .filter(|_| is_same_list);
    }
    let [were, are] = [(old, was), (new, is)].map(|(model, layer)| {
        let inputs = layer.inputs.iter().map(|&at| &model.graph.nodes[at]);
        Vec::from_iter(inputs.flat_map(|input| sources(model, input)))
    });
    // A dense layer finds its inputs by name, if it can. All else takes them by position.
    let has_kept_a_name = are
        .iter()
        .any(|is| were.iter().any(|was| was.name == is.name));
    if has_kept_a_name && dense_kernel_input(new, name).is_some() {
        return None;
    }
    were.iter().zip(&are).find_map(|(was, is)| {
        let was = &old.job.features[feature_at(was)?];
        let is = &new.job.features[feature_at(is)?];
        let key = format!("an input of {name}");
        of_feature(old, new, was, is).and(changed(key, &is.name, &was.name))
    })
}

/// The layers that use a variable or table. A bias meets no input.
fn layers_with<'a>(model: &'a JobModel, name: &str) -> Vec<&'a Node> {
    let variable = model.layout.variable_named(name);
    let uses_it = |node: &&Node| match node.op {
        Op::Embedding(layer) => model.layout.table_named(name) == Some(layer.table),
        Op::Linear(linear) => variable == Some(linear.kernel),
        op => variable.is_some_and(|variable| op.variables().contains(&variable)),
    };
    model.graph.nodes.iter().filter(uses_it).collect()
}

fn feature_at(node: &Node) -> Option<usize> {
    match node.op {
        Op::Input(feature) | Op::OneHot(feature) => Some(feature),
        Op::Embedding(layer) => Some(layer.feature),
        _ => None,
    }
}

/// The features that reach a layer through layers without weights.
fn features_of(model: &JobModel, layer: &Node) -> Vec<usize> {
    let mut features = Vec::from_iter(feature_at(layer));
    // Each node comes after its inputs, so taking the last first visits each once.
    let mut waiting = BTreeSet::from_iter(layer.inputs.iter().copied());
    while let Some(node) = waiting.pop_last().map(|at| &model.graph.nodes[at]) {
        if !matches!(node.op, Op::Embedding(_)) && node.op.variables().is_empty() {
            features.extend(feature_at(node));
            waiting.extend(&node.inputs);
        }
    }
    features
}

/// Of the head whose outputs the named variable or table gives.
pub fn of_head(old: &JobModel, new: &JobModel, name: &str) -> Option<Difference> {
    let (before, at) = (old.head_number_of(name)?, new.head_number_of(name)?);
    let (was, is) = (&old.heads()[before], &new.heads()[at]);
    let key = |key| format!("model.heads[{at}].{key}");
    let label = DataSpec::label_key(is.label_index());
    // Folders and IDX files have no column for a label, so images may come with any.
    let column = |model: &JobModel, head: &Head| {
        let mut features = model.job.features.iter();
        let mut labels = model.job.data.as_ref()?.labels();
        let column = &labels.nth(head.label_index())?.column;
        let is_unnamed = column == "label" && features.any(|of| of.kind == FeatureType::Image);
        (!is_unnamed).then(|| format!("{column:?}"))
    };
    let classes = |head: &Head| format!("{:?}", head.classes().unwrap_or_default());
    (column(new, is).zip(column(old, was)))
        .and_then(|(is, was)| changed(format!("{label}.column"), is, was))
        .or_else(|| changed(format!("{label}.classes"), classes(is), classes(was)))
        .or_else(|| changed(key("log"), is.log, was.log))
        .or_else(|| changed(key("mean"), is.mean, was.mean))
        .or_else(|| changed(key("deviation"), is.deviation, was.deviation))
}
