//! The parts of the archive's JSON that the importer reads. Other keys are skipped.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Debug, Deserialize)]
pub struct Program {
    pub graph_module: Module,
    /// The bounds of each dynamic size.
    #[serde(default)]
    pub range_constraints: HashMap<String, Bounds>,
}

#[derive(Debug, Deserialize)]
pub struct Bounds {
    pub min_val: Option<f64>,
    pub max_val: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Module {
    pub graph: Graph,
    pub signature: Signature,
}

#[derive(Debug, Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    /// Each has one key, which is its kind.
    pub output_specs: Vec<HashMap<String, OutputSpec>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    Parameter(Lifted),
    Buffer(Lifted),
    TensorConstant(Lifted),
    UserInput {
        arg: Argument,
    },
    ConstantInput {
        name: String,
    },
    #[serde(untagged)]
    Other(IgnoredAny),
}

/// A stored tensor that the graph takes as an input.
#[derive(Debug, Deserialize)]
pub struct Lifted {
    pub arg: Named,
    #[serde(
        alias = "parameter_name",
        alias = "buffer_name",
        alias = "tensor_constant_name"
    )]
    pub stored_name: String,
}

#[derive(Debug, Deserialize)]
pub struct OutputSpec {
    pub buffer_name: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
    #[serde(default)]
    pub sym_int_values: HashMap<String, Symbolic>,
    #[serde(default)]
    pub sym_float_values: HashMap<String, Symbolic>,
}

#[derive(Debug, Deserialize)]
pub struct Node {
    /// Such as `torch.ops.aten.add.Tensor`.
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    stack_trace: String,
    nn_module_stack: String,
}

#[derive(Debug, Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Debug, Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Debug, Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_int", alias = "as_float")]
    Number(Number),
    #[serde(rename = "as_ints", alias = "as_floats")]
    Numbers(Vec<Number>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_string")]
    Text(String),
    /// The name of a number that depends on dynamic sizes.
    #[serde(rename = "as_name")]
    Symbol(String),
    #[serde(
        rename = "as_sym_int",
        alias = "as_sym_float",
        alias = "as_optional_tensor"
    )]
    Either(Box<Argument>),
    #[serde(
        rename = "as_sym_ints",
        alias = "as_sym_floats",
        alias = "as_optional_tensors"
    )]
    List(Vec<Argument>),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    #[serde(untagged)]
    Other(IgnoredAny),
}

/// JSON has no infinity, so that is written as text.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum Number {
    Finite(f64),
    Text(String),
}

#[derive(Debug, Deserialize)]
pub enum Symbolic {
    #[serde(rename = "as_int", alias = "as_float")]
    Number(Number),
    #[serde(rename = "as_expr")]
    Expression {
        expr_str: String,
        /// Its value for the example.
        hint: Option<Box<Symbolic>>,
    },
}

#[derive(Debug, Deserialize)]
pub struct TensorMeta {
    pub dtype: Dtype,
    pub sizes: Vec<Symbolic>,
    pub strides: Vec<Symbolic>,
    pub storage_offset: Symbolic,
}

/// The archive's number for a type of element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Dtype(pub u8);

#[derive(Debug, Deserialize)]
pub struct StoredTensors {
    pub config: HashMap<String, StoredTensor>,
}

#[derive(Debug, Deserialize)]
pub struct StoredTensor {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

impl Dtype {
    pub const U8: Self = Self(1);
    pub const I8: Self = Self(2);
    pub const I16: Self = Self(3);
    pub const I32: Self = Self(4);
    pub const I64: Self = Self(5);
    pub const F16: Self = Self(6);
    pub const F32: Self = Self(7);
    pub const F64: Self = Self(8);
    pub const BOOL: Self = Self(12);
    pub const BF16: Self = Self(13);
}

impl Number {
    pub fn value(&self) -> f64 {
        match self {
            Self::Finite(value) => *value,
            Self::Text(text) => text.parse().unwrap_or(f64::NAN),
        }
    }
}

impl Argument {
    /// The names of the tensors in it.
    pub fn tensors(&self) -> Vec<&str> {
        match self {
            Self::Tensor(named) => vec![&named.name],
            Self::Tensors(all) => all.iter().map(|named| named.name.as_str()).collect(),
            Self::Either(inner) => inner.tensors(),
            Self::List(all) => all.iter().flat_map(Self::tensors).collect(),
            _ => Vec::new(),
        }
    }
}

impl Node {
    /// The target without its common beginning, such as `aten.add.Tensor`.
    pub fn operator(&self) -> &str {
        let target = &self.target;
        target.strip_prefix("torch.ops.").unwrap_or(target)
    }

    /// The name of an ATen operator without its overload, such as `add`.
    pub fn aten_name(&self) -> Option<&str> {
        self.operator().strip_prefix("aten.")?.split('.').next()
    }

    pub fn input_tensors(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().flat_map(|input| input.arg.tensors())
    }

    pub fn output_tensors(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().flat_map(Argument::tensors)
    }

    /// The path of the innermost module. The stack is `key,path,class;key,path,class`.
    pub fn module(&self) -> &str {
        let innermost = self.metadata.nn_module_stack.rsplit(';').next();
        let path = innermost.and_then(|entry| entry.split(',').nth(1));
        let is_real = |path: &&str| !path.starts_with("_empty_nn_module_stack");
        path.filter(is_real).unwrap_or_default()
    }

    /// The innermost `file:line` of the stack trace that is not PyTorch's own, if any is.
    pub fn source(&self) -> Option<String> {
        let frames = self.metadata.stack_trace.lines().filter_map(|line| {
            let (file, rest) = line
                .trim()
                .strip_prefix("File \"")?
                .split_once("\", line ")?;
            Some(format!("{file}:{}", rest.split(',').next()?))
        });
        frames.max_by_key(|frame| !frame.contains("torch/nn/"))
    }
}
