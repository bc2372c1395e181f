//! A small program with every kind of node and of weights. The fuzz target starts from it too.

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use ptero_runtime::ScalarType;
use ptero_runtime::schema::{
    BackendDelegate, ExecutionPlan, Instruction, ProgramBuilder, Storage, Tensor,
};

#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod wire {
    include!("../../src/graph_generated.rs");
}

use wire::Op;

const NONE: u32 = u32::MAX;
const INPUT: u32 = 1;
const OUTPUT: u32 = 2;
const TRANSPOSED: u32 = 1;
const FP32: i16 = 1;
const QCINT8: i16 = 6;
const QCINT4: i16 = 8;
const QDINT8: i16 = 9;
const QBINT4: i16 = 10;

type Encoding = (wire::Encoding, WIPOffset<UnionWIPOffset>);

/// Floats between -2 and 2 that follow no short pattern.
pub fn floats(count: usize) -> Vec<f32> {
    (0..count)
        .map(|at| ((at * at * 31 + at * 7) % 1009) as f32 / 252.3 - 1.999)
        .collect()
}

#[derive(Default)]
struct Builder {
    flat: FlatBufferBuilder<'static>,
    values: Vec<WIPOffset<wire::Value<'static>>>,
    nodes: Vec<WIPOffset<wire::Node<'static>>>,
    program: ProgramBuilder,
    /// The offset, the size and the key of each constant after the first, which stands for none.
    constants: Vec<(u64, u64, Option<String>)>,
    data: Vec<u8>,
    /// The id and the shape of the one input, then of each output.
    arguments: Vec<(u32, Vec<u32>)>,
}

impl Builder {
    fn value(
        &mut self,
        datatype: i16,
        shape: &[u32],
        flags: u32,
        data: &[u8],
        encoding: Option<Encoding>,
    ) -> u32 {
        let id = self.values.len() as u32;
        let mut args = wire::TensorArgs {
            datatype,
            rank: shape.len() as u32,
            shape: Some(self.flat.create_vector(shape)),
            constant: 0,
            argument: NONE,
            flags,
            id,
        };
        if flags != 0 {
            args.argument = self.arguments.len() as u32;
            self.arguments.push((id, shape.into()));
        }
        if !data.is_empty() {
            // ExecuTorch frees the blob once the weights are packed, so floats cannot stay in it.
            let key = (datatype == FP32).then(|| format!("constant {id}"));
            let offset = self.data.len() as u64;
            match &key {
                Some(key) => _ = self.program.add_named_data(key, data.to_vec()),
                None => self.data.extend(data),
            }
            self.constants.push((offset, data.len() as u64, key));
            args.constant = self.constants.len() as u32;
        }
        let tensor = wire::Tensor::create(&mut self.flat, &args);
        let (body_type, body) = match encoding {
            None => (wire::ValueBody::Tensor, tensor.as_union_value()),
            Some((encoding_type, encoding)) => {
                let args = wire::EncodedTensorArgs {
                    tensor: Some(tensor),
                    encoding_type,
                    encoding: Some(encoding),
                };
                let encoded = wire::EncodedTensor::create(&mut self.flat, &args);
                (wire::ValueBody::EncodedTensor, encoded.as_union_value())
            }
        };
        let args = wire::ValueArgs {
            body_type,
            body: Some(body),
        };
        self.values.push(wire::Value::create(&mut self.flat, &args));
        id
    }

    fn output(&mut self, shape: &[u32]) -> u32 {
        self.value(FP32, shape, OUTPUT, &[], None)
    }

    fn constant(&mut self, shape: &[u32]) -> u32 {
        let floats = floats(shape.iter().product::<u32>() as usize);
        self.value(FP32, shape, 0, bytemuck::cast_slice(&floats), None)
    }

