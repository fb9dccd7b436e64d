//! The presets that read one image or volume. The two named networks have timm's layer names.

use anyhow::{Result, bail};

use super::PresetBuilder;
use crate::data::{InputKind, InputSchema};
use crate::job::Activation::{self, Linear, Relu, Relu6};
use crate::job::{InitSpec, LayerKind, LayerSpec, Padding, Sides};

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
pub struct FeatureMap {
    name: String,
    rank: u32,
    channels: usize,
}

pub fn only_image(features: &[&InputSchema]) -> Result<FeatureMap> {
    if let [feature] = features
        && let InputKind::Dense { shape } = &feature.kind
        && let [sides @ .., channels] = &shape[..]
        && !sides.is_empty()
    {
        return Ok(FeatureMap {
            name: feature.name.clone(),
            rank: sides.len() as u32,
            channels: *channels,
        });
    }
    bail!(
        "this preset reads one image; give the job one feature of type \"image\", or name it in model.inputs"
    )
}

fn set_window(layer: &mut LayerSpec, size: usize, stride: usize) {
    layer.size = Some(Sides::All(size));
    layer.stride = Some(Sides::All(stride));
    layer.padding = Some(Padding::Same);
}

/// A convolution without a bias and the batch norm after it: their names, the filters (`None` is
/// depthwise), the size, the stride and the activation.
type ConvNorm = (
    &'static str,
    &'static str,
    Option<usize>,
    usize,
    usize,
    Activation,
);

impl PresetBuilder<'_> {
    pub(super) fn cnn(&mut self, image: FeatureMap) -> String {
        let (spec, mut last) = (self.spec, image.name);
        for (number, &filters) in (1..).zip(spec.filters.as_deref().unwrap_or(&DEFAULT_FILTERS)) {
            let conv = self.layer(&format!("conv_{number}"), LayerKind::Conv, [last]);
            set_window(conv, 3, 1);
            conv.filters = Some(filters);
            conv.activation = spec.activation.or(Some(Relu));
            last = conv.name.clone();
            let pool = self.layer(&format!("pool_{number}"), LayerKind::MaxPool, [last]);
            pool.size = Some(Sides::All(2));
            last = pool.name.clone();
        }
        last = self.plain("flatten", LayerKind::Flatten, [last]);
        last = self.hidden(last, &DEFAULT_HIDDEN);
        self.output(last)
    }

    fn sequential(&mut self, block: &str, input: &FeatureMap, parts: &[ConvNorm]) -> FeatureMap {
        let mut last = input.clone();
        for &(conv, norm, filters, size, stride, activation) in parts {
            let kind = filters.map_or(LayerKind::DepthwiseConv, |_| LayerKind::Conv);
            let fan_out = size.pow(last.rank) * filters.unwrap_or(1);
            let conv = self.layer(&format!("{block}{conv}"), kind, [last.name]);
            set_window(conv, size, stride);
            (conv.filters, conv.bias) = (filters, Some(false));
            conv.init = Some(InitSpec::Normal((2.0 / fan_out as f32).sqrt()));
            let conv = conv.name.clone();
            let norm = self.layer(&format!("{block}{norm}"), LayerKind::BatchNorm, [conv]);
            norm.activation = Some(activation);
            (last.name, last.channels) = (norm.name.clone(), filters.unwrap_or(last.channels));
        }
        last
    }

    /// Adds `shortcut` to `main`.
    fn residual(&mut self, block: &str, main: &mut FeatureMap, shortcut: String, then: Activation) {
        let inputs = [main.name.clone(), shortcut];
        let sum = self.layer(&format!("{block}sum"), LayerKind::Add, inputs);
        sum.activation = Some(then);
        main.name = sum.name.clone();
    }

    fn classifier(&mut self, name: &str, input: FeatureMap) -> String {
        let pooled = self.plain("global_pool", LayerKind::GlobalAveragePool, [input.name]);
        let last = self.dropout("dropout", pooled);
        self.dense(name, last, self.outputs, None)
    }

    /// He et al. 2016.
    pub(super) fn resnet18(&mut self, image: FeatureMap) -> String {
        let mut last = self.sequential("", &image, &[("conv1", "bn1", Some(64), 7, 2, Relu)]);
        let pool = self.layer("maxpool", LayerKind::MaxPool, [last.name]);
        set_window(pool, 3, 2);
        last.name = pool.name.clone();
        for (stage, channels) in (1..).zip([64, 128, 256, 512]) {
            for index in 0..2 {
                let (block, filters) = (format!("layer{stage}.{index}."), Some(channels));
                let stride = if last.channels == channels { 1 } else { 2 };
                let parts = [
                    ("conv1", "bn1", filters, 3, stride, Relu),
                    ("conv2", "bn2", filters, 3, 1, Linear),
                ];
                let mut main = self.sequential(&block, &last, &parts);
                if stride > 1 {
                    let part = ("downsample.0", "downsample.1", filters, 1, stride, Linear);
                    last = self.sequential(&block, &last, &[part]);
                }
                self.residual(&block, &mut main, last.name, Relu);
                last = main;
            }
        }
        self.classifier("fc", last)
    }

    pub(super) fn mobilenet_v2(&mut self, image: FeatureMap) -> String {
        let stem = [
            ("conv_stem", "bn1", Some(32), 3, 2, Relu6),
            ("blocks.0.0.conv_dw", "blocks.0.0.bn1", None, 3, 1, Relu6),
            (
                "blocks.0.0.conv_pw",
                "blocks.0.0.bn2",
                Some(16),
                1,
                1,
                Linear,
            ),
        ];
        let mut last = self.sequential("", &image, &stem);
        for (stage, (channels, blocks, first_stride)) in (1..).zip(MOBILE_STAGES) {
            for index in 0..blocks {
                let block = format!("blocks.{stage}.{index}.");
                let stride = if index == 0 { first_stride } else { 1 };
                let expanded = MOBILE_EXPANSION * last.channels;
                let parts = [
                    ("conv_pw", "bn1", Some(expanded), 1, 1, Relu6),
                    ("conv_dw", "bn2", None, 3, stride, Relu6),
                    ("conv_pwl", "bn3", Some(channels), 1, 1, Linear),
                ];
                let mut main = self.sequential(&block, &last, &parts);
                if index > 0 {
                    self.residual(&block, &mut main, last.name, Linear);
                }
                last = main;
            }
        }
        last = self.sequential("", &last, &[("conv_head", "bn2", Some(1280), 1, 1, Relu6)]);
        self.classifier("classifier", last)
    }
}
