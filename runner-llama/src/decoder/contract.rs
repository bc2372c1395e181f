//! Works out, from a program's signatures alone, how its language model is called.
//!
//! ExecuTorch changed this contract several times without a version number, and not every trait at
//! once. So each trait is read from the file by itself.

use ptero_runtime::schema::{ExecutionPlan, Tensor, Value};
use ptero_runtime::{Method, Program, ScalarType};

use super::cache::CacheLayout;
use crate::Error;

/// Far above any model's context, and small enough that no size computed from it overflows.
const MAX_CONTEXT: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;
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
    /// The scale and zero point of integer logits, if the file states them.
    pub logits_encoding: Option<(f32, i32)>,
    pub sliding_window: Option<usize>,
    /// Keys, then values. Empty if the method keeps its own cache.
    pub caches: Vec<CacheLayout>,
}

/// One method's arguments. The types are those of the bytes, whatever the file declares.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub name: &'static str,
    /// The tokens in one call.
    pub width: usize,
    /// The most earlier tokens that a call can attend to.
    pub slots: usize,
    pub tokens: ScalarType,
    /// One for the causal mask, and then one for a sliding window's.
    pub masks: Vec<ScalarType>,
    pub mask_rank: usize,
    pub positions: Option<ScalarType>,
    /// The type and rank of the first cache input.
    pub cache: Option<(ScalarType, usize)>,
    pub logits: ScalarType,
    /// Whether the file declares f32 for tensors whose bytes are integers.
    pub misdeclared: bool,
}

/// What one method says about the whole model.
struct Reading {
    signature: Signature,
    vocab: usize,
    caches: Vec<CacheLayout>,
}

impl Contract {
    /// Reads the contract from the file alone.
    pub fn detect(program: &Program) -> Result<Self, Error> {
        Self::detect_loaded(program, &[])
    }

