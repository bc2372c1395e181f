//! The parser. It works line by line and never recurses, and the builder checks every type.

use super::operator::parse_operator;
use super::tokens::Tokens;
use super::{MAX_LINE_BYTES, MAX_TEXT_BYTES};
use crate::{
    Builder, Constant, Data, Element, Encoding, Error, Graph, NodeId, Op, Tensor, TensorType,
    WeightFormat,
};

/// Like [`Resolver`](super::Resolver), and also gets the file that the text names.
type FileResolver<'a> = dyn FnMut(&str, &TensorType, Option<&str>) -> Result<Constant, Error> + 'a;

enum State {
    Outside,
    Nodes(Builder),
    Returned(Graph),
}

pub(crate) fn parse_with_files(
    text: &str,
    resolve: &mut FileResolver,
) -> Result<Vec<Graph>, Error> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Error::Parse {
            line: 1,
            message: format!("the text is longer than {MAX_TEXT_BYTES} bytes"),
        });
    }
    let mut graphs = Vec::new();
    let mut state = State::Outside;
    let mut line = 0;
    for content in text.trim_start_matches('\u{feff}').lines() {
        line += 1;
        state = parse_line(content, state, &mut graphs, resolve)
            .map_err(|message| Error::Parse { line, message })?;
    }
    match state {
        State::Outside => Ok(graphs),
        _ => Err(Error::Parse {
            line,
            message: "the text ends inside a graph".into(),
        }),
    }
}

fn parse_line(
    line: &str,
    state: State,
    graphs: &mut Vec<Graph>,
    resolve: &mut FileResolver,
) -> Result<State, String> {
    if line.len() > MAX_LINE_BYTES {
        return Err(format!("the line is longer than {MAX_LINE_BYTES} bytes"));
    }
    let start = Tokens::new(line);
    let mut tokens = start;
    let next = match state {
        state if tokens.is_empty() => state,
        State::Outside => {
            if tokens.word() != Ok("graph") {
                return Err(start.expected("`graph`"));
            }
            let name = tokens.string()?;
            tokens.expect('{')?;
            State::Nodes(Builder::new(&name))
        }
        State::Nodes(mut builder) => match (tokens.word(), tokens.take('=')) {
            (Ok(name), true) => {
                parse_node(name, &mut tokens, &mut builder, resolve)?;
                State::Nodes(builder)
            }
            (Ok("return"), false) => {
                let outputs = if tokens.is_empty() {
                    Vec::new()
                } else {
                    parse_names(&mut tokens, &builder)?
                };
                State::Returned(builder.finish(&outputs).map_err(message)?)
            }
            _ => return Err(start.expected("`name = ...` or `return`")),
        },
        State::Returned(graph) => {
            tokens.expect('}')?;
            graphs.push(graph);
            State::Outside
        }
    };
    tokens.end().map(|()| next)
}

fn parse_node(
    name: &str,
    tokens: &mut Tokens,
    builder: &mut Builder,
    resolve: &mut FileResolver,
) -> Result<NodeId, String> {
    let operator = tokens.word()?;
    if operator == "constant" {
        let (constant, ty) = parse_constant(name, tokens, resolve)?;
        return builder
            .typed(name, Op::Constant(constant), &[], ty)
            .map_err(message);
    }
    let mut inputs = Vec::new();
    if tokens.take('(') {
        inputs = parse_names(tokens, builder)?;
        tokens.expect(')')?;
    }
    let op = parse_operator(operator, tokens)?;
    tokens.expect(':')?;
    builder
        .typed(name, op, &inputs, tensor_type(tokens)?)
        .map_err(message)
}

fn parse_constant(
    name: &str,
    tokens: &mut Tokens,
    resolve: &mut FileResolver,
) -> Result<(Constant, TensorType), String> {
    // The values can be read only when their type, which follows them, is known.
    let values = tokens.take_key("values").then_some(*tokens);
    let mut file = None;
    if values.is_some() {
        tokens.numbers::<f64>()?;
    } else if tokens.take_key("file") {
        file = Some(tokens.string()?);
    }
    tokens.expect(':')?;
    let ty = tensor_type(tokens)?;
    let Some(mut values) = values else {
        // A resolver is never asked for a type that no graph can hold.
        Builder::new("")
            .input(name, Element::F32, &ty.shape)
            .map_err(message)?;
        return Ok((resolve(name, &ty, file.as_deref()).map_err(message)?, ty));
    };
    let data = match ty.element {
        Element::F32 => Data::F32(values.numbers()?),
        Element::I32 => Data::I32(values.numbers()?),
        Element::U8(_) => Data::U8(values.numbers()?),
        Element::U16(_) => Data::U16(values.numbers()?),
        Element::Weight(_) => {
            return Err("a quantized weight cannot have its values in the text".into());
        }
    };
    Ok((
        Constant::new(Tensor::new(ty.clone(), data).map_err(message)?),
        ty,
    ))
}

fn parse_names(tokens: &mut Tokens, builder: &Builder) -> Result<Vec<NodeId>, String> {
    tokens.separated(|tokens| {
        let name = tokens.word()?;
        builder
            .graph()
            .find(name)
            .ok_or_else(|| format!("`{name}` is not defined above"))
    })
}

/// Reads a type that stands alone.
pub(crate) fn parse_type(text: &str) -> Result<TensorType, String> {
    let mut tokens = Tokens::new(text);
    let ty = tensor_type(&mut tokens)?;
    tokens.end().map(|()| ty)
}

fn tensor_type(tokens: &mut Tokens) -> Result<TensorType, String> {
    let start = *tokens;
    let element = match tokens.word().unwrap_or_default() {
        "f32" => Element::F32,
        "i32" => Element::I32,
        "u8" => Element::U8(encoding(tokens)?),
        "u16" => Element::U16(encoding(tokens)?),
        word => Element::Weight(
            weight_format(word).ok_or_else(|| start.expected("a type such as `f32[2, 3]`"))?,
        ),
    };
    Ok(TensorType::new(element, tokens.numbers()?))
}

fn encoding(tokens: &mut Tokens) -> Result<Encoding, String> {
    tokens.expect('(')?;
    let scale = tokens.number()?;
    tokens.expect(',')?;
    let zero_point = tokens.number()?;
    tokens.expect(')').map(|()| Encoding { scale, zero_point })
}

fn weight_format(word: &str) -> Option<WeightFormat> {
    let mut lattices = crate::Lattice::ALL.map(WeightFormat::Lattice).into_iter();
    if let Some(lattice) = lattices.find(|it| it.to_string() == word) {
        return Some(lattice);
    }
    Some(match word.strip_prefix("int") {
        Some(bits) => WeightFormat::PerChannel {
            bits: bits.parse().ok()?,
        },
        None => WeightFormat::Block {
            size: word.strip_prefix("lpbq")?.parse().ok()?,
        },
    })
}

fn message(error: Error) -> String {
    error.to_string()
}
