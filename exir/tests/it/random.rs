//! Random tensors and graphs.

use std::collections::BTreeSet;

use ptero_exir::{
    BinaryOp, Builder, Composite, Constant, Data, Element, Encoding, Error, Graph, NodeId, Op,
    PadMode, PoolKind, QuantizedWeight, ReduceKind, Tensor, TensorType, UnaryOp, WeightCodes,
    WeightFormat,
};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub struct Random(pub ChaCha8Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        *items.choose(&mut self.0).unwrap()
    }

    /// Indices are 0 or 1.
    pub fn tensor(&mut self, ty: &TensorType) -> Tensor {
        let (count, rng) = (ty.element_count() as usize, &mut self.0);
        let data = match ty.element {
            Element::F32 => Data::F32((0..count).map(|_| rng.random_range(-2.0..2.0)).collect()),
            Element::I32 => Data::I32((0..count).map(|_| rng.random_range(0..2)).collect()),
            Element::U8(_) => Data::U8((0..count).map(|_| rng.random()).collect()),
            Element::U16(_) => Data::U16((0..count).map(|_| rng.random()).collect()),
            Element::Weight(format) => {
                let (lowest, highest) = format.code_range();
                let codes = (0..count).map(|_| rng.random_range(lowest..=highest));
                let blocks = match format {
                    WeightFormat::Block { size } => count / size,
                    WeightFormat::PerChannel { .. } | WeightFormat::Lattice(_) => 0,
                };
                Data::Weight(QuantizedWeight {
                    codes: match format.code_bits() {
                        16 => WeightCodes::I16(codes.map(|code| code as i16).collect()),
                        _ => WeightCodes::I8(codes.map(|code| code as i8).collect()),
                    },
                    channel_scales: (0..ty.shape[0])
                        .map(|_| rng.random_range(0.1..0.3) / highest as f32)
                        .collect(),
                    block_multipliers: (0..blocks).map(|_| rng.random_range(1..=16)).collect(),
                })
            }
        };
        Tensor::new(ty.clone(), data).unwrap()
    }

    pub fn inputs(&mut self, graph: &Graph) -> Vec<Tensor> {
        graph
            .inputs()
            .iter()
            .map(|&id| self.tensor(&graph[id].ty))
            .collect()
    }

    /// A graph that passes the verifier, with dead code, repeats, no-ops and empty axes.
    pub fn graph(&mut self) -> Graph {
        let mut builder = Builder::new("forward");
        let mut values = Vec::new();
        let mut computed = Vec::new();
        while computed.len() < 16 {
            if values.is_empty() || self.below(5) == 0 {
                let shape: Vec<usize> = (0..self.below(5)).map(|_| self.size()).collect();
                let element = self.element(None);
                values.push(self.leaf(&mut builder, element, &shape, 0.6));
            }
            let x = self.pick(&values);
            // The builder refuses what does not fit, and then another operator is tried.
            if let Ok(id) = self.node(&mut builder, x) {
                if builder.graph()[id].ty.element_count() < 500 {
                    values.push(id);
                }
                computed.push(id);
            }
        }
        let mut outputs: Vec<_> = computed
            .choose_multiple(&mut self.0, 5)
            .copied()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        outputs.shuffle(&mut self.0);
        builder.finish(&outputs).unwrap()
    }

    fn size(&mut self) -> usize {
        self.pick(&[0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 6])
    }

    /// A float or quantized element, of the same kind as `like`.
    fn element(&mut self, like: Option<Element>) -> Element {
        if like.map_or_else(|| self.0.random(), |like| like == Element::F32) {
            return Element::F32;
        }
        let range: f32 = self.0.random_range(2.0..8.0);
        if self.0.random() {
            Element::U8(Encoding {
                scale: range / 255.0,
                zero_point: self.0.random_range(100..150),
            })
        } else {
            Element::U16(Encoding {
                scale: range / 65535.0,
                zero_point: self.0.random_range(20_000..40_000),
            })
        }
    }

    fn leaf(
        &mut self,
        builder: &mut Builder,
        element: Element,
        shape: &[usize],
        input_chance: f64,
    ) -> NodeId {
        let name = format!("leaf.{}", builder.graph().len());
        if self.0.random_bool(input_chance) {
            return builder.input(&name, element, shape).unwrap();
        }
        builder
            .constant(
                &name,
                Constant::new(self.tensor(&TensorType::new(element, shape))),
            )
            .unwrap()
    }

    fn weight(&mut self, builder: &mut Builder, shape: &[usize]) -> NodeId {
        let size = shape[shape.len() - 1];
        let element = match self.below(6) {
            _ if shape.contains(&0) => Element::F32,
            0 | 1 => Element::F32,
            2 => Element::Weight(WeightFormat::Block {
                size: if size.is_multiple_of(2) { 2 } else { size },
            }),
            _ => Element::Weight(WeightFormat::PerChannel {
                bits: self.pick(&[4, 8, 16]),
            }),
        };
        self.leaf(builder, element, shape, 0.0)
    }

    fn node(&mut self, builder: &mut Builder, x: NodeId) -> Result<NodeId, Error> {
        let name = format!("node.{}", builder.graph().len());
        let node = builder.graph()[x].clone();
        let TensorType { element, mut shape } = node.ty.clone();
        let (rank, last) = (shape.len(), shape.last().copied().unwrap_or(1));
        let axis = self.below(rank.max(1));
        let mut pair = || [1 + self.below(2), 1 + self.below(2)];
        let (window, stride) = (pair(), pair());
        let (other, mut output) = (self.element(Some(element)), self.element(Some(element)));
        let (op, inputs) = match self.below(24) {
            0 => {
                let shape = [self.size(), last];
                (Op::Linear, vec![x, self.weight(builder, &shape)])
            }
            1 if rank == 4 => {
                let groups = self.pick(&[1, 2, last.max(1)]);
                let shape = [groups * self.size(), window[0], window[1], last / groups];
                let padding = window.map(|size| self.below(size));
                (
                    Op::Conv2d { stride, padding },
                    vec![x, self.weight(builder, &shape)],
                )
            }
            2 => (
                Op::Pool {
                    kind: self.pick(&[PoolKind::Max, PoolKind::Average]),
                    window,
                    stride,
                },
                vec![x],
            ),
            3 if rank >= 2 => {
                shape[rank - 2..].copy_from_slice(&[last, self.size()]);
                if rank > 2 {
                    shape[rank - 3] /= 1 + self.below(3);
                }
                (Op::MatMul, vec![x, self.leaf(builder, other, &shape, 0.5)])
            }
            4 | 5 => {
                let stretch = |&size: &usize| {
                    if size == 1 {
                        self.size()
                    } else {
                        self.pick(&[1, size])
                    }
                };
                let shape: Vec<usize> = shape[axis..].iter().map(stretch).collect();
                let y = self.leaf(builder, other, &shape, 0.5);
                let inputs = self.pick(&[[x, y], [y, x], [x, x]]);
                (
                    Op::Binary(self.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul])),
                    inputs.to_vec(),
                )
            }
            6 => (
                Op::Unary(self.pick(&[UnaryOp::Sigmoid, UnaryOp::Relu])),
                vec![x],
            ),
            7 => (Op::Softmax, vec![x]),
            8 => (
                Op::RmsNorm {
                    epsilon: self.0.random_range(1e-6..0.1),
                },
                vec![x, self.leaf(builder, other, &[last], 0.0)],
            ),
            9 if rank == 2 && shape[0] >= 2 => {
                let shape = [self.size(), 2];
                (
                    Op::Gather,
                    vec![x, self.leaf(builder, Element::I32, &shape, 0.5)],
                )
            }
            10 => {
                shape.shuffle(&mut self.0);
                shape.extend([1].repeat(self.below(2)));
                return builder.reshape(&name, x, &shape);
            }
            11 | 12 => {
                let mut permutation: Vec<usize> = (0..rank).collect();
                permutation.shuffle(&mut self.0);
                (Op::Transpose { permutation }, vec![x])
            }
            13 if rank > 0 => (
                Op::Slice {
                    axis,
                    start: self.below(2),
                    end: shape[axis].saturating_sub(self.below(2)),
                },
                vec![x],
            ),
            14 if rank > 0 => {
                shape[axis] = self.below(3);
                let y = self.leaf(builder, element, &shape, 0.5);
                (Op::Concat { axis }, [y, x, y][..2 + self.below(2)].to_vec())
            }
            15 => {
                let any = self.element(None);
                output = self.pick(&[element, any]);
                (Op::Convert, vec![x])
            }
            16 => {
                let kinds = [
                    ReduceKind::Sum,
                    ReduceKind::Mean,
                    ReduceKind::Max,
                    ReduceKind::Min,
                ];
                let kind = self.pick(&kinds);
                let axes = (0..rank).filter(|_| self.0.random()).collect();
                (Op::Reduce { kind, axes }, vec![x])
            }
            17 => {
                let mode = self.pick(&[PadMode::Zero, PadMode::Edge, PadMode::Reflect]);
                let pair = |_| [(); 2].map(|()| self.pick(&[0, 0, 0, 1, 2]));
                let widths = (0..rank).map(pair).collect();
                (Op::Pad { mode, widths }, vec![x])
            }
            18 => {
                let epsilon = self.0.random_range(1e-3..0.1);
                let [weight, bias] = [(); 2].map(|()| self.leaf(builder, other, &[last], 0.0));
                (Op::LayerNorm { epsilon }, vec![x, weight, bias])
            }
            // These two read a bounded value, so that every result is finite.
            19 => {
                let bounded = builder.sigmoid(&format!("{name}.bounded"), x)?;
                (Op::Unary(UnaryOp::Exp), vec![bounded])
            }
            20 => {
                let ty = TensorType::new(Element::F32, &shape[axis..]);
                let reals = self.tensor(&ty).into_real().into_iter();
                let reals = reals.map(|it| it + 0.25 * it.signum()).collect();
                let divisor = Tensor::from_real(TensorType::new(other, ty.shape), reals)?;
                let divisor = builder.constant(&format!("{name}.by"), Constant::new(divisor))?;
                (Op::Binary(BinaryOp::Div), vec![x, divisor])
            }
            21 => {
                let composite = self.pick(&[
                    Composite::Gelu,
                    Composite::GeluTanh,
                    Composite::SoftCap { cap: 1.5 },
                    Composite::L2Norm { epsilon: 1e-3 },
                ]);
                (Op::Composite(composite), vec![x])
            }
            _ if !node.inputs.is_empty() => {
                return builder.typed(&name, node.op, &node.inputs, node.ty);
            }
            _ => return Err(Error::external("no operator fits")),
        };
        let output = if op.moves_data() { element } else { output };
        builder.apply_as(&name, op, &inputs, output)
    }
}
