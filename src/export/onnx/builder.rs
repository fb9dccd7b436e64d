//! Writes an ONNX graph one operation at a time.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Pod;

use super::files::{OnnxModel, TableTensor};
use super::proto::{self, AttributeProto, AttributeType, DataType};

const IR_VERSION: i64 = 8;
const ML: &str = "ai.onnx.ml";
const MICROSOFT: &str = "com.microsoft";
const OPERATOR_SETS: [(&str, i64); 3] = [("", 18), (ML, 2), (MICROSOFT, 1)];

/// In an input's shape, a side that the caller chooses.
pub const ANY_LENGTH: usize = 0;

/// A tensor in the graph.
#[derive(Clone, Copy)]
pub struct Value(usize);

pub trait Element: Pod {
    const TYPE: DataType;
}

impl Element for f32 {
    const TYPE: DataType = DataType::Float;
}

impl Element for f64 {
    const TYPE: DataType = DataType::Double;
}

impl Element for i64 {
    const TYPE: DataType = DataType::Int64;
}

impl Element for u64 {
    const TYPE: DataType = DataType::Uint64;
}

pub enum Attribute {
    Int(i64),
    Text(&'static str),
    Ints(Vec<i64>),
    Texts(Vec<String>),
}

/// Its methods take `&self`, so that a formula can be one nested expression.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<proto::GraphProto>,
    /// By value.
    names: RefCell<Vec<String>>,
    taken: RefCell<BTreeSet<String>>,
    streamed: RefCell<Vec<(TableTensor, Value)>>,
}

impl Builder {
    /// `shape` is that of one row. Inputs come first, so that they get their names.
    pub fn input(&self, name: &str, kind: DataType, shape: &[usize]) -> Value {
        let (value, name) = self.new_value(name);
        self.graph
            .borrow_mut()
            .input
            .push(declare(name, kind, shape));
        value
    }

    pub fn output(&self, name: &str, value: Value, kind: DataType, shape: &[usize]) {
        let (_, name) = self.new_value(name);
        self.push("Identity", &[value], name.clone(), Vec::new());
        self.graph
            .borrow_mut()
            .output
            .push(declare(name, kind, shape));
    }

    pub fn op(&self, op: &str, inputs: &[Value]) -> Value {
        self.op_with(op, inputs, [])
    }

    pub fn op_with<const N: usize>(
        &self,
        op: &str,
        inputs: &[Value],
        attributes: [(&str, Attribute); N],
    ) -> Value {
        let (value, name) = self.new_value(&self.numbered(op));
        self.push(op, inputs, name, attributes.map(attribute).into());
        value
    }

    pub fn weights<T: Element>(&self, name: &str, shape: &[usize], values: &[T]) -> Value {
        let tensor = proto::TensorProto {
            data_type: T::TYPE.into(),
            raw_data: bytemuck::cast_slice(values).to_vec(),
            ..Default::default()
        };
        self.initializer(name, shape, tensor)
    }

    /// A tensor that is read only when the files are written, and stored once however often it is used.
    pub(super) fn streamed(
        &self,
        name: &str,
        kind: DataType,
        shape: &[usize],
        source: TableTensor,
    ) -> Value {
        let mut streamed = self.streamed.borrow_mut();
        if let Some(&(_, value)) = streamed.iter().find(|(known, _)| *known == source) {
            return value;
        }
        let tensor = proto::TensorProto {
            data_type: kind.into(),
            ..Default::default()
        };
        let value = self.initializer(name, shape, tensor);
        streamed.push((source, value));
        value
    }

    pub fn scalar<T: Element>(&self, value: T) -> Value {
        self.weights(&self.numbered("scalar"), &[], &[value])
    }

    pub fn list<T: Element>(&self, values: &[T]) -> Value {
        self.weights(&self.numbered("list"), &[values.len()], values)
    }

    pub fn texts(&self, texts: &[String]) -> Value {
        let tensor = proto::TensorProto {
            data_type: DataType::String.into(),
            string_data: texts.to_vec(),
            ..Default::default()
        };
        self.initializer(&self.numbered("texts"), &[texts.len()], tensor)
    }

