//! The roles of a decoder's inputs and outputs.
//!
//! A role gives its node's name. Names outlive every pass and the cache, so any form of a decoder
//! still tells its roles.

use ptero_exir::{Builder, Element, Error, Graph, NodeId};
use ptero_runner_llama::{MethodRoles, Role};

use super::names;

/// Adds the next input of a float decoder.
pub(super) fn input(g: &mut Builder, role: Role, shape: &[usize]) -> Result<NodeId, Error> {
    let element = match role {
        Role::Tokens | Role::Positions => Element::I32,
        _ => Element::F32,
    };
    g.input(&input_name(role), element, shape)
}

fn input_name(role: Role) -> String {
    match role {
        Role::Tokens => "tokens".into(),
        Role::Positions => "positions".into(),
        Role::Mask { window: None } => "mask".into(),
        Role::Mask { window: Some(size) } => format!("mask.window.{size}"),
        Role::Keys { layer, .. } => format!("layers.{layer}.key_cache"),
        Role::Values { layer, .. } => format!("layers.{layer}.value_cache"),
        other => unreachable!("no decoder takes {other:?}"),
    }
}

fn output_name(role: Role) -> Option<String> {
    match role {
        Role::Logits => Some(names::HEAD.into()),
        Role::Keys { layer, .. } => Some(format!("layers.{layer}.attention.key.new")),
        Role::Values { layer, .. } => Some(format!("layers.{layer}.attention.value.new")),
        _ => None,
    }
}

/// Every role whose name could be `name`, given the one number in it.
fn candidates(name: &str) -> [Role; 6] {
    let number = name.split('.').find_map(|part| part.parse().ok());
    let layer = number.unwrap_or(0);
    [
        Role::Tokens,
        Role::Positions,
        Role::Mask { window: number },
        Role::Keys {
            layer,
            window: None,
        },
        Role::Values {
            layer,
            window: None,
        },
        Role::Logits,
    ]
}

/// The role of the input `id`.
pub(crate) fn input_role(graph: &Graph, id: NodeId) -> Role {
    let name = &graph[id].name;
    let mut roles = candidates(name).into_iter();
    let role = roles.find(|&role| role != Role::Logits && input_name(role) == *name);
    role.unwrap_or(Role::Unknown)
}

/// The roles of a method, as the manifest stores them.
pub(crate) fn roles(method: &Graph) -> MethodRoles {
    let output = |&id: &NodeId| {
        let name = &method[id].name;
        if name == names::CAPPED_HEAD {
            return Role::Logits;
        }
        let mut roles = candidates(name).into_iter();
        let role = roles.find(|&role| output_name(role).as_ref() == Some(name));
        role.unwrap_or(Role::Unknown)
    };
    let inputs = method.inputs().iter().map(|&id| input_role(method, id));
    let outputs = method.outputs().iter().map(output);
    MethodRoles::new(method.name(), inputs.collect(), outputs.collect())
}