    fn weights(&mut self, datatype: i16, shape @ [rows, depth]: [u32; 2]) -> u32 {
        let count = if datatype == QBINT4 {
            rows * depth / 32
        } else {
            rows
        };
        let scales: Vec<_> = floats(count as usize)
            .iter()
            .map(|it| (it + 3.0) / 500.0)
            .collect();
        let scales = Some(self.flat.create_vector(&scales));
        let encoding = if datatype == QBINT4 {
            let args = wire::ByGroupArgs {
                scales,
                group: 32,
                ..Default::default()
            };
            (
                wire::Encoding::ByGroup,
                wire::ByGroup::create(&mut self.flat, &args).as_union_value(),
            )
        } else {
            let args = wire::ByChannelArgs {
                scales,
                ..Default::default()
            };
            (
                wire::Encoding::ByChannel,
                wire::ByChannel::create(&mut self.flat, &args).as_union_value(),
            )
        };
        let len = rows * depth / if datatype == QCINT8 { 1 } else { 2 };
        let codes: Vec<_> = floats(len as usize)
            .iter()
            .map(|it| (it * 63.0) as i8 as u8)
            .collect();
        self.value(datatype, &shape, 0, &codes, Some(encoding))
    }

    fn node<T>(&mut self, op_type: Op, body: WIPOffset<T>) {
        let range = wire::ClampArgs {
            least: -0.5,
            greatest: 1.0,
        };
        let clamp = matches!(op_type, Op::Clamp | Op::Subtract)
            .then(|| wire::Clamp::create(&mut self.flat, &range));
        let args = wire::NodeArgs {
            op_type,
            op: Some(body.as_union_value()),
            clamp,
        };
        self.nodes.push(wire::Node::create(&mut self.flat, &args));
    }

    fn unary(&mut self, op: Op, input: u32, output: u32) {
        let body = wire::Unary::create(
            &mut self.flat,
            &wire::UnaryArgs {
                input,
                output,
                flags: 0,
            },
        );
        self.node(op, body);
    }

    fn binary(&mut self, op: Op, [left, right]: [u32; 2], flags: u32, shape: &[u32]) {
        let args = wire::BinaryArgs {
            left,
            right,
            output: self.output(shape),
            flags,
        };
        let body = wire::Binary::create(&mut self.flat, &args);
        self.node(op, body);
    }

    fn linear(&mut self, [input, weights, bias]: [u32; 3], flags: u32, shape: &[u32]) {
        let args = wire::FullyConnectedArgs {
            input,
            weights,
            bias,
            output: self.output(shape),
            flags,
        };
        let body = wire::FullyConnected::create(&mut self.flat, &args);
        self.node(Op::FullyConnected, body);
    }

    fn shaped(&mut self, op: Op, input: u32, dims: &[u32], shape: &[u32]) {
        let args = wire::ShapedArgs {
            rank: dims.len() as u32,
            dims: Some(self.flat.create_vector(dims)),
            input,
            output: self.output(shape),
            flags: 0,
        };
        let body = wire::Shaped::create(&mut self.flat, &args);
        self.node(op, body);
    }

    fn blob(mut self) -> Vec<u8> {
        let flat = &mut self.flat;
        let constants =
            [(0, 0, None)]
                .into_iter()
                .chain(self.constants)
                .map(|(offset, size, key)| {
                    let key = key.map(|key| flat.create_string(&key));
                    wire::Constant::create(flat, &wire::ConstantArgs { offset, size, key })
                });
        let constants: Vec<_> = constants.collect();
        let ids: Vec<_> = self.arguments.iter().map(|(id, _)| *id).collect();
        let args = wire::GraphArgs {
            nodes: Some(flat.create_vector(&self.nodes)),
            values: Some(flat.create_vector(&self.values)),
            argument_count: ids.len() as u32,
            inputs: Some(flat.create_vector(&ids[..1])),
            outputs: Some(flat.create_vector(&ids[1..])),
            constants: Some(flat.create_vector(&constants)),
        };
        let root = wire::Graph::create(flat, &args);
        wire::finish_graph_buffer(flat, root);
        let description = flat.finished_data();
        let data_start = (32 + description.len()).next_multiple_of(16);
        let words = [32, description.len(), data_start, self.data.len(), 0]
            .map(|it| (it as u32).to_le_bytes());
        let mut blob = [
            b"\0\0\0\0XH00\x1E\0",
            words.as_flattened(),
            &[0; 2],
            description,
        ]
        .concat();
        blob.resize(data_start, 0);
        blob.extend(self.data);
        blob
    }

