//! How a program's language model is called: the roles of each method, held against its tensors.
//!
//! ptero's files state their roles. ExecuTorch changed its contract several times without a version
//! number, and not every trait at once, so each trait is read from the file by itself.

use ptero_runtime::schema::{ExecutionPlan, Tensor, Value};
use ptero_runtime::{Method, Program, ScalarType};

use super::executorch;
use super::own_cache::OwnCache;
use super::signature::{MAX_CONTEXT, Signature};
use super::state::Piece;
use crate::role::ShortRope;
use crate::{Error, Manifest, MethodRoles, Role};

const MAX_METHODS: usize = 64;
const MAX_IO_BYTES: u64 = 1 << 36;

/// How a program's language model is called.
#[derive(Clone, Debug)]
pub(crate) struct Contract {
    pub context: usize,
    pub vocab: usize,
    /// The method for one token at a time.
    pub decode: Option<Signature>,
    /// The method for a prompt. At least one of the two is there.
    pub prefill: Option<Signature>,
    /// Methods for shorter contexts and other widths, which only a manifest can name.
    pub others: Vec<Signature>,
    /// The scale and zero point of integer logits, if the file states them.
    pub logits_encoding: Option<(f32, i32)>,
    pub short_rope: Option<ShortRope>,
}

impl Contract {
    /// Reads the contract from the file alone.
    pub fn detect(program: &Program) -> Result<Self, Error> {
        Self::detect_loaded(program, &[])
    }

    /// Reads the contract, and takes a delegate's word over the file's on a tensor's type.
    pub fn detect_loaded(program: &Program, loaded: &[Method]) -> Result<Self, Error> {
        // Whoever needs the rest of a damaged manifest reports it.
        let manifest = Manifest::of(program).ok().flatten();
        let mut stated = manifest.map(|it| it.methods).unwrap_or_default();
        stated.retain(|roles| roles.network == MethodRoles::DECODER);
        let read = |name: &str| {
            let roles_of = |name: &str| stated.iter().find(|roles| roles.name == name);
            let roles = roles_of(&MethodRoles::ring_name(name)).or_else(|| roles_of(name));
            let called = roles.map_or(name, |roles| &roles.name);
            let method = loaded.iter().find(|method| method.meta().name == called);
            let signature = program.method(called).map(|plan| {
                let mut signature = read(program, plan, roles, method)?;
                signature.name = name.into();
                Ok(signature)
            });
            signature.transpose().map_err(|problem| Error::Contract {
                method: name.into(),
                problem,
            })
        };
        let prefill = read("prefill_forward")?;
        let decode = match read("kv_forward")? {
            None => read("forward")?,
            found => found,
        };
        let Some(first) = decode.as_ref().or(prefill.as_ref()) else {
            let methods = program.methods().iter().filter(|plan| !plan.is_metadata());
            return Err(Error::NoLanguageModel {
                methods: methods.take(8).map(|plan| plan.name.clone()).collect(),
            });
        };
        let model = |it: &Signature| (it.vocab, it.context(), it.pieces.clone());
        if prefill.as_ref().is_some_and(|it| model(it) != model(first)) {
            return Err(Error::Contract {
                method: first.name.clone(),
                problem: "its context, vocabulary or state differs from that of `prefill_forward`"
                    .into(),
            });
        }
        let mut others: Vec<Signature> = Vec::new();
        for roles in stated.iter().take(MAX_METHODS) {
            let mut known = decode.iter().chain(&prefill).chain(&others);
            // A later ptero may add methods that this one can do without.
            if known.any(|it| [&it.name, &it.method].contains(&&roles.name))
                || roles
                    .inputs
                    .iter()
                    .chain(&roles.outputs)
                    .any(|it| *it == Role::Unknown)
            {
                continue;
            }
            let fits = |it: &Signature| {
                (it.vocab, &it.pieces) == (first.vocab, &first.pieces)
                    && it.context() <= first.context()
                    && it.slots <= first.slots
                    && !it.keeps_own_cache()
            };
            others.push(
                read(&roles.name)?
                    .filter(fits)
                    .ok_or_else(|| Error::Contract {
                        method: roles.name.clone(),
                        problem: format!(
                            "the manifest names it, and it is missing or does not fit `{}`",
                            first.name
                        ),
                    })?,
            );
        }
        Ok(Self {
            context: first.context(),
            vocab: first.vocab,
            logits_encoding: logits_encoding(program),
            short_rope: stated.iter().find_map(|roles| roles.short_rope),
            decode,
            prefill,
            others,
        })
    }

