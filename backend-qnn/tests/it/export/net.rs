//! Builds quantized test graphs, running them exactly as they grow so that each encoding fits.

use ptero_exir::{
    BinaryOp, Builder, Constant, Data, Element, Encoding, Graph, NodeId, Op, QuantizedWeight, Tensor, TensorType, WeightCodes,
    WeightFormat, evaluate, execute,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// How a value is encoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum As {
    U16,
    U8,
    SymmetricU16,
    SymmetricU8,
    Exactly(Element),
}

pub const FLOAT: As = As::Exactly(Element::F32);
pub const PROBABILITY: As = As::Exactly(Element::U16(Encoding { scale: 1.0 / 65536.0, zero_point: 0 }));
pub const MASK: As = As::Exactly(Element::U16(Encoding { scale: 255.0 / 65535.0, zero_point: 65535 }));

impl As {
    pub fn fit(self, values: &[f32]) -> Element {
        let (low, high) = values.iter().fold((0.0_f32, 1e-6_f32), |(low, high), &x| (low.min(x), high.max(x)));
        let affine = |codes: f32| Encoding { scale: (high - low) / codes, zero_point: (-low / (high - low) * codes).round() as i32 };
        let symmetric = |middle: i32| Encoding { scale: high.max(-low) / (middle - 1) as f32, zero_point: middle };
        match self {
            Self::U16 => Element::U16(affine(65535.0)),
            Self::U8 => Element::U8(affine(255.0)),
            Self::SymmetricU16 => Element::U16(symmetric(32768)),
            Self::SymmetricU8 => Element::U8(symmetric(128)),
            Self::Exactly(element) => element,
        }
    }
}

pub struct Net {
    builder: Builder,
    /// By node.
    values: Vec<Tensor>,
    pub rng: ChaCha8Rng,
}

/// A graph with inputs to run it on.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

impl Net {
    pub fn new(method: &str) -> Self {
        Self { builder: Builder::new(method), values: Vec::new(), rng: ChaCha8Rng::seed_from_u64(7) }
    }

    /// Bell-shaped values with this standard deviation.
    pub fn noise(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let sum = |bytes: [u8; 4]| bytes.iter().map(|&byte| f32::from(byte)).sum::<f32>();
        (0..count).map(|_| (sum(self.rng.random()) + self.rng.random::<f32>() - 510.5) / 147.8 * deviation).collect()
    }

    pub fn value(&self, id: NodeId) -> &Tensor {
        &self.values[id.index()]
    }

    pub fn input_of(&mut self, tensor: Tensor) -> NodeId {
        self.push(Op::Input, &[], tensor)
    }

    pub fn input_from(&mut self, shape: &[usize], values: Vec<f32>, kind: As) -> NodeId {
        self.input_of(encoded(shape, values, kind))
    }

    pub fn input(&mut self, shape: &[usize], deviation: f32, kind: As) -> NodeId {
        let values = self.noise(shape.iter().product(), deviation);
        self.input_from(shape, values, kind)
    }

    pub fn indices(&mut self, shape: &[usize], rows: usize) -> NodeId {
        let values = (0..shape.iter().product()).map(|_| self.rng.random_range(0..rows as i32)).collect();
        self.input_of(Tensor::from_i32(shape, values).unwrap())
    }

    pub fn constant_from(&mut self, shape: &[usize], values: Vec<f32>, kind: As) -> NodeId {
        self.constant_of(encoded(shape, values, kind))
    }

    /// A constant around `mean`.
    pub fn constant(&mut self, shape: &[usize], mean: f32, deviation: f32, kind: As) -> NodeId {
        let values = self.noise(shape.iter().product(), deviation).iter().map(|x| x + mean).collect();
        self.constant_from(shape, values, kind)
    }

