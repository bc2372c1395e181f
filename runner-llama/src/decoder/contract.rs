//! How a program's language model is called: the roles of each method, held against its tensors.
//!
//! ptero's files state their roles. ExecuTorch changed its contract several times without a version
//! number, and not every trait at once, so each trait is read from the file by itself.

use ptero_runtime::schema::{ExecutionPlan, Tensor, Value};
use ptero_runtime::{Method, Program, ScalarType};

use super::cache::CacheLayout;
use super::guess;
use crate::role::ShortRope;
use crate::{Error, Manifest, MethodRoles, Role};

/// Far above any model's context, and small enough that no size computed from it overflows.
const MAX_CONTEXT: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;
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
    /// In the order of the outputs. Empty if the method keeps its own cache.
    pub caches: Vec<CacheLayout>,
    pub short_rope: Option<ShortRope>,
}

/// One method's arguments. The types are those of the bytes, whatever the file declares.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub name: String,
    /// The tokens in one call.
    pub width: usize,
    /// The most earlier tokens that a call can attend to.
    pub slots: usize,
    /// Caches come in the order of their new entries, which follow the logits.
    pub inputs: Vec<(Role, ScalarType)>,
    /// Zero if the method has no mask, and keeps its own cache.
    pub mask_rank: usize,
    /// The type and rank of the first cache.
    pub cache: Option<(ScalarType, usize)>,
    pub logits: ScalarType,
    /// Whether the file declares f32 for tensors whose bytes are integers.
    pub misdeclared: bool,
    vocab: usize,
    caches: Vec<CacheLayout>,
}

impl Signature {
    pub fn context(&self) -> usize {
        self.slots + self.width
    }

