//! Which of yesterday's ids and channels each of today's stands for.

use std::ops::Range;

use super::Design;
use crate::data::InputKind;
use crate::job::{FeatureSpec, FeatureType};
use crate::model::{Linear, Node, Op};

/// The id of every value that a vocabulary lacks.
pub const UNKNOWN_ID: u64 = 0;

/// For each of today's channels, yesterday's. `None`: its input is new.
pub type ChannelMap = Vec<Option<usize>>;

fn feature<'a>(design: &'a Design, name: &str) -> Option<(&'a FeatureSpec, u64)> {
    let spec = design
        .job
        .features
        .iter()
        .find(|feature| feature.name == name)?;
    match design
        .schema
        .inputs
        .iter()
        .find(|input| input.name == name)?
        .kind
    {
        InputKind::Categorical { size } => Some((spec, size.unwrap_or(u64::MAX))),
        InputKind::Dense { .. } => None,
    }
}

/// How a feature's ids have changed their meaning, if they have.
fn conflict(old: &Design, new: &Design, name: &str) -> Option<String> {
    let ((was, old_size), (is, size)) = (feature(old, name)?, feature(new, name)?);
    let key = match is.kind {
        kind if kind != was.kind => "type",
        FeatureType::Vocabulary => {
            if new.vocabulary(name).starts_with(old.vocabulary(name)) {
                return None;
            }
            "order of values"
        }
        FeatureType::Identity => return None,
        _ if (&is.boundaries, is.log) != (&was.boundaries, was.log) => "boundaries",
        _ if is.of != was.of => "parts",
        _ if size != old_size => "size",
        _ => {
            return is
                .of
                .iter()
                .flatten()
                .find_map(|part| conflict(old, new, part));
        }
    };
    Some(format!("the feature {name:?} has changed its {key}"))
}

/// The names of the features that read a table.
fn readers(design: &Design, table: usize) -> impl Iterator<Item = &str> {
    design
        .graph
        .nodes
        .iter()
        .filter_map(move |node| match node.op {
            Op::Embedding {
                feature,
                table: read,
                ..
            } if read == table => Some(design.schema.inputs[feature].name.as_str()),
            _ => None,
        })
}

/// The ids that vocabularies have gained in one of today's tables, or why its rows do not carry over.
pub fn new_ids(old: &Design, new: &Design, table: usize) -> Result<Range<u64>, String> {
    if let Some(conflict) = readers(new, table).find_map(|name| conflict(old, new, name)) {
        return Err(conflict);
    }
    let size = |design| {
        let features = readers(new, table).filter_map(|name| feature(design, name));
        features
            .filter(|(spec, _)| spec.kind == FeatureType::Vocabulary)
            .map(|(_, size)| size)
            .max()
    };
    Ok(size(old)
        .zip(size(new))
        .map_or(0..0, |(start, end)| start..end))
}

/// The input of the dense layer that has this kernel.
fn kernel_input<'a>(design: &'a Design, name: &str) -> Option<&'a Node> {
    let graph = &design.graph;
    graph.nodes.iter().find_map(|node| match node.op {
        Op::Linear {
            kind: Linear::Dense,
            kernel,
            ..
        } if graph.layout.variables[kernel].name == name => Some(&graph.nodes[node.inputs[0]]),
        _ => None,
    })
}

/// The layers whose channels lie side by side in this one's.
fn sources<'a>(design: &'a Design, node: &'a Node) -> Vec<&'a Node> {
    let inputs = node.inputs.iter().map(|&input| &design.graph.nodes[input]);
    match node.op {
        Op::Concat | Op::Activation(_) | Op::Dropout { .. } => {
            inputs.flat_map(|input| sources(design, input)).collect()
        }
        _ => vec![node],
    }
}

/// The map for the rows of a dense layer's kernel. `None` for any other variable, and where no
/// input has kept its name.
pub fn kernel_rows(old: &Design, new: &Design, name: &str) -> Result<Option<ChannelMap>, String> {
    let Some((was, is)) = kernel_input(old, name).zip(kernel_input(new, name)) else {
        return Ok(None);
    };
    let (mut unclaimed, mut start) = (Vec::new(), 0);
    for node in sources(old, was) {
        unclaimed.push((node, start));
        start += node.channels();
    }
    let mut map = ChannelMap::new();
    for node in sources(new, is) {
        let found = unclaimed.iter().position(|(old, _)| old.name == node.name);
        let Some((before, start)) = found.map(|at| unclaimed.remove(at)) else {
            map.extend(vec![None; node.channels()]);
            continue;
        };
        let mut gained = None;
        if let Op::OneHot { feature: number } = node.op {
            let name = &new.schema.inputs[number].name;
            conflict(old, new, name).map_or(Ok(()), Err)?;
            let is_vocabulary =
                feature(new, name).is_some_and(|(spec, _)| spec.kind == FeatureType::Vocabulary);
            gained = is_vocabulary.then_some(start + UNKNOWN_ID as usize);
        } else if node.channels() != before.channels() {
            return Err(format!(
                "its input {:?} had {} channels and has {}",
                node.name,
                before.channels(),
                node.channels()
            ));
        }
        map.extend((0..node.channels()).map(|channel| {
            (channel < before.channels())
                .then_some(start + channel)
                .or(gained)
        }));
    }
    Ok(map.iter().any(Option::is_some).then_some(map))
}