    /// A weight that uses every code and multiplier, and roughly keeps its input's magnitude.
    /// `None` makes a float one.
    pub fn weight(&mut self, shape: &[usize], format: Option<WeightFormat>) -> NodeId {
        let count: usize = shape.iter().product();
        let deviation = (shape[0] as f32 / count as f32).sqrt();
        let Some(format) = format else { return self.constant(shape, 0.0, deviation, FLOAT) };
        let (low, high) = format.code_range();
        let mut random = vec![0_u16; count];
        self.rng.fill(&mut random[..]);
        let codes = random.iter().map(|&word| low + i32::from(word) % (high - low + 1));
        let codes = match format.code_bits() {
            16 => WeightCodes::I16(codes.map(|code| code as i16).collect()),
            _ => WeightCodes::I8(codes.map(|code| code as i8).collect()),
        };
        let (blocks, multiplier) = if let WeightFormat::Block { size } = format { (count / size, 10.0) } else { (0, 1.0) };
        let scale = deviation * 1.7 / high as f32 / multiplier;
        let weight = QuantizedWeight {
            codes,
            channel_scales: (0..shape[0]).map(|_| scale * self.rng.random_range(0.5..1.5)).collect(),
            block_multipliers: (0..blocks).map(|_| self.rng.random_range(1..=16)).collect(),
        };
        self.constant_of(Tensor::new(TensorType::new(Element::Weight(format), shape), Data::Weight(weight)).unwrap())
    }

    pub fn constant_of(&mut self, tensor: Tensor) -> NodeId {
        self.push(Op::Constant(Constant::new(tensor.clone())), &[], tensor)
    }

    /// An operator that computes.
    pub fn op(&mut self, op: Op, inputs: &[NodeId], kind: As) -> NodeId {
        let mut float = Builder::new("float");
        let real = |id: &NodeId| Tensor::from_f32(self.value(*id).shape(), self.value(*id).to_real().into()).unwrap();
        let operands: Vec<_> = (inputs.iter().enumerate())
            .map(|(index, id)| float.constant(&format!("x{index}"), Constant::new(real(id))).unwrap())
            .collect();
        let y = float.apply("y", op.clone(), &operands).unwrap();
        let y = execute(&float.finish(&[y]).unwrap(), Vec::new()).unwrap().remove(0);
        let shape = y.shape().to_vec();
        self.push(op, inputs, encoded(&shape, y.into_real(), kind))
    }

    pub fn binary(&mut self, op: BinaryOp, a: NodeId, b: NodeId, kind: As) -> NodeId {
        self.op(Op::Binary(op), &[a, b], kind)
    }

    pub fn linear(&mut self, x: NodeId, outputs: usize, format: Option<WeightFormat>, kind: As) -> NodeId {
        let weight = self.weight(&[outputs, *self.value(x).shape().last().unwrap()], format);
        self.op(Op::Linear, &[x, weight], kind)
    }

    /// An operator that moves data.
    pub fn moved(&mut self, op: Op, inputs: &[NodeId]) -> NodeId {
        let id = self.builder.apply(&self.name(&op), op, inputs).unwrap();
        self.evaluated(id)
    }

    pub fn reshape(&mut self, x: NodeId, shape: &[usize]) -> NodeId {
        let id = self.builder.reshape(&self.name(&Op::Reshape), x, shape).unwrap();
        self.evaluated(id)
    }

    pub fn transpose(&mut self, x: NodeId, permutation: &[usize]) -> NodeId {
        self.moved(Op::Transpose { permutation: permutation.to_vec() }, &[x])
    }

    pub fn finish(self, outputs: &[NodeId]) -> Case {
        let graph = self.builder.finish(outputs).unwrap();
        Case { inputs: graph.inputs().iter().map(|id| self.values[id.index()].clone()).collect(), graph }
    }

    fn evaluated(&mut self, id: NodeId) -> NodeId {
        let node = &self.builder.graph()[id];
        let value = evaluate(node, &node.inputs.iter().map(|id| self.value(*id)).collect::<Vec<_>>()).unwrap();
        self.values.push(value);
        id
    }

    fn push(&mut self, op: Op, inputs: &[NodeId], value: Tensor) -> NodeId {
        let id = self.builder.typed(&self.name(&op), op, inputs, value.ty().clone()).unwrap();
        self.values.push(value);
        id
    }

    fn name(&self, op: &Op) -> String {
        format!("{}{}", op.name(), self.values.len())
    }
}

fn encoded(shape: &[usize], values: Vec<f32>, kind: As) -> Tensor {
    Tensor::from_real(TensorType::new(kind.fit(&values), shape), values).unwrap()
}
