//! Builds a graph whose encodings are stated, not calibrated, along with inputs to run it on.

use ptero_exir::{
    BinaryOp, Builder, Composite, Constant, Data, Element, Encoding, Graph, NodeId, Op,
    QuantizedWeight, Tensor, TensorType, WeightCodes, WeightFormat,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Random data repeats after this many values, which makes large tensors quick to fill. It is a
/// prime, so no two rows of a tensor are alike.
const PERIOD: usize = 40_009;

/// How activations are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// Not quantized.
    F32,
    /// 8 bits.
    U8,
    /// 16 bits.
    U16,
}

impl Codes {
    /// Covers `low..=high`.
    pub fn between(self, low: f32, high: f32) -> Element {
        let steps = if self == Self::U8 { 255.0 } else { 65535.0 };
        let scale = (high - low) / steps;
        self.with(scale, (-low / scale).round() as i32)
    }

    /// Covers `-bound..=bound`, with a zero point off the middle, as calibration gives it.
    pub fn within(self, bound: f32) -> Element {
        self.between(-bound, 1.17 * bound)
    }

    /// Covers `-bound..=bound`, with the middle code for zero.
    pub fn symmetric(self, bound: f32) -> Element {
        let middle = if self == Self::U8 { 128 } else { 32768 };
        self.with(bound / (middle - 1) as f32, middle)
    }

    /// The output of a softmax or a sigmoid.
    pub fn probability(self) -> Element {
        self.with(1.0 / if self == Self::U8 { 256.0 } else { 65536.0 }, 0)
    }

    fn with(self, scale: f32, zero_point: i32) -> Element {
        match self {
            Self::F32 => Element::F32,
            Self::U8 => Element::U8(Encoding { scale, zero_point }),
            Self::U16 => Element::U16(Encoding { scale, zero_point }),
        }
    }
}

/// A graph with inputs to run it on.
#[derive(Debug)]
pub struct Case {
    /// The graph.
    pub graph: Graph,
    /// One tensor for each of its inputs.
    pub inputs: Vec<Tensor>,
}

/// A node's name and random data follow from its position, so two methods that are built alike
/// have the same constants.
#[derive(Debug)]
pub struct Net {
    builder: Builder,
    inputs: Vec<Tensor>,
}

impl Net {
    /// Starts the graph of a method.
    pub fn new(method: &str) -> Self {
        Self {
            builder: Builder::new(method),
            inputs: Vec::new(),
        }
    }

    /// The shape of a node.
    pub fn shape(&self, id: NodeId) -> &[usize] {
        self.builder.shape(id)
    }

    /// Bell-shaped values, within 3.5 deviations of zero.
    pub fn noise(&self, shape: &[usize], deviation: f32) -> Vec<f32> {
        let mut rng = self.rng();
        repeating(shape.iter().product(), || {
            let sum: f32 = rng.random::<[u16; 4]>().map(f32::from).iter().sum();
            (sum / 65535.0 - 2.0) * 3_f32.sqrt() * deviation
        })
    }

    /// An input with these values.
    pub fn input_of(&mut self, shape: &[usize], values: Vec<f32>, element: Element) -> NodeId {
        self.add_input(Tensor::from_real(TensorType::new(element, shape), values).unwrap())
    }

    /// An input of [`noise`](Self::noise).
    pub fn input(&mut self, shape: &[usize], deviation: f32, element: Element) -> NodeId {
        self.input_of(shape, self.noise(shape, deviation), element)
    }

    /// An input of indices below `rows`.
    pub fn indices(&mut self, shape: &[usize], rows: usize) -> NodeId {
        let mut rng = self.rng();
        let values = repeating(shape.iter().product(), || rng.random_range(0..rows as i32));
        self.add_input(Tensor::from_i32(shape, values).unwrap())
    }

    /// A constant with these values.
    pub fn constant_of(&mut self, shape: &[usize], values: Vec<f32>, element: Element) -> NodeId {
        let tensor = Tensor::from_real(TensorType::new(element, shape), values).unwrap();
        self.add_constant(Constant::new(tensor))
    }

    /// A constant of [`noise`](Self::noise).
    pub fn constant(&mut self, shape: &[usize], deviation: f32, element: Element) -> NodeId {
        self.constant_of(shape, self.noise(shape, deviation), element)
    }

    /// A weight that uses every code and multiplier, and roughly keeps its input's deviation.
    /// `None` makes a float one.
    pub fn weight(&mut self, shape: &[usize], format: Option<WeightFormat>) -> NodeId {
        let columns: usize = shape[1..].iter().product();
        match format {
            Some(format) => self.weight_with_rows(shape, format, |_| 1.0),
            None => self.constant(shape, (1.0 / columns as f32).sqrt(), Element::F32),
        }
    }

