//! Builds quantized graphs on random data, with encodings that fit the data.

use ptero_exir::{
    Builder, Constant, Data, Element, Encoding, Graph, NodeId, Op, QuantizedWeight, Tensor,
    TensorType, WeightCodes, WeightFormat, evaluate, execute,
};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A graph in the making, with the value of each node.
pub struct Sketch {
    pub rng: ChaCha8Rng,
    builder: Builder,
    values: Vec<Tensor>,
}

/// A graph and inputs that suit its encodings.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

/// The element of `bits` bits whose codes span `low..=high`, a range around zero.
pub fn spanning(bits: u8, low: f32, high: f32) -> Element {
    let scale = (high - low).max(1e-6) / ((1 << bits) - 1) as f32;
    let zero_point = (-low / scale).round() as i32;
    let encoding = Encoding { scale, zero_point };
    match bits {
        8 => Element::U8(encoding),
        _ => Element::U16(encoding),
    }
}

impl Sketch {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: ChaCha8Rng::seed_from_u64(seed),
            builder: Builder::new("forward"),
            values: Vec::new(),
        }
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        *items.choose(&mut self.rng).unwrap()
    }

    pub fn up_to(&mut self, most: usize) -> usize {
        self.rng.random_range(1..=most)
    }

    pub fn bits(&mut self) -> u8 {
        self.pick(&[8, 16])
    }

    /// Codes whose zero point is at either end, in the middle, or anywhere.
    pub fn codes(&mut self, bits: u8) -> Element {
        let (range, anywhere) = (self.rng.random_range(1.0..8.0), self.rng.random());
        let negative = self.pick(&[0.0, 1.0, 0.5, anywhere, anywhere, anywhere]) * range;
        spanning(bits, -negative, range - negative)
    }

    pub fn any_codes(&mut self) -> Element {
        let bits = self.bits();
        self.codes(bits)
    }

    pub fn ty(&self, id: NodeId) -> TensorType {
        self.builder.graph()[id].ty.clone()
    }

    /// Indices are below ten.
    pub fn tensor(&mut self, element: Element, shape: &[usize]) -> Tensor {
        let (count, rng) = (shape.iter().product(), &mut self.rng);
        let data = match element {
            Element::F32 => Data::F32((0..count).map(|_| rng.random_range(-4.0..4.0)).collect()),
            Element::I32 => Data::I32((0..count).map(|_| rng.random_range(0..10)).collect()),
            Element::U8(_) => Data::U8((0..count).map(|_| rng.random()).collect()),
            Element::U16(_) => Data::U16((0..count).map(|_| rng.random()).collect()),
            Element::Weight(format) => {
                let (lowest, highest) = format.code_range();
                let codes = (0..count).map(|_| rng.random_range(lowest..=highest));
                let (blocks, largest) = match format {
                    WeightFormat::Block { size } => (count / size, 8 * highest),
                    WeightFormat::PerChannel { .. } | WeightFormat::Lattice(_) => (0, highest),
                };
                let unit = 1.0 / (largest as f32 * ((count / shape[0]) as f32).sqrt());
                Data::Weight(QuantizedWeight {
                    codes: match format.code_bits() {
                        16 => WeightCodes::I16(codes.map(|code| code as i16).collect()),
                        _ => {
                            let mut codes = Vec::from_iter(codes.map(|code| code as i8));
                            if let WeightFormat::Lattice(lattice) = format {
                                lattice.snap(&mut codes);
                            }
                            WeightCodes::I8(codes)
                        }
                    },
                    channel_scales: (0..shape[0])
                        .map(|_| rng.random_range(1.0..2.0) * unit)
                        .collect(),
                    block_multipliers: (0..blocks).map(|_| rng.random_range(1..=16)).collect(),
                })
            }
        };
        Tensor::new(TensorType::new(element, shape), data).unwrap()
    }

    pub fn given(&mut self, value: Tensor) -> NodeId {
        let id = self.node(Op::Input, &[], value.ty().clone());
        self.values.push(value);
        id
    }

    pub fn input(&mut self, element: Element, shape: &[usize]) -> NodeId {
        let value = self.tensor(element, shape);
        self.given(value)
    }

    pub fn any_input(&mut self, shape: &[usize]) -> NodeId {
        let element = self.any_codes();
        self.input(element, shape)
    }

    pub fn constant(&mut self, element: Element, shape: &[usize]) -> NodeId {
        let value = self.tensor(element, shape);
        let ty = value.ty().clone();
        self.typed(Op::Constant(Constant::new(value)), &[], ty)
    }

    /// Adds a node whose codes span its result.
    pub fn apply(&mut self, op: Op, inputs: &[NodeId], bits: u8) -> NodeId {
        let result = self.in_float(&op, inputs);
        let real = result.to_real();
        let (low, high) = real
            .iter()
            .fold((0.0, 0.0), |(low, high), &x| (x.min(low), x.max(high)));
        let ty = TensorType::new(spanning(bits, low, high), result.shape());
        self.typed(op, inputs, ty)
    }

    /// Converts `x` to codes whose zero point is in the middle.
    pub fn centered(&mut self, x: NodeId, bits: u8) -> NodeId {
        let real = self.values[x.index()].to_real();
        let largest = real.iter().fold(0.0, |largest, x| x.abs().max(largest));
        let half = f32::from(1_u16 << (bits - 1));
        let element = spanning(bits, -largest, largest * (half - 1.0) / half);
        self.apply_as(Op::Convert, &[x], element)
    }

    pub fn apply_as(&mut self, op: Op, inputs: &[NodeId], element: Element) -> NodeId {
        let name = format!("n{}", self.values.len());
        let id = self.builder.apply_as(&name, op, inputs, element).unwrap();
        self.evaluate(id)
    }

    /// Adds a node with the element of its first input.
    pub fn moved(&mut self, op: Op, inputs: &[NodeId]) -> NodeId {
        self.apply_as(op, inputs, self.ty(inputs[0]).element)
    }

    pub fn reshape(&mut self, x: NodeId, shape: &[usize]) -> NodeId {
        let ty = TensorType::new(self.ty(x).element, shape);
        self.typed(Op::Reshape, &[x], ty)
    }

    pub fn transpose(&mut self, x: NodeId, permutation: &[usize]) -> NodeId {
        let permutation = permutation.to_vec();
        self.moved(Op::Transpose { permutation }, &[x])
    }

    pub fn linear(&mut self, x: NodeId, channels: usize, format: WeightFormat, bits: u8) -> NodeId {
        let width = *self.ty(x).shape.last().unwrap();
        let weight = self.constant(Element::Weight(format), &[channels, width]);
        self.apply(Op::Linear, &[x, weight], bits)
    }

    pub fn finish(self, outputs: &[NodeId]) -> Case {
        let graph = self.builder.finish(outputs).unwrap();
        let inputs = graph.inputs().iter();
        let inputs = inputs.map(|id| self.values[id.index()].clone()).collect();
        Case { graph, inputs }
    }

    fn node(&mut self, op: Op, inputs: &[NodeId], ty: TensorType) -> NodeId {
        let name = format!("n{}", self.values.len());
        self.builder.typed(&name, op, inputs, ty).unwrap()
    }

    fn typed(&mut self, op: Op, inputs: &[NodeId], ty: TensorType) -> NodeId {
        let id = self.node(op, inputs, ty);
        self.evaluate(id)
    }

    fn evaluate(&mut self, id: NodeId) -> NodeId {
        let node = &self.builder.graph()[id];
        let inputs = node.inputs.iter().map(|id| &self.values[id.index()]);
        let value = evaluate(node, &inputs.collect::<Vec<_>>()).unwrap();
        self.values.push(value);
        id
    }

    fn in_float(&self, op: &Op, inputs: &[NodeId]) -> Tensor {
        let mut builder = Builder::new("float");
        let operands = inputs.iter().enumerate().map(|(index, id)| {
            let value = &self.values[id.index()];
            let real = Tensor::from_f32(value.shape(), value.to_real().into_owned()).unwrap();
            builder.constant(&format!("c{index}"), Constant::new(real))
        });
        let operands: Vec<_> = operands.map(Result::unwrap).collect();
        let result = builder.apply("y", op.clone(), &operands).unwrap();
        let graph = builder.finish(&[result]).unwrap();
        execute(&graph, Vec::new()).unwrap().remove(0)
    }
}