    /// An operation on two tensors, the second a single number.
    pub fn op_scalar<T: Element>(&self, op: &str, value: Value, operand: T) -> Value {
        self.op(op, &[value, self.scalar(operand)])
    }

    pub fn cast(&self, value: Value, to: DataType) -> Value {
        self.op_with("Cast", &[value], [("to", Attribute::Int(to as i64))])
    }

    pub fn concat(&self, values: &[Value], axis: i64) -> Value {
        self.op_with("Concat", values, [("axis", Attribute::Int(axis))])
    }

    pub fn sum(&self, value: Value, axis: usize) -> Value {
        let inputs = [value, self.list(&[axis as i64])];
        self.op_with("ReduceSum", &inputs, [("keepdims", Attribute::Int(0))])
    }

    pub fn sum_of_last(&self, value: Value) -> Value {
        let inputs = [value, self.list(&[-1i64])];
        self.op_with("ReduceSum", &inputs, [("keepdims", Attribute::Int(0))])
    }

    /// The part of an axis from `start` to `end`, where a negative place counts from its end.
    pub fn slice(&self, value: Value, axis: usize, start: i64, end: i64) -> Value {
        let [start, end, axis] = [start, end, axis as i64].map(|at| self.list(&[at]));
        self.op("Slice", &[value, start, end, axis])
    }

    /// Each row of a matrix in descending order.
    pub fn sorted(&self, matrix: Value) -> Value {
        let width = self.op_with("Shape", &[matrix], [("start", Attribute::Int(1))]);
        let sorted = self.op("TopK", &[matrix, width]);
        let (_, places) = self.new_value(&self.numbered("places"));
        let mut graph = self.graph.borrow_mut();
        graph
            .node
            .last_mut()
            .expect("it was just added")
            .output
            .push(places);
        sorted
    }

    /// Adds a last axis of length 1.
    pub fn unsqueeze(&self, value: Value) -> Value {
        self.op("Unsqueeze", &[value, self.list(&[-1i64])])
    }

    /// Gives each row this shape.
    pub fn reshape_rows(&self, value: Value, shape: &[usize]) -> Value {
        let sizes: Vec<i64> = [-1]
            .into_iter()
            .chain(shape.iter().map(|&size| size as i64))
            .collect();
        self.op("Reshape", &[value, self.list(&sizes)])
    }

    /// The place of each value among `keys`, or else `absent`. Both are texts, or both integers.
    pub fn find(&self, value: Value, keys: Attribute, absent: i64) -> Value {
        let (name, count) = match &keys {
            Attribute::Texts(keys) => ("keys_strings", keys.len()),
            Attribute::Ints(keys) => ("keys_int64s", keys.len()),
            Attribute::Int(_) | Attribute::Text(_) => unreachable!("keys are a list"),
        };
        let places = Attribute::Ints((0..count as i64).collect());
        let attributes = [
            (name, keys),
            ("values_int64s", places),
            ("default_int64", Attribute::Int(absent)),
        ];
        self.op_with("LabelEncoder", &[value], attributes)
    }

    /// The entry of each text in the table, or else `absent`.
    pub fn look_up(&self, texts: Value, mut table: BTreeMap<String, i64>, absent: i64) -> Value {
        // The operator needs a key.
        table.entry(String::new()).or_insert(absent);
        let (keys, entries) = table.into_iter().unzip();
        let attributes = [
            ("keys_strings", Attribute::Texts(keys)),
            ("values_int64s", Attribute::Ints(entries)),
            ("default_int64", Attribute::Int(absent)),
        ];
        self.op_with("LabelEncoder", &[texts], attributes)
    }

