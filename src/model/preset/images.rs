//! The presets that read one image or volume. The two named networks have timm's layer names.

use anyhow::{Result, bail};

use super::Stack;
use crate::data::{InputKind, InputSchema};
use crate::job::{Activation, InitSpec, LayerKind, LayerSpec, Padding, Sides};

const DEFAULT_FILTERS: [usize; 2] = [32, 64];
const DEFAULT_HIDDEN: [usize; 1] = [128];
/// MobileNetV2's stages after its first (Sandler et al. 2018): channels, blocks and first stride.
const MOBILE_STAGES: [(usize, usize, usize); 6] = [
    (24, 2, 2),
    (32, 3, 2),
    (64, 4, 2),
    (96, 3, 1),
    (160, 3, 2),
    (320, 1, 1),
];
const MOBILE_EXPANSION: usize = 6;

/// A layer's name, with the number of its sides and its channels.
#[derive(Clone)]
pub struct Map {
    name: String,
    rank: u32,
    channels: usize,
}

pub fn only(features: &[&InputSchema]) -> Result<Map> {
    match features {
        [
            InputSchema {
                name,
                kind: InputKind::Dense { shape },
                ..
            },
        ] if shape.len() > 1 => Ok(Map {
            name: name.clone(),
            rank: shape.len() as u32 - 1,
            channels: shape[shape.len() - 1],
        }),
        _ => bail!(
            "this preset reads one image; give the job one feature of type \"image\", or name it in model.inputs"
        ),
    }
}

fn slide(layer: &mut LayerSpec, size: usize, stride: usize) {
    (layer.size, layer.stride, layer.padding) = (
        Some(Sides::All(size)),
        Some(Sides::All(stride)),
        Some(Padding::Same),
    );
}

/// A convolution without a bias, and the normalisation after it.
struct Unit {
    /// `None`: depthwise.
    filters: Option<usize>,
    size: usize,
    stride: usize,
    activation: Activation,
}

fn unit(
    filters: impl Into<Option<usize>>,
    size: usize,
    stride: usize,
    activation: Activation,
) -> Unit {
    Unit {
        filters: filters.into(),
        size,
        stride,
        activation,
    }
}

impl Stack<'_> {
    pub(super) fn cnn(&mut self, image: Map) -> String {
        let (spec, mut last) = (self.spec, image.name);
        for (number, &filters) in (1..).zip(spec.filters.as_deref().unwrap_or(&DEFAULT_FILTERS)) {
            last = self.push(
                &format!("conv_{number}"),
                LayerKind::Conv,
                vec![last],
                |layer| {
                    slide(layer, 3, 1);
                    (layer.filters, layer.activation) =
                        (Some(filters), spec.activation.or(Some(Activation::Relu)));
                },
            );
            last = self.push(
                &format!("pool_{number}"),
                LayerKind::MaxPool,
                vec![last],
                |layer| layer.size = Some(Sides::All(2)),
            );
        }
        last = self.push("flatten", LayerKind::Flatten, vec![last], |_| ());
        last = self.hidden(last, &DEFAULT_HIDDEN);
        self.output(last)
    }

    fn unit(&mut self, block: &str, [conv, norm]: [&str; 2], input: &Map, unit: Unit) -> Map {
        let kind = unit
            .filters
            .map_or(LayerKind::DepthwiseConv, |_| LayerKind::Conv);
        let fan_out = unit.size.pow(input.rank) * unit.filters.unwrap_or(1);
        let conv = self.push(
            &format!("{block}{conv}"),
            kind,
            vec![input.name.clone()],
            |layer| {
                slide(layer, unit.size, unit.stride);
                (layer.filters, layer.bias) = (unit.filters, Some(false));
                layer.init = Some(InitSpec::Normal((2.0 / fan_out as f32).sqrt()));
            },
        );
        let name = self.push(
            &format!("{block}{norm}"),
            LayerKind::BatchNorm,
            vec![conv],
            |layer| layer.activation = Some(unit.activation),
        );
        Map {
            name,
            rank: input.rank,
            channels: unit.filters.unwrap_or(input.channels),
        }
    }

    fn residual(&mut self, block: &str, main: Map, shortcut: Map, activation: Activation) -> Map {
        let inputs = vec![main.name.clone(), shortcut.name];
        let name = self.push(&format!("{block}sum"), LayerKind::Add, inputs, |layer| {
            layer.activation = Some(activation)
        });
        Map { name, ..main }
    }

    fn classifier(&mut self, name: &str, input: Map) -> String {
        let pooled = self.push(
            "global_pool",
            LayerKind::GlobalAveragePool,
            vec![input.name],
            |_| (),
        );
        let last = self.dropout("dropout", pooled);
        self.dense(name, last, self.outputs, None)
    }

    /// He et al. 2016.
    pub(super) fn resnet18(&mut self, image: Map) -> String {
        use Activation::{Linear, Relu};
        let mut last = self.unit("", ["conv1", "bn1"], &image, unit(64, 7, 2, Relu));
        last.name = self.push("maxpool", LayerKind::MaxPool, vec![last.name], |layer| {
            slide(layer, 3, 2)
        });
        for (stage, channels) in (1..).zip([64, 128, 256, 512]) {
            for index in 0..2 {
                let (block, stride) = (
                    format!("layer{stage}.{index}."),
                    if last.channels == channels { 1 } else { 2 },
                );
                let main = self.unit(
                    &block,
                    ["conv1", "bn1"],
                    &last,
                    unit(channels, 3, stride, Relu),
                );
                let main = self.unit(
                    &block,
                    ["conv2", "bn2"],
                    &main,
                    unit(channels, 3, 1, Linear),
                );
                if stride > 1 {
                    last = self.unit(
                        &block,
                        ["downsample.0", "downsample.1"],
                        &last,
                        unit(channels, 1, stride, Linear),
                    );
                }
                last = self.residual(&block, main, last, Relu);
            }
        }
        self.classifier("fc", last)
    }

    pub(super) fn mobilenet_v2(&mut self, image: Map) -> String {
        use Activation::{Linear, Relu6};
        let mut last = self.unit("", ["conv_stem", "bn1"], &image, unit(32, 3, 2, Relu6));
        last = self.unit(
            "blocks.0.0.",
            ["conv_dw", "bn1"],
            &last,
            unit(None, 3, 1, Relu6),
        );
        last = self.unit(
            "blocks.0.0.",
            ["conv_pw", "bn2"],
            &last,
            unit(16, 1, 1, Linear),
        );
        for (stage, (channels, blocks, first_stride)) in (1..).zip(MOBILE_STAGES) {
            for index in 0..blocks {
                let (block, stride) = (
                    format!("blocks.{stage}.{index}."),
                    if index == 0 { first_stride } else { 1 },
                );
                let main = self.unit(
                    &block,
                    ["conv_pw", "bn1"],
                    &last,
                    unit(MOBILE_EXPANSION * last.channels, 1, 1, Relu6),
                );
                let main = self.unit(
                    &block,
                    ["conv_dw", "bn2"],
                    &main,
                    unit(None, 3, stride, Relu6),
                );
                let main = self.unit(
                    &block,
                    ["conv_pwl", "bn3"],
                    &main,
                    unit(channels, 1, 1, Linear),
                );
                last = if index == 0 {
                    main
                } else {
                    self.residual(&block, main, last, Linear)
                };
            }
        }
        last = self.unit("", ["conv_head", "bn2"], &last, unit(1280, 1, 1, Relu6));
        self.classifier("classifier", last)
    }
}
