//! Reads a delegate's blob: a header, a flatbuffer, and perhaps constants.

use std::collections::{BTreeSet, HashMap};

use flatbuffers::{Vector, VerifierOptions};
use ptero_runtime::schema::limits::MAX_EXPANSION;

use crate::graph::{Binary, Bits, Data, Graph, Home, Kind, Node, Op, Scales, Unary, Value};
use crate::packed::BLOCK;
use crate::shape::{MAX_RANK, Shape};
use crate::{Error, wire};

/// Each value and each node takes two to four.
const MAX_TABLES: usize = 1 << 20;
/// Real keys are hashes or the names of weights.
const MAX_KEY_BYTES: usize = 1024;
/// The id of an operand that is left out.
const ABSENT: u32 = u32::MAX;
/// The only flag that is known: a product's second matrix is stored the other way round.
const TRANSPOSED: u32 = 1;

pub(crate) fn decode(blob: &[u8]) -> Result<Graph<'_>, Error> {
    let (description, inline) = split(blob)?;
    let root = verify(description)?;
    let mut decoder = Decoder::default();
    for constant in root.constants().into_iter().flatten() {
        decoder.constants.push(data(constant, inline)?);
    }
    let mut values = Vec::new();
    for value in root.values().into_iter().flatten() {
        values.push(decoder.value(value, values.len())?);
    }
    let mut nodes = Vec::new();
    for node in root.nodes().into_iter().flatten() {
        nodes.extend(decoder.node(node, &values)?);
    }
    let missing = decoder.missing.into_iter().collect();
    Ok(Graph {
        values,
        nodes,
        missing,
    })
}

fn part(bytes: &[u8], start: u64, len: u64) -> Result<&[u8], Error> {
    let range = usize::try_from(start).ok().zip(usize::try_from(len).ok());
    (range.and_then(|(start, len)| bytes.get(start..)?.get(..len)))
        .ok_or_else(|| Error::damaged("a part lies beyond its end"))
}

/// The flatbuffer and the constants. After four zeros, `XH00` and its own length, the header has
/// the offset and the length of each.
fn split(blob: &[u8]) -> Result<(&[u8], &[u8]), Error> {
    let version = |bytes: &[u8]| Error::Version(bytes.escape_ascii().to_string());
    let header = blob
        .get(..30)
        .ok_or_else(|| Error::damaged("it is cut short"))?;
    match &header[4..8] {
        b"XH00" => {}
        other @ [b'X', b'N' | b'H', ..] => return Err(version(other)),
        _ => return Err(Error::damaged("it lacks its header")),
    }
    let word = |at: usize| u64::from(bytemuck::pod_read_unaligned::<u32>(&header[at..at + 4]));
    let description = part(blob, word(10), word(14))?;
    let constants = match word(22) | word(26) << 32 {
        0 => &[],
        len => part(blob, word(18), len)?,
    };
    match part(description, 4, 4)? {
        b"XN01" => Ok((description, constants)),
        other @ [b'X', b'N', ..] => Err(version(other)),
        _ => Err(Error::damaged("its flatbuffer lacks its identifier")),
    }
}

fn verify(flatbuffer: &[u8]) -> Result<wire::Graph<'_>, Error> {
    let options = VerifierOptions {
        max_tables: MAX_TABLES,
        max_apparent_size: flatbuffer.len().saturating_mul(MAX_EXPANSION),
        ..VerifierOptions::default()
    };
    flatbuffers::root_with_opts::<wire::Graph<'_>>(&options, flatbuffer).map_err(|error| {
        let message = error.to_string();
        let first_line = message.lines().next().unwrap_or_default();
        Error::damaged(first_line.trim_end_matches(['.', ' ']))
    })
}

fn data<'a>(constant: wire::Constant<'a>, inline: &'a [u8]) -> Result<Data<'a>, Error> {
    match constant.key().unwrap_or_default() {
        "" => part(inline, constant.offset(), constant.size()).map(Data::Inline),
        key if key.len() <= MAX_KEY_BYTES => Ok(Data::Named(key)),
        _ => Err(Error::damaged("a constant's key is too long")),
    }
}

