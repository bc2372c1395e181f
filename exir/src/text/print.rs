//! The printer.

use std::fmt;

use super::operator::print_options;
use super::tokens::{is_word_char, quote};
use crate::{Constant, Data, Element, Error, Graph, NodeId};

/// How a constant's data appears.
pub(crate) enum ConstantText {
    Name,
    Values(String),
    File(String),
}

impl ConstantText {
    pub(super) fn values_if_small(constant: &Constant, max_elements: u64) -> Result<Self, Error> {
        let ty = constant.ty();
        if ty.element_count() > max_elements || matches!(ty.element, Element::Weight(_)) {
            return Ok(Self::Name);
        }
        Ok(match constant.load()?.data() {
            Data::F32(values) => Self::Values(format!("{values:?}")),
            Data::I32(values) => Self::Values(format!("{values:?}")),
            Data::U8(codes) => Self::Values(format!("{codes:?}")),
            Data::U16(codes) => Self::Values(format!("{codes:?}")),
            Data::Weight(_) => Self::Name,
        })
    }
}

type Describe<'a> = dyn FnMut(&str, &Constant) -> Result<ConstantText, Error> + 'a;

pub(crate) fn print_with(graph: &Graph, describe: &mut Describe) -> Result<String, Error> {
    let names = |ids: &[NodeId]| {
        ids.iter()
            .map(|&id| graph[id].name.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    };
    let is_word = !graph.name().is_empty() && graph.name().chars().all(is_word_char);
    let title = if is_word {
        graph.name().to_owned()
    } else {
        quote(graph.name())
    };
    let mut text = format!("graph {title} {{\n");
    for (_, node) in graph.nodes() {
        let operator = node.op.name();
        let options = print_options(&node.op);
        let details = match node
            .constant()
            .map(|constant| describe(&node.name, constant))
            .transpose()?
        {
            Some(ConstantText::Values(values)) => format!(" values={values}"),
            Some(ConstantText::File(path)) => format!(" file={}", quote(&path)),
            _ if node.inputs.is_empty() => String::new(),
            _ => format!("({}){options}", names(&node.inputs)),
        };
        text += &format!("  {} = {operator}{details} : {}\n", node.name, node.ty);
    }
    text += format!("  return {}", names(graph.outputs())).trim_end();
    Ok(text + "\n}\n")
}

/// The [text form](crate::text), with constants by name.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&print_with(self, &mut |_, _| Ok(ConstantText::Name)).map_err(|_| fmt::Error)?)
    }
}