    pub fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.decode.iter().chain(&self.prefill).chain(&self.others)
    }

    /// The values in a row of a picture, or 0 if the model takes none.
    pub fn picture_row_len(&self) -> usize {
        self.signatures()
            .next()
            .map_or(0, Signature::picture_row_len)
    }

    /// Whether the tokens' embeddings must come from another program.
    pub fn needs_token_table(&self) -> bool {
        self.signatures().any(|it| !it.takes_tokens())
    }

    /// The most earlier tokens that any method can follow.
    pub fn max_slots(&self) -> usize {
        self.signatures().map(|it| it.slots).max().unwrap_or(0)
    }

    /// Each piece of state, with the most slots that a method gives it. There are none if the
    /// method keeps its own cache.
    pub fn pieces(&self) -> impl Iterator<Item = (Piece, usize)> {
        let pieces = self.signatures().take(1).flat_map(|it| &it.pieces);
        pieces.enumerate().map(|(index, &piece)| {
            let slots = self.signatures().map(|it| it.piece_slots[index]).max();
            (piece, slots.unwrap_or(0))
        })
    }

    /// The bytes of the state when the context is full.
    pub fn state_bytes(&self) -> u64 {
        let bytes = |(piece, slots): (Piece, usize)| piece.layout.bytes(slots) as u64;
        self.pieces().map(bytes).sum()
    }

    /// The bytes of the state and of every method's other inputs and its outputs.
    pub fn io_bytes(&self) -> u64 {
        let own = (self.signatures()).flat_map(|it| it.input_bytes().chain(it.output_bytes()));
        (own.map(|bytes| bytes as u64)).fold(self.state_bytes(), u64::saturating_add)
    }
}

pub(super) fn positive(program: &Program, name: &str) -> Option<usize> {
    let value = program.metadata_value(name)?.as_int()?;
    usize::try_from(value).ok().filter(|&value| value > 0)
}

fn logits_encoding(program: &Program) -> Option<(f32, i32)> {
    let scale = program.metadata_value("get_logits_scale")?.as_double()? as f32;
    let zero_point = program.metadata_value("get_logits_zero_point");
    let zero_point = zero_point.and_then(Value::as_int).unwrap_or(0);
    (scale.is_finite() && scale > 0.0).then_some((scale, zero_point.try_into().ok()?))
}

fn tensors(
    plan: &ExecutionPlan,
    indices: &[usize],
    true_type: impl Fn(usize) -> Option<ScalarType>,
) -> Result<Vec<Tensor>, String> {
    let tensors: Option<Vec<_>> = indices.iter().map(|&it| plan.tensor(it).cloned()).collect();
    let mut tensors = tensors.ok_or("it takes or returns something other than tensors")?;
    let sizes = tensors.iter().map(Tensor::byte_len);
    if sizes.fold(0, u64::saturating_add) > MAX_IO_BYTES {
        return Err("its inputs or outputs take more than 64 GiB".into());
    }
    for (index, tensor) in tensors.iter_mut().enumerate() {
        if tensor.scalar_type == ScalarType::F32 {
            tensor.scalar_type = true_type(index).unwrap_or(ScalarType::F32);
        }
    }
    Ok(tensors)
}

fn read(
    program: &Program,
    plan: &ExecutionPlan,
    stated: Option<&MethodRoles>,
    method: Option<&Method>,
) -> Result<Signature, String> {
    let mut inputs = tensors(plan, &plan.inputs, |index| method?.input_type(index))?;
    let mut outputs = tensors(plan, &plan.outputs, |index| method?.output_type(index))?;
    let window = positive(program, "get_sliding_window");
    let roles = match stated {
        Some(roles) => roles.clone(),
        None => executorch::roles(&plan.name, &inputs, &outputs, window)?,
    };
    let types_known = stated.is_some() || method.is_some_and(|it| it.output_type(1).is_some());
    let misdeclared =
        !types_known && executorch::declare_integers(program, &mut inputs, &mut outputs);
    let context = positive(program, "get_max_context_len")
        .or_else(|| positive(program, "get_max_seq_len"))
        .filter(|&context| context <= MAX_CONTEXT);
    let own_cache = OwnCache::of(plan, &inputs, &outputs);
    let mut signature = Signature::new(&roles, &inputs, &outputs, own_cache, context)?;
    signature.misdeclared = misdeclared;
    Ok(signature)
}