fn required<T>(table: Option<T>) -> Result<T, Error> {
    table.ok_or_else(|| Error::damaged("a table is missing"))
}

fn shape(sizes: Option<Vector<'_, u32>>) -> Result<Shape, Error> {
    Shape::new(sizes.into_iter().flatten().map(|size| size as usize))
        .ok_or_else(|| Error::damaged(format!("a shape has over {MAX_RANK} dimensions")))
}

#[derive(Default)]
struct Decoder<'a> {
    constants: Vec<Data<'a>>,
    /// The index of the value that has each id.
    indices: HashMap<u32, usize>,
    missing: BTreeSet<String>,
}

impl<'a> Decoder<'a> {
    fn lacks(&mut self, what: impl std::fmt::Display) {
        self.missing.insert(format!("XNNPACK's {what}"));
    }

    fn constant(&self, index: u32) -> Result<Option<Data<'a>>, Error> {
        match self.constants.get(index as usize) {
            _ if index == 0 => Ok(None),
            Some(&data) => Ok(Some(data)),
            None => Err(Error::damaged(format!("it has no constant {index}"))),
        }
    }

    fn value(&mut self, value: wire::Value<'a>, index: usize) -> Result<Value<'a>, Error> {
        let encoded = value.body_as_encoded_tensor();
        let tensor = required(encoded.map_or(value.body_as_tensor(), |it| it.tensor()))?;
        let id = tensor.id();
        if self.indices.insert(id, index).is_some() {
            return Err(Error::damaged(format!("two values have the id {id}")));
        }
        let argument = tensor.argument() as usize;
        let home = match (self.constant(tensor.constant())?, tensor.flags() & 3) {
            (None, 0) => Home::Internal,
            (None, 1) => Home::Input(argument),
            (None, 2) => Home::Output(argument),
            (Some(data), 0) => Home::Constant(data),
            _ => return Err(Error::damaged(format!("value {id} has two homes"))),
        };
        Ok(Value {
            kind: self.kind(tensor.datatype(), encoded)?,
            shape: shape(tensor.shape())?,
            home,
        })
    }

    /// A kind that this backend lacks is noted, and passes as floats.
    fn kind(
        &mut self,
        datatype: i16,
        encoded: Option<wire::EncodedTensor<'a>>,
    ) -> Result<Kind<'a>, Error> {
        const NAMES: [&str; 15] = [
            "invalid", "fp32", "fp16", "qint8", "quint8", "qint32", "qcint8", "qcint32", "qcint4",
            "qdint8", "qbint4", "qpint8", "int32", "pfp32", "bf16",
        ];
        let name = NAMES.get(datatype as usize).copied();
        let by_row = encoded.and_then(|it| it.encoding_as_by_row());
        let by_channel = encoded.and_then(|it| it.encoding_as_by_channel());
        let by_group = encoded.and_then(|it| it.encoding_as_by_group());
        let axis = by_channel
            .map(|it| it.axis())
            .or(by_group.map(|it| it.axis()));
        match (name, by_row, by_channel, by_group) {
            (Some("fp32"), ..) if encoded.is_none() => {}
            (Some("qdint8"), Some(encoding), ..) => match encoding.row_rank() {
                1 => return Ok(Kind::Rounded),
                _ => self.lacks("qdint8 tensors with one scale for many rows"),
            },
            _ if axis.is_some_and(|axis| axis != 0) => {
                self.lacks("weights with scales along a later axis");
            }
            (Some(name @ ("qcint8" | "qcint4")), _, Some(encoding), _) => {
                let bits = if name == "qcint8" {
                    Bits::Eight
                } else {
                    Bits::Four
                };
                let scales = self.scales(encoding.constant(), encoding.scales())?;
                return Ok(Kind::Weights {
                    bits,
                    group: None,
                    scales,
                });
            }
            (Some("qbint4"), .., Some(encoding)) => match usize::try_from(encoding.group()) {
                Ok(group @ 1..) if group.is_multiple_of(BLOCK) => {
                    let scales = self.scales(encoding.constant(), encoding.scales())?;
                    return Ok(Kind::Weights {
                        bits: Bits::Four,
                        group: Some(group),
                        scales,
                    });
                }
                _ => self.lacks(format_args!("weights in groups of {}", encoding.group())),
            },
            (Some(name), ..) => self.lacks(format_args!("{name} tensors")),
            (None, ..) => self.lacks(format_args!("tensors of type {datatype}")),
        }
        Ok(Kind::Float)
    }

    fn scales(&self, constant: u32, inline: Option<Vector<'a, f32>>) -> Result<Scales<'a>, Error> {
        Ok(match self.constant(constant)? {
            Some(data) => Scales::Stored(data),
            None => Scales::Inline(required(inline)?.bytes()),
        })
    }

    fn index(&self, id: u32) -> Result<usize, Error> {
        let index = self.indices.get(&id).copied();
        index.ok_or_else(|| Error::damaged(format!("no value has the id {id}")))
    }

    /// `None` for a node that this backend lacks.
    fn node(&mut self, node: wire::Node<'a>, values: &[Value<'a>]) -> Result<Option<Node>, Error> {
        let Some(Operation {
            op,
            inputs,
            output,
            flags,
        }) = operation(node)?
        else {
            match node.op_type().variant_name() {
                Some(name) => self.lacks(name),
                None => self.lacks(format_args!("node of kind {}", node.op_type().0)),
            }
            return Ok(None);
        };
        let unknown_flags = match op {
            Op::Linear { .. } | Op::MatMul { .. } => flags & !TRANSPOSED,
            _ => flags,
        };
        if unknown_flags != 0 {
            self.lacks(format_args!("node flags {unknown_flags:#x}"));
        }
        let inputs = inputs.into_iter().map(|id| self.index(id));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        if let Op::Linear { by_input } = op
            && let Kind::Weights { .. } = values[inputs[1]].kind
        {
            // An input of a type that is missing has been named already.
            if by_input {
                self.lacks("quantized weights that are stored transposed");
            } else if matches!(values[inputs[0]].kind, Kind::Float) && self.missing.is_empty() {
                self.lacks("quantized weights with float inputs");
            }
        }
        Ok(Some(Node {
            op,
            inputs,
            output: self.index(output)?,
            clamp: node.clamp().map(|range| (range.least(), range.greatest())),
        }))
    }
}