    pub fn finish(self, metadata: Vec<(String, String)>) -> OnnxModel {
        let mut graph = self.graph.into_inner();
        graph.name = env!("CARGO_PKG_NAME").into();
        prune(&mut graph);
        let used = OPERATOR_SETS
            .into_iter()
            .filter(|(domain, _)| graph.node.iter().any(|node| node.domain == *domain));
        let operator_set = |(domain, version): (&str, _)| proto::OperatorSetIdProto {
            domain: domain.into(),
            version,
        };
        let model = proto::ModelProto {
            ir_version: IR_VERSION,
            producer_name: env!("CARGO_PKG_NAME").into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            opset_import: used.map(operator_set).collect(),
            metadata_props: metadata
                .into_iter()
                .map(|(key, value)| proto::StringStringEntryProto { key, value })
                .collect(),
            graph: Some(graph),
        };
        let names = self.names.into_inner();
        let streamed = self
            .streamed
            .into_inner()
            .into_iter()
            .map(|(source, value)| (names[value.0].clone(), source));
        OnnxModel {
            model,
            streamed: streamed.collect(),
        }
    }

    fn numbered(&self, stem: &str) -> String {
        format!("{stem}_{}", self.names.borrow().len())
    }

    /// A name that is taken gets underscores until it is not.
    fn new_value(&self, name: &str) -> (Value, String) {
        let mut name = name.to_owned();
        while !self.taken.borrow_mut().insert(name.clone()) {
            name.push('_');
        }
        let mut names = self.names.borrow_mut();
        names.push(name.clone());
        (Value(names.len() - 1), name)
    }

    fn initializer(&self, name: &str, shape: &[usize], tensor: proto::TensorProto) -> Value {
        let (value, name) = self.new_value(name);
        let dims = shape.iter().map(|&size| size as i64).collect();
        self.graph
            .borrow_mut()
            .initializer
            .push(proto::TensorProto {
                name,
                dims,
                ..tensor
            });
        value
    }

    fn push(&self, op: &str, inputs: &[Value], output: String, attribute: Vec<AttributeProto>) {
        let domain = match op {
            "LabelEncoder" => ML,
            "MurmurHash3" | "Tokenizer" => MICROSOFT,
            _ => "",
        };
        let names = self.names.borrow();
        self.graph.borrow_mut().node.push(proto::NodeProto {
            input: inputs.iter().map(|input| names[input.0].clone()).collect(),
            output: vec![output],
            op_type: op.into(),
            attribute,
            domain: domain.into(),
        });
    }
}

/// Drops what leads to no output, such as a feature that no layer reads.
fn prune(graph: &mut proto::GraphProto) {
    let mut needed = BTreeSet::from_iter(graph.output.iter().map(|output| output.name.clone()));
    for node in graph.node.iter().rev() {
        if needed.contains(&node.output[0]) {
            needed.extend(node.input.iter().cloned());
        }
    }
    graph.node.retain(|node| needed.contains(&node.output[0]));
    graph
        .initializer
        .retain(|tensor| needed.contains(&tensor.name));
}

fn attribute((name, value): (&str, Attribute)) -> AttributeProto {
    let of = |kind: AttributeType| AttributeProto {
        name: name.into(),
        kind: kind.into(),
        ..Default::default()
    };
    match value {
        Attribute::Int(int) => AttributeProto {
            i: Some(int),
            ..of(AttributeType::Int)
        },
        Attribute::Text(text) => AttributeProto {
            s: Some(text.into()),
            ..of(AttributeType::String)
        },
        Attribute::Ints(ints) => AttributeProto {
            ints,
            ..of(AttributeType::Ints)
        },
        Attribute::Texts(strings) => AttributeProto {
            strings,
            ..of(AttributeType::Strings)
        },
    }
}

fn declare(name: String, kind: DataType, shape: &[usize]) -> proto::ValueInfoProto {
    let rows = proto::Dimension {
        dim_value: None,
        dim_param: Some("rows".into()),
    };
    let fixed = |&size: &usize| proto::Dimension {
        dim_value: (size != ANY_LENGTH).then_some(size as i64),
        dim_param: (size == ANY_LENGTH).then(|| format!("{name}_items")),
    };
    let dim = [rows].into_iter().chain(shape.iter().map(fixed)).collect();
    let tensor_type = Some(proto::TensorType {
        elem_type: kind.into(),
        shape: Some(proto::TensorShapeProto { dim }),
    });
    proto::ValueInfoProto {
        name,
        kind: Some(proto::TypeProto { tensor_type }),
    }
}