    fn program(mut self) -> Vec<u8> {
        let mut program = std::mem::take(&mut self.program);
        let mut plan = ExecutionPlan::new("forward");
        let mut args = Vec::new();
        for (_, shape) in &self.arguments {
            let shape: Vec<_> = shape.iter().map(|&size| size as usize).collect();
            args.push(plan.add_value(Tensor::new(ScalarType::F32, shape, Storage::Unplanned)));
        }
        plan.inputs = args[..1].into();
        plan.outputs = args[1..].into();
        plan.instructions
            .push(Instruction::DelegateCall { delegate: 0, args });
        plan.delegates.push(BackendDelegate {
            id: "XnnpackBackend".into(),
            blob: program.add_data(self.blob()),
            compile_specs: Vec::new(),
        });
        program.add_method(plan).to_vec().unwrap()
    }
}

/// A program whose `forward` takes `f32[2, 3, 64]`, and has an output for each node.
pub fn every_node() -> Vec<u8> {
    const X: [u32; 3] = [2, 3, 64];
    let mut graph = Builder::default();
    let x = graph.value(FP32, &X, INPUT, &[], None);
    let positive = graph.value(FP32, &X, 0, &[], None);
    graph.unary(Op::Exp, x, positive);
    let anywhere = [
        Op::Abs,
        Op::ApproximateGelu,
        Op::Ceiling,
        Op::Clamp,
        Op::Copy,
        Op::Cos,
        Op::Floor,
        Op::Gelu,
        Op::Negate,
        Op::Sigmoid,
        Op::Sin,
        Op::Softmax,
        Op::Square,
        Op::Tanh,
    ];
    let above_zero = [Op::Log, Op::ReciprocalRoot, Op::Root];
    for (ops, input) in [(&anywhere[..], x), (&above_zero[..], positive)] {
        for &op in ops {
            let output = graph.output(&X);
            graph.unary(op, input, output);
        }
    }
    let column = graph.constant(&[3, 1]);
    for op in [
        Op::Add,
        Op::Divide,
        Op::Maximum,
        Op::Minimum,
        Op::Multiply,
        Op::Subtract,
    ] {
        graph.binary(op, [column, positive], 0, &X);
    }
    graph.binary(Op::MatMul, [x, positive], TRANSPOSED, &[2, 3, 3]);
    let matrices = graph.constant(&[2, 64, 5]);
    graph.binary(Op::MatMul, [x, matrices], 0, &[2, 3, 5]);

    graph.shaped(Op::Reshape, x, &[4, 0], &[4, 96]);
    graph.shaped(Op::Transpose, x, &[2, 0, 1], &[64, 2, 3]);
    let args = wire::SliceArgs {
        rank: 3,
        starts: Some(graph.flat.create_vector(&[0_u32, 1, 5])),
        sizes: Some(graph.flat.create_vector(&[2_u32, 2, 7])),
        input: x,
        output: graph.output(&[2, 2, 7]),
        flags: 0,
    };
    let slice = wire::Slice::create(&mut graph.flat, &args);
    graph.node(Op::Slice, slice);
    for (op, count) in [Op::Join2, Op::Join3, Op::Join4, Op::Join5]
        .into_iter()
        .zip(2..)
    {
        let args = wire::JoinArgs {
            axis: 1,
            first: x,
            second: positive,
            third: positive,
            fourth: x,
            fifth: positive,
            output: graph.output(&[2, 3 * count, 64]),
            flags: 0,
        };
        let join = wire::Join::create(&mut graph.flat, &args);
        graph.node(op, join);
    }

    let bias = graph.constant(&[18]);
    for (shape, flags) in [([18, 64], 0), ([64, 18], TRANSPOSED)] {
        let weights = graph.constant(&shape);
        graph.linear([x, weights, bias], flags, &[2, 3, 18]);
    }
    for (datatype, bias) in [(QCINT8, bias), (QCINT4, NONE), (QBINT4, bias)] {
        let by_row = wire::ByRow::create(&mut graph.flat, &wire::ByRowArgs { row_rank: 1 });
        let rounded = graph.value(
            QDINT8,
            &X,
            0,
            &[],
            Some((wire::Encoding::ByRow, by_row.as_union_value())),
        );
        graph.unary(Op::Convert, x, rounded);
        let weights = graph.weights(datatype, [18, 64]);
        graph.linear([rounded, weights, bias], 0, &[2, 3, 18]);
    }
    graph.program()
}