    /// Reads the contract, and takes a delegate's word over the file's on a tensor's type.
    pub fn detect_loaded(program: &Program, loaded: &[Method]) -> Result<Self, Error> {
        let read = |name: &'static str| {
            let method = loaded.iter().find(|method| method.meta().name == name);
            let plan = program.method(name);
            let reading = plan.map(|plan| read(program, plan, name, method));
            reading.transpose().map_err(|problem| Error::Contract {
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
        let context = first.signature.slots + first.signature.width;
        let invalid = |problem: &str| Error::Contract {
            method: first.signature.name.into(),
            problem: problem.into(),
        };
        if let Some(other) = &prefill {
            let other_context = other.signature.slots + other.signature.width;
            if (other.vocab, other_context) != (first.vocab, context)
                || other.caches != first.caches
            {
                return Err(invalid(
                    "its context, vocabulary or cache differs from that of `prefill_forward`",
                ));
            }
        }
        let sliding_window = positive(program, "get_sliding_window");
        let mut readings = decode.iter().chain(&prefill);
        if sliding_window.is_none() && readings.any(|it| it.signature.masks.len() > 1) {
            return Err(invalid(
                "it takes two masks but has no `get_sliding_window`",
            ));
        }
        Ok(Self {
            context,
            vocab: first.vocab,
            caches: first.caches.clone(),
            logits_encoding: logits_encoding(program),
            sliding_window,
            decode: decode.map(|reading| reading.signature),
            prefill: prefill.map(|reading| reading.signature),
        })
    }

    pub fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.decode.iter().chain(&self.prefill)
    }

    /// The slots of the largest cache that a method takes.
    pub fn max_slots(&self) -> usize {
        self.signatures().map(|it| it.slots).max().unwrap_or(0)
    }

    /// The bytes of the cache and of every method's masks, new entries and logits.
    pub fn io_bytes(&self) -> u64 {
        let per_token: u64 = self.caches.iter().map(|it| it.bytes(1) as u64).sum();
        let own = self.signatures().map(|it| {
            let masks: usize = it.masks.iter().map(|mask| mask.size()).sum();
            let row = self.vocab * it.logits.size() + self.context * masks;
            (it.width as u64).saturating_mul(per_token + row as u64)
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
    name: &'static str,
    method: Option<&Method>,
) -> Result<Reading, String> {
    let inputs = tensors(plan, &plan.inputs, |index| method?.input_type(index))?;
    let outputs = tensors(plan, &plan.outputs, |index| method?.output_type(index))?;
    let ([tokens, rest @ ..], [logits, new @ ..]) = (&inputs[..], &outputs[..]) else {
        return Err("it has no inputs or no outputs".into());
    };
    let (true, &[1, width @ 1..=MAX_CONTEXT]) = (is_index(tokens), &tokens.shape[..]) else {
        return Err(format!(
            "its first input, {tokens}, is not a row of token ids"
        ));
    };
    if tokens.dynamic {
        return Err(
            "its shapes are dynamic, and the NPU needs ExecuTorch's `disable_dynamic_shape`".into(),
        );
    }
    let vocab = logits.shape.last().copied().unwrap_or(0);
    if !(1..=MAX_VOCAB).contains(&vocab) || logits.element_count() != width as u64 * vocab as u64 {
        return Err(format!(
            "its first output, {logits}, is not logits for {tokens}"
        ));
    }
    let mut signature = Signature {
        name,
        width,
        slots: 0,
        tokens: tokens.scalar_type,
        masks: Vec::new(),
        mask_rank: 0,
        positions: None,
        cache: None,
        logits: logits.scalar_type,
        misdeclared: false,
    };
    let caches = match rest {
        [] => return Err("it keeps no KV cache (ExecuTorch's `use_kv_cache`)".into()),
        [position] if is_index(position) && position.element_count() == 1 && width == 1 => {
            let context = positive(program, "get_max_context_len")
                .or_else(|| positive(program, "get_max_seq_len"))
                .filter(|&context| context <= MAX_CONTEXT)
                .ok_or("the file has no usable `get_max_seq_len`")?;
            signature.slots = context - 1;
            signature.positions = Some(position.scalar_type);
            Vec::new()
        }
        _ => {
            let types_known = method.is_some_and(|method| method.output_type(1).is_some());
            let float_cache = new
                .first()
                .is_some_and(|it| it.scalar_type == ScalarType::F32);
            // Before ExecuTorch 1.4 every file declares f32, and only its metadata says otherwise.
            let kv_bits = positive(program, "get_kv_io_bit_width");
            // The oldest have none of that, but a mask and caches of rank 3.
            let is_old = (rest.iter().take(1).chain(new)).any(|it| it.shape.len() == 3);
            let quantized = kv_bits.map_or(is_old, |bits| bits != 32);
            signature.misdeclared = float_cache && quantized && !types_known;
            read_static(rest, new, kv_bits, &mut signature)?
        }
    };
    use ScalarType::{F16, F32, U8, U16};
    let mut types = signature.masks.iter().chain(Some(&signature.logits));
    if let Some(other) = types.find(|it| !matches!(it, U8 | U16 | F16 | F32)) {
        return Err(format!(
            "a mask or logits of type {other} are not supported"
        ));
    }
    Ok(Reading {
        signature,
        vocab,
        caches,
    })
}

/// Reads what follows the tokens and the logits when the runner owns the cache.
fn read_static(
    inputs: &[Tensor],
    new: &[Tensor],
    kv_bits: Option<usize>,
    signature: &mut Signature,
) -> Result<Vec<CacheLayout>, String> {
    let width = signature.width;
    let mask = &inputs[0];
    let ([1, rows, context] | [1, 1, rows, context]) = mask.shape[..] else {
        return Err(format!(
            "its second input, {mask}, is not an attention mask"
        ));
    };
    if rows != width || !(width..=MAX_CONTEXT).contains(&context) {
        return Err(format!("its mask, {mask}, does not fit {width} tokens"));
    }
    let is_mask = |tensor: &&Tensor| tensor.shape == mask.shape && !is_index(tensor);
    let (masks, rest) = inputs.split_at(inputs.iter().take(2).take_while(is_mask).count());
    let slots = context - width;
    let caches = match rest {
        // A method as wide as the context has nothing earlier to attend to.
        [] if slots == 0 => rest,
        [positions, caches @ ..] if is_index(positions) && positions.shape == [1, width] => {
            signature.positions = Some(positions.scalar_type);
            caches
        }
        _ => return Err("it takes no positions after its mask".into()),
    };
    let expected = if slots == 0 { 0 } else { new.len() };
    if caches.len() != expected || !new.len().is_multiple_of(2) || (slots > 0 && new.is_empty()) {
        let (taken, returned) = (caches.len(), new.len());
        return Err(format!(
            "it takes {taken} cache tensors and returns {returned}"
        ));
    }

    let kv_integer = match kv_bits {
        Some(16) => ScalarType::U16,
        _ => ScalarType::U8,
    };
    let misdeclared = signature.misdeclared;
    let actual = |tensor: &Tensor, integer| match tensor.scalar_type {
        ScalarType::F32 if misdeclared => integer,
        declared => declared,
    };
    signature.slots = slots;
    signature.masks = masks.iter().map(|it| actual(it, ScalarType::U16)).collect();
    signature.mask_rank = mask.shape.len();
    signature.cache = new
        .first()
        .map(|it| (actual(it, kv_integer), it.shape.len()));
    if misdeclared && signature.logits == ScalarType::F32 {
        signature.logits = ScalarType::U16;
    }

    let layouts = new.iter().enumerate().map(|(index, entry)| {
        let from_end = if index < new.len() / 2 { 1 } else { 2 };
        let axis = (entry.shape.len().checked_sub(from_end))
            .filter(|&axis| entry.shape[axis] == width && entry.element_count() > 0)
            .ok_or_else(|| format!("its output {entry} is not a cache entry for {width} tokens"))?;
        let scalar = actual(entry, kv_integer);
        if let Some(cache) = caches.get(index) {
            let mut shape = entry.shape.clone();
            shape[axis] = slots;
            if cache.shape != shape || actual(cache, kv_integer) != scalar {
                return Err(format!("its cache {cache} does not fit its output {entry}"));
            }
        }
        Ok(CacheLayout {
            rows: entry.shape[..axis].iter().product(),
            cell: entry.shape[axis + 1..].iter().product::<usize>() * scalar.size(),
        })
    });
    layouts.collect()
}

fn is_index(tensor: &Tensor) -> bool {
    matches!(tensor.scalar_type, ScalarType::I32 | ScalarType::I64)
}