    /// A quantized [`weight`](Self::weight) with each row multiplied by its `factor`.
    pub fn weight_with_rows(
        &mut self,
        shape: &[usize],
        format: WeightFormat,
        factor: impl Fn(usize) -> f32,
    ) -> NodeId {
        let (rows, count) = (shape[0], shape.iter().product::<usize>());
        let deviation = (rows as f32 / count as f32).sqrt();
        let factors: Vec<f32> = (0..rows).map(factor).collect();
        let (ty, rng) = (TensorType::new(Element::Weight(format), shape), self.rng());
        self.add_constant(Constant::lazy(ty.clone(), move || {
            let (mut rng, (low, high)) = (rng.clone(), format.code_range());
            let mut code = || rng.random_range(low..=high);
            let mut codes = match format.code_bits() {
                16 => WeightCodes::I16(repeating(count, || code() as i16)),
                _ => WeightCodes::I8(repeating(count, || code() as i8)),
            };
            if let (WeightFormat::Lattice(lattice), WeightCodes::I8(codes)) = (format, &mut codes) {
                lattice.snap(codes);
            }
            let (blocks, multiplier) = match format {
                WeightFormat::Block { size } => (count / size, 10.0),
                WeightFormat::PerChannel { .. } | WeightFormat::Lattice(_) => (0, 1.0),
            };
            let scale = deviation * 3_f32.sqrt() / high as f32 / multiplier;
            let scales = repeating(rows, || scale * rng.random_range(0.6..1.2));
            let weight = QuantizedWeight {
                codes,
                channel_scales: scales.iter().zip(&factors).map(|(a, b)| a * b).collect(),
                block_multipliers: repeating(blocks, || rng.random_range(1..=16)),
            };
            Tensor::new(ty.clone(), Data::Weight(weight))
        }))
    }

    /// An operator that computes.
    pub fn op(&mut self, op: Op, inputs: &[NodeId], element: Element) -> NodeId {
        self.builder
            .apply_as(&self.name(op.name()), op, inputs, element)
            .unwrap()
    }

    /// A composite, taken whole.
    pub fn composite(&mut self, composite: Composite, x: NodeId, element: Element) -> NodeId {
        let name = self.name(composite.name());
        self.builder
            .composite(&name, composite, x, element)
            .unwrap()
    }

    /// An addition, subtraction or multiplication.
    pub fn binary(&mut self, op: BinaryOp, a: NodeId, b: NodeId, element: Element) -> NodeId {
        self.op(Op::Binary(op), &[a, b], element)
    }

    /// A linear layer with a new [`weight`](Self::weight).
    pub fn linear(
        &mut self,
        x: NodeId,
        outputs: usize,
        format: Option<WeightFormat>,
        element: Element,
    ) -> NodeId {
        let weight = self.weight(&[outputs, *self.shape(x).last().unwrap()], format);
        self.op(Op::Linear, &[x, weight], element)
    }

    /// An operator that moves data.
    pub fn moved(&mut self, op: Op, inputs: &[NodeId]) -> NodeId {
        self.builder
            .apply(&self.name(op.name()), op, inputs)
            .unwrap()
    }

    /// The same elements in another shape.
    pub fn reshape(&mut self, x: NodeId, shape: &[usize]) -> NodeId {
        self.builder
            .reshape(&self.name("reshape"), x, shape)
            .unwrap()
    }

    /// The same elements with their axes in another order.
    pub fn transpose(&mut self, x: NodeId, permutation: &[usize]) -> NodeId {
        self.builder
            .transpose(&self.name("transpose"), x, permutation)
            .unwrap()
    }

    /// Ends the graph with these results.
    pub fn finish(self, outputs: &[NodeId]) -> Case {
        Case {
            graph: self.builder.finish(outputs).unwrap(),
            inputs: self.inputs,
        }
    }

    fn add_input(&mut self, tensor: Tensor) -> NodeId {
        let id = self
            .builder
            .input(&self.name("input"), tensor.ty().element, tensor.shape());
        self.inputs.push(tensor);
        id.unwrap()
    }

    fn add_constant(&mut self, constant: Constant) -> NodeId {
        self.builder
            .constant(&self.name("constant"), constant)
            .unwrap()
    }

    fn name(&self, kind: &str) -> String {
        format!("{kind}{}", self.builder.graph().len())
    }

    fn rng(&self) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(self.builder.graph().len() as u64)
    }
}

fn repeating<T: Copy>(count: usize, next: impl FnMut() -> T) -> Vec<T> {
    let period: Vec<T> = std::iter::repeat_with(next)
        .take(count.min(PERIOD))
        .collect();
    let mut values = period.repeat(count.div_ceil(PERIOD));
    values.truncate(count);
    values
}
