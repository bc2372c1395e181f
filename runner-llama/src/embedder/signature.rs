//! How each method of an encoder is called: its roles, held against its tensors.

use ptero_runtime::{MethodMeta, Program, TensorInfo};

use super::EncoderConfig;
use crate::{Error, Manifest, ManifestError, MethodRoles, Role};

const MAX_METHODS: usize = 64;
const MAX_TOKENS: usize = 1 << 15;
/// For the inputs and outputs of all methods together.
const MAX_IO_BYTES: u64 = 16 << 30;
/// The widest element of an input or an output.
const ELEMENT_BYTES: u64 = 8;

#[derive(Debug)]
pub(crate) struct Signature {
    pub name: String,
    /// The tokens in one call.
    pub len: usize,
    pub inputs: Vec<Role>,
    elements: u64,
}

impl Signature {
    /// The encoder's methods, shortest first. The last one holds the longest text.
    pub fn all(
        program: &Program,
        manifest: &Manifest,
        config: &EncoderConfig,
    ) -> Result<Vec<Self>, Error> {
        let damaged = |how: &str| Err(ManifestError::Damaged(how.into()).into());
        let stated = (manifest.methods.iter()).filter(|it| it.network == EncoderConfig::NETWORK);
        if stated.clone().count() > MAX_METHODS {
            return damaged("its encoder has over 64 methods");
        }
        let mut signatures = Vec::new();
        for roles in stated {
            let meta = MethodMeta::new(program, &roles.name)?;
            let signature = Self::read(roles, &meta, config.hidden_size);
            signatures.push(signature.map_err(|problem| misfit(&roles.name, problem))?);
        }
        signatures.sort_by_key(|signature| signature.len);
        let longest = signatures.last().map_or(0, |signature| signature.len);
        if !(1..=longest).contains(&config.max_tokens) {
            return damaged("no method of its encoder holds the longest text");
        }
        let elements = (signatures.iter().map(|it| it.elements)).fold(0, u64::saturating_add);
        let bytes = elements.saturating_mul(ELEMENT_BYTES);
        if bytes > MAX_IO_BYTES {
            let cause = "no real model needs over 16 GiB, so the file is probably damaged".into();
            return Err(Error::Allocation { bytes, cause });
        }
        Ok(signatures)
    }

    fn read(roles: &MethodRoles, meta: &MethodMeta, hidden_size: usize) -> Result<Self, String> {
        let [output] = &meta.outputs[..] else {
            return Err("it must have one output".into());
        };
        if roles.outputs != [Role::Hidden] || roles.inputs.len() != meta.inputs.len() {
            return Err("its roles do not match its inputs and outputs".into());
        }
        let inputs = || roles.inputs.iter().zip(&meta.inputs);
        let tokens = inputs().find(|(role, _)| **role == Role::Tokens);
        let len = tokens.map_or(0, |(_, info)| count(info));
        if !(1..=MAX_TOKENS as u64).contains(&len) {
            return Err(format!("it must take from 1 to {MAX_TOKENS} tokens"));
        }
        if !(roles.inputs.iter()).any(|role| matches!(role, Role::Mask { .. })) {
            return Err("it has no mask, which keeps texts and padding apart".into());
        }
        let mut elements = len.saturating_mul(hidden_size as u64);
        if count(output) != elements {
            return Err(format!("its output is {output}, not rows of {hidden_size}"));
        }
        for (role, info) in inputs() {
            let wanted = match role {
                Role::Tokens | Role::TokenTypes | Role::Positions | Role::Valid => len,
                Role::Mask { .. } => len * len,
                _ => return Err(format!("an input has the role {role:?}")),
            };
            if count(info) != wanted {
                return Err(format!("its input {role:?} is {info}, for {len} tokens"));
            }
            elements = elements.saturating_add(wanted);
        }
        Ok(Self {
            name: roles.name.clone(),
            len: len as usize,
            inputs: roles.inputs.clone(),
            elements,
        })
    }
}

fn count(info: &TensorInfo) -> u64 {
    let sizes = info.shape.iter().map(|&size| size as u64);
    sizes.fold(1, u64::saturating_mul)
}

pub(super) fn misfit(method: &str, problem: impl std::fmt::Display) -> Error {
    Error::WrongModel(ptero_problem::problem!(
        "method `{method}` is not called like an encoder that ptero knows: {problem}";
        "update ptero, or export the model again with this one"
    ))
}