    /// The inputs that are written anew for each call, with their bytes.
    pub fn own_inputs(&self) -> impl Iterator<Item = (Role, ScalarType, usize)> {
        let own = self.inputs.iter().filter(|(role, _)| !role.is_cache());
        own.map(|&(role, scalar)| {
            let is_mask = matches!(role, Role::Mask { .. });
            let columns = if is_mask { self.context() } else { 1 };
            (role, scalar, self.width * columns * scalar.size())
        })
    }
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
            let method = loaded.iter().find(|method| method.meta().name == name);
            let roles = stated.iter().find(|roles| roles.name == name);
            let plan = program.method(name);
            let signature = plan.map(|plan| read(program, plan, roles, method));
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
        let model = |it: &Signature| (it.vocab, it.context(), it.caches.clone());
        if prefill.as_ref().is_some_and(|it| model(it) != model(first)) {
            return Err(Error::Contract {
                method: first.name.clone(),
                problem: "its context, vocabulary or cache differs from that of `prefill_forward`"
                    .into(),
            });
        }
        let mut others: Vec<Signature> = Vec::new();
        for roles in stated.iter().take(MAX_METHODS) {
            let mut known = decode.iter().chain(&prefill).chain(&others);
            // A later ptero may add methods that this one can do without.
            if known.any(|it| it.name == roles.name)
                || roles
                    .inputs
                    .iter()
                    .chain(&roles.outputs)
                    .any(|it| *it == Role::Unknown)
            {
                continue;
            }
            let fits = |it: &Signature| {
                (it.vocab, &it.caches) == (first.vocab, &first.caches)
                    && it.context() <= first.context()
                    && it.slots <= first.slots
                    && it.mask_rank > 0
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
            caches: first.caches.clone(),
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

    /// The slots of the largest cache that a method takes.
    pub fn max_slots(&self) -> usize {
        self.signatures().map(|it| it.slots).max().unwrap_or(0)
    }

    /// The bytes of the cache and of every method's masks, new entries and logits.
    pub fn io_bytes(&self) -> u64 {
        let per_token: u64 = self.caches.iter().map(|it| it.bytes(1) as u64).sum();
        let own = self.signatures().map(|it| {
            let inputs: u64 = it.own_inputs().map(|(.., bytes)| bytes as u64).sum();
            let row = per_token + (self.vocab * it.logits.size()) as u64;
            (it.width as u64).saturating_mul(row).saturating_add(inputs)
        });
        own.fold(per_token * self.max_slots() as u64, u64::saturating_add)
    }
}

fn positive(program: &Program, name: &str) -> Option<usize> {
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
        None => guess::roles(&plan.name, &inputs, &outputs, window)?,
    };
    let types_known = stated.is_some() || method.is_some_and(|it| it.output_type(1).is_some());
    let misdeclared = !types_known && declare_integers(program, &mut inputs, &mut outputs);
    let mut signature = check(&roles, &inputs, &outputs)?;
    signature.misdeclared = misdeclared;
    if signature.mask_rank == 0 {
        let context = positive(program, "get_max_context_len")
            .or_else(|| positive(program, "get_max_seq_len"))
            .filter(|&context| context <= MAX_CONTEXT);
        signature.slots = context.ok_or("the file has no usable `get_max_seq_len`")? - 1;
    }
    Ok(signature)
}

/// Before ExecuTorch 1.4 every file declares f32, and only its metadata says otherwise. Gives the
/// tensors of such a file the types of their bytes, and says whether it is one.
fn declare_integers(program: &Program, inputs: &mut [Tensor], outputs: &mut [Tensor]) -> bool {
    let (Some(mask), Some(entry)) = (inputs.get(1), outputs.get(1)) else {
        return false;
    };
    let kv_bits = positive(program, "get_kv_io_bit_width");
    // The oldest have none of that, but a mask and caches of rank 3.
    let is_old = mask.shape.len() == 3 || entry.shape.len() == 3;
    if entry.scalar_type != ScalarType::F32 || !kv_bits.map_or(is_old, |bits| bits != 32) {
        return false;
    }
    let first_cache = inputs.iter().rposition(is_index).filter(|&at| at > 0);
    let (own, caches) = inputs.split_at_mut(first_cache.unwrap_or(inputs.len()));
    let (logits, entries) = outputs.split_at_mut(1);
    let narrow = match kv_bits {
        Some(16) => ScalarType::U16,
        _ => ScalarType::U8,
    };
    let wide = own.iter_mut().chain(logits).map(|it| (it, ScalarType::U16));
    for (tensor, integer) in wide.chain(caches.iter_mut().chain(entries).map(|it| (it, narrow))) {
        if tensor.scalar_type == ScalarType::F32 {
            tensor.scalar_type = integer;
        }
    }
    true
}

/// Holds each tensor against its role.
fn check(roles: &MethodRoles, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Signature, String> {
    if (roles.inputs.len(), roles.outputs.len()) != (inputs.len(), outputs.len()) {
        let (taken, returned) = (inputs.len(), outputs.len());
        return Err(format!(
            "no decoder takes these {taken} tensors and returns {returned}"
        ));
    }
    let arguments = || roles.inputs.iter().copied().zip(inputs);
    let (Some((_, tokens)), [Role::Logits, cache_roles @ ..]) = (
        arguments().find(|(role, _)| *role == Role::Tokens),
        &roles.outputs[..],
    ) else {
        return Err("it takes no tokens, or its first output is not the logits".into());
    };
    let (true, &[1, width @ 1..=MAX_CONTEXT]) = (is_index(tokens), &tokens.shape[..]) else {
        return Err(format!("its input {tokens} is not a row of token ids"));
    };
    if tokens.dynamic {
        return Err(
            "its shapes are dynamic, and the NPU needs ExecuTorch's `disable_dynamic_shape`".into(),
        );
    }
    let logits = &outputs[0];
    let vocab = logits.shape.last().copied().unwrap_or(0);
    let has_rows = logits.element_count() == width as u64 * vocab as u64;
    if !(1..=MAX_VOCAB).contains(&vocab) || !has_rows || !is_real(logits) {
        return Err(format!(
            "its first output, {logits}, is not logits for {tokens}"
        ));
    }
    let mask = arguments().find(|(role, _)| matches!(role, Role::Mask { .. }));
    let mask_shape = mask.map_or(&[][..], |(_, mask)| &mask.shape);
    let slots = match *mask_shape {
        [] if inputs.len() == 1 => {
            return Err("it keeps no KV cache (ExecuTorch's `use_kv_cache`)".into());
        }
        [] if width == 1 && inputs.len() == 2 && cache_roles.is_empty() => 0,
        [1, rows, context] | [1, 1, rows, context]
            if rows == width && (width..=MAX_CONTEXT).contains(&context) =>
        {
            context - width
        }
        _ => return Err(format!("it takes no attention mask for {width} tokens")),
    };

    let mut caches = Vec::new();
    let mut cache_inputs = arguments().filter(|(role, _)| role.is_cache());
    for (&role, entry) in cache_roles.iter().zip(&outputs[1..]) {
        let from_end = 1 + usize::from(matches!(role, Role::Values { .. }));
        let axis = (entry.shape.len().checked_sub(from_end))
            .filter(|&axis| role.is_cache() && entry.shape[axis] == width)
            .filter(|_| entry.element_count() > 0)
            .ok_or_else(|| format!("its output {entry} is not a cache entry for {width} tokens"))?;
        let mut shape = entry.shape.clone();
        shape[axis] = slots;
        let fits = |(own, cache): (Role, &Tensor)| {
            (own, &cache.shape, cache.scalar_type) == (role, &shape, entry.scalar_type)
        };
        // A method as wide as the context has nothing earlier to attend to.
        if slots > 0 && !cache_inputs.next().is_some_and(fits) {
            return Err(format!("it takes no cache that fits its output {entry}"));
        }
        caches.push(CacheLayout {
            rows: shape[..axis].iter().product(),
            cell: shape[axis + 1..].iter().product::<usize>() * entry.scalar_type.size(),
        });
    }
    if cache_inputs.next().is_some() || (slots > 0 && caches.is_empty()) {
        return Err("its caches and its new entries do not pair up".into());
    }
    for (role, tensor) in arguments() {
        let fits = match role {
            Role::Tokens => tensor.shape == tokens.shape && is_index(tensor),
            Role::Positions => is_index(tensor) && tensor.element_count() == width as u64,
            Role::Mask { window } => {
                tensor.shape == mask_shape && is_real(tensor) && window != Some(0)
            }
            Role::Keys { window, .. } | Role::Values { window, .. } => window.is_none(),
            Role::State { .. } | Role::Valid | Role::Logits | Role::Data | Role::Unknown => {
                return Err("it takes an input that this ptero does not know; update ptero".into());
            }
        };
        if !fits {
            return Err(format!("its input {tensor} cannot serve as {role:?}"));
        }
    }
    Ok(Signature {
        name: roles.name.clone(),
        width,
        slots,
        inputs: (arguments().map(|(role, it)| (role, it.scalar_type))).collect(),
        mask_rank: mask_shape.len(),
        cache: (outputs.get(1)).map(|it| (it.scalar_type, it.shape.len())),
        logits: logits.scalar_type,
        misdeclared: false,
        vocab,
        caches,
    })
}

pub(super) fn is_index(tensor: &Tensor) -> bool {
    matches!(tensor.scalar_type, ScalarType::I32 | ScalarType::I64)
}

fn is_real(tensor: &Tensor) -> bool {
    use ScalarType::{F16, F32, U8, U16};
    matches!(tensor.scalar_type, U8 | U16 | F16 | F32)
}