/// A node that still names its values by id.
struct Operation {
    op: Op,
    inputs: Vec<u32>,
    output: u32,
    flags: u32,
}

/// `None` for a kind of node that this backend lacks.
fn operation(node: wire::Node<'_>) -> Result<Option<Operation>, Error> {
    let found = |op, inputs: &[u32], output, flags| {
        let inputs = inputs.to_vec();
        Ok(Some(Operation {
            op,
            inputs,
            output,
            flags,
        }))
    };
    let one = |op, body: Option<wire::Unary<'_>>| {
        let body = required(body)?;
        found(op, &[body.input()], body.output(), body.flags())
    };
    let two = |op, body: Option<wire::Binary<'_>>| {
        let body = required(body)?;
        found(
            op,
            &[body.left(), body.right()],
            body.output(),
            body.flags(),
        )
    };
    let unary = |op, body| one(Op::Unary(op), body);
    let binary = |op, body| two(Op::Binary(op), body);
    let shaped = |op: fn(Shape) -> Op, body: Option<wire::Shaped<'_>>| {
        let body = required(body)?;
        found(
            op(shape(body.dims())?),
            &[body.input()],
            body.output(),
            body.flags(),
        )
    };
    let join = |count: usize, body: Option<wire::Join<'_>>| {
        let body = required(body)?;
        let axis = body.axis() as usize;
        let inputs = [
            body.first(),
            body.second(),
            body.third(),
            body.fourth(),
            body.fifth(),
        ];
        found(
            Op::Concatenate { axis },
            &inputs[..count],
            body.output(),
            body.flags(),
        )
    };
    match node.op_type() {
        wire::Op::NONE => Err(Error::damaged("a node is of no kind")),
        wire::Op::FullyConnected => {
            let body = required(node.op_as_fully_connected())?;
            let by_input = body.flags() & TRANSPOSED != 0;
            let inputs = [body.input(), body.weights(), body.bias()];
            let count = if body.bias() == ABSENT { 2 } else { 3 };
            found(
                Op::Linear { by_input },
                &inputs[..count],
                body.output(),
                body.flags(),
            )
        }
        wire::Op::MatMul => {
            let body = node.op_as_mat_mul();
            let transposed = required(body)?.flags() & TRANSPOSED != 0;
            two(Op::MatMul { transposed }, body)
        }
        wire::Op::Slice => {
            let body = required(node.op_as_slice())?;
            let starts = shape(body.starts())?;
            let sizes = shape(body.sizes())?;
            found(
                Op::Slice { starts, sizes },
                &[body.input()],
                body.output(),
                body.flags(),
            )
        }
        wire::Op::Softmax => one(Op::Softmax, node.op_as_softmax()),
        wire::Op::Reshape => shaped(Op::Reshape, node.op_as_reshape()),
        wire::Op::Transpose => shaped(Op::Transpose, node.op_as_transpose()),
        wire::Op::Join2 => join(2, node.op_as_join_2()),
        wire::Op::Join3 => join(3, node.op_as_join_3()),
        wire::Op::Join4 => join(4, node.op_as_join_4()),
        wire::Op::Join5 => join(5, node.op_as_join_5()),
        wire::Op::Add => binary(Binary::Add, node.op_as_add()),
        wire::Op::Divide => binary(Binary::Divide, node.op_as_divide()),
        wire::Op::Maximum => binary(Binary::Maximum, node.op_as_maximum()),
        wire::Op::Minimum => binary(Binary::Minimum, node.op_as_minimum()),
        wire::Op::Multiply => binary(Binary::Multiply, node.op_as_multiply()),
        wire::Op::Subtract => binary(Binary::Subtract, node.op_as_subtract()),
        wire::Op::Abs => unary(Unary::Abs, node.op_as_abs()),
        wire::Op::ApproximateGelu => unary(Unary::ApproximateGelu, node.op_as_approximate_gelu()),
        wire::Op::Ceiling => unary(Unary::Ceiling, node.op_as_ceiling()),
        wire::Op::Clamp => unary(Unary::Copy, node.op_as_clamp()),
        wire::Op::Convert => unary(Unary::Copy, node.op_as_convert()),
        wire::Op::Copy => unary(Unary::Copy, node.op_as_copy()),
        wire::Op::Cos => unary(Unary::Cos, node.op_as_cos()),
        wire::Op::Exp => unary(Unary::Exp, node.op_as_exp()),
        wire::Op::Floor => unary(Unary::Floor, node.op_as_floor()),
        wire::Op::Gelu => unary(Unary::Gelu, node.op_as_gelu()),
        wire::Op::Log => unary(Unary::Log, node.op_as_log()),
        wire::Op::Negate => unary(Unary::Negate, node.op_as_negate()),
        wire::Op::ReciprocalRoot => unary(Unary::ReciprocalRoot, node.op_as_reciprocal_root()),
        wire::Op::Root => unary(Unary::Root, node.op_as_root()),
        wire::Op::Sigmoid => unary(Unary::Sigmoid, node.op_as_sigmoid()),
        wire::Op::Sin => unary(Unary::Sin, node.op_as_sin()),
        wire::Op::Square => unary(Unary::Square, node.op_as_square()),
        wire::Op::Tanh => unary(Unary::Tanh, node.op_as_tanh()),
        _ => Ok(None),
    }
}
