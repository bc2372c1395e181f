//! How one method is called: each of its tensors, held against its role.

use std::collections::{HashMap, HashSet};

use ptero_runtime::ScalarType;
use ptero_runtime::schema::Tensor;

use super::cache::CacheLayout;
use super::own_cache::OwnCache;
use super::state::{Piece, ring_len};
use crate::{MethodRoles, Role, StateKind};

/// Far above any model's context, and small enough that no size computed from it overflows.
pub(super) const MAX_CONTEXT: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;
const NO_CACHE: &str = "it keeps no KV cache (ExecuTorch's `use_kv_cache`)";
const UNKNOWN_ROLE: &str = "it has an input or output that this ptero does not know; update ptero";

/// One method's arguments. The types are those of the bytes, whatever the file declares.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub name: String,
    /// The method that is called, which may [stand in](MethodRoles::ring_name) for `name`.
    pub method: String,
    /// The tokens in one call.
    pub width: usize,
    /// The most earlier tokens that a call can follow.
    pub slots: usize,
    pub vocab: usize,
    pub inputs: Vec<Input>,
    /// The output that holds the logits. The others are the pieces of state, in their order.
    pub logits_output: usize,
    pub logits: ScalarType,
    /// The rows that the logits are declared with.
    logits_rows: usize,
    pub own_cache: Option<OwnCache>,
    pub pieces: Vec<Piece>,
    /// The slots in each row of each piece, as this method takes it.
    pub piece_slots: Vec<usize>,
    /// Zero if the method has no mask.
    pub mask_rank: usize,
    /// The type and rank of the first cache.
    pub cache: Option<(ScalarType, usize)>,
    /// Whether the file declares f32 for tensors whose bytes are integers.
    pub misdeclared: bool,
}

/// What an input is filled with.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Input {
    Tokens(ScalarType),
    Positions(ScalarType),
    Valid(ScalarType),
    LastToken(ScalarType),
    PictureRows {
        scalar: ScalarType,
        /// The values in a row.
        width: usize,
    },
    Mask {
        scalar: ScalarType,
        /// The slots of the caches that it is for, and their window if they are rings.
        slots: usize,
        ring: Option<usize>,
        window: Option<usize>,
    },
    /// The piece of state with this index.
    State(usize),
}

/// The slots that the masks give to the rings of each window, and under `None` to full caches.
type MaskSlots = HashMap<Option<usize>, usize>;

impl Signature {
    /// `context` is the file's, for a method whose tensors do not tell it.
    pub fn new(
        roles: &MethodRoles,
        inputs: &[Tensor],
        outputs: &[Tensor],
        own_cache: Option<OwnCache>,
        context: Option<usize>,
    ) -> Result<Self, String> {
        if (roles.inputs.len(), roles.outputs.len()) != (inputs.len(), outputs.len()) {
            return Err(format!(
                "no decoder takes these {} tensors and returns {}",
                inputs.len(),
                outputs.len()
            ));
        }
        let inputs: Vec<_> = roles.inputs.iter().copied().zip(inputs).collect();
        let mut outputs: Vec<_> = roles.outputs.iter().copied().zip(outputs).collect();
        let input = |wanted| inputs.iter().find(|(role, _)| *role == wanted);
        let tokens = input(Role::Tokens).or(input(Role::PictureRows));
        let logits_output = outputs.iter().position(|(role, _)| *role == Role::Logits);
        let (&(tokens_role, tokens), logits_output) =
            (tokens.zip(logits_output)).ok_or("it takes no tokens, or returns no logits")?;
        let declared_width = width_of(tokens_role, tokens)?;
        if tokens.dynamic && own_cache.is_none() {
            return Err(match inputs.len() {
                1 => NO_CACHE.into(),
                _ => "its shapes are dynamic, and it is not `forward(tokens, position)`".into(),
            });
        }
        let width = own_cache.map_or(declared_width, |it| it.width);
        let logits_rows = match own_cache {
            Some(own) if own.returns_last_row => 1,
            _ => declared_width,
        };
        let (_, logits) = outputs.remove(logits_output);
        let vocab = logits.shape.last().copied().unwrap_or(0);
        let has_rows = logits.element_count() == logits_rows as u64 * vocab as u64;
        if !(1..=MAX_VOCAB).contains(&vocab) || !has_rows || !is_real(logits) {
            return Err(format!("its output {logits} is not logits for {tokens}"));
        }

        let mask = (inputs.iter()).find(|(role, _)| matches!(role, Role::Mask { .. }));
        let cache = outputs.iter().find(|(role, _)| role.is_cache());
        let mut signature = Self {
            name: roles.name.clone(),
            method: roles.name.clone(),
            width,
            slots: 0,
            vocab,
            inputs: Vec::new(),
            logits_output,
            logits: logits.scalar_type,
            logits_rows,
            own_cache,
            pieces: Vec::new(),
            piece_slots: Vec::new(),
            mask_rank: mask.map_or(0, |(_, mask)| mask.shape.len()),
            cache: cache.map(|(_, it)| (it.scalar_type, it.shape.len())),
            misdeclared: false,
        };
        let mask_slots = signature.read_inputs(&inputs, &outputs)?;
        signature.read_state(&inputs, &outputs, &mask_slots)?;
        signature.check_completeness(&mask_slots)?;
        signature.slots = signature.most_earlier_tokens(&mask_slots, context)?;
        Ok(signature)
    }

    pub fn context(&self) -> usize {
        self.slots + self.rows_beyond_slots()
    }

    /// A method that keeps its own cache has a slot for every token of the context.
    fn rows_beyond_slots(&self) -> usize {
        if self.own_cache.is_some() {
            0
        } else {
            self.width
        }
    }

    /// The values in a row of a picture, or 0 if it takes none.
    pub fn picture_row_len(&self) -> usize {
        let width = |input: &Input| match *input {
            Input::PictureRows { width, .. } => Some(width),
            _ => None,
        };
        self.inputs.iter().find_map(width).unwrap_or(0)
    }

    /// Whether it takes ids. If not, the runner must look up the tokens' embeddings.
    pub fn takes_tokens(&self) -> bool {
        self.inputs.iter().any(|it| matches!(it, Input::Tokens(_)))
    }

    /// Whether one call gives the logits of each token, and can be undone from any of them.
    pub fn checks_drafts(&self) -> bool {
        self.own_cache.is_none_or(OwnCache::checks_drafts)
    }

    /// Whether the method has a cache inside it, which the runner can only reset.
    pub fn keeps_own_cache(&self) -> bool {
        self.mask_rank == 0 && self.pieces.is_empty()
    }

    /// The bytes of each input that is written anew for each call, and zero for the others.
    pub fn input_bytes(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().map(|&input| match input {
            Input::Tokens(scalar) | Input::Positions(scalar) | Input::Valid(scalar) => {
                self.width * scalar.size()
            }
            Input::LastToken(scalar) => scalar.size(),
            Input::Mask { scalar, slots, .. } => self.width * (slots + self.width) * scalar.size(),
            Input::PictureRows { scalar, width } => self.width * width * scalar.size(),
            Input::State(_) => 0,
        })
    }

    /// The bytes of each output.
    pub fn output_bytes(&self) -> Vec<usize> {
        let pieces = self.pieces.iter();
        let mut bytes: Vec<_> = pieces.map(|it| it.output_bytes(self.width)).collect();
        let logits = self.logits_rows * self.vocab * self.logits.size();
        bytes.insert(self.logits_output, logits);
        bytes
    }

    fn read_inputs(
        &mut self,
        inputs: &[(Role, &Tensor)],
        state: &[(Role, &Tensor)],
    ) -> Result<MaskSlots, String> {
        let width = self.width;
        let pieces: HashMap<_, _> = state.iter().map(|&(role, _)| role).zip(0..).collect();
        let kinds: HashSet<_> = state.iter().filter_map(|(role, _)| role.state()).collect();
        let mut mask_slots = MaskSlots::new();
        for &(role, tensor) in inputs {
            let scalar = tensor.scalar_type;
            let has_width = self.own_cache.is_some() || tensor.element_count() == width as u64;
            let is_row = is_index(tensor) && has_width;
            let input = match role {
                Role::Tokens => is_row.then_some(Input::Tokens(scalar)),
                Role::Positions => is_row.then_some(Input::Positions(scalar)),
                Role::Valid => is_row.then_some(Input::Valid(scalar)),
                Role::LastToken => (is_index(tensor) && tensor.element_count() == 1)
                    .then_some(Input::LastToken(scalar)),
                Role::PictureRows => match tensor.shape[..] {
                    [1, rows, values @ (1..)] if rows == width && is_real(tensor) => {
                        Some(Input::PictureRows {
                            scalar,
                            width: values,
                        })
                    }
                    _ => None,
                },
                Role::Mask { window } => {
                    let slots = slots_of_mask(tensor, width)?;
                    let ring = window.filter(|_| kinds.contains(&StateKind::Cache { window }));
                    let fits = *mask_slots.entry(ring).or_insert(slots) == slots
                        && is_real(tensor)
                        && window != Some(0)
                        && ring != Some(1);
                    fits.then_some(Input::Mask {
                        scalar,
                        slots,
                        ring,
                        window,
                    })
                }
                // Whether it has an output is checked with the state.
                Role::Keys { .. } | Role::Values { .. } | Role::State { .. } => {
                    Some(Input::State(*pieces.get(&role).unwrap_or(&usize::MAX)))
                }
                Role::TokenTypes | Role::Hidden => return Err(UNKNOWN_ROLE.into()),
                Role::Logits | Role::Data | Role::Unknown => return Err(UNKNOWN_ROLE.into()),
            };
            let misfit = || format!("its input {tensor} cannot serve as {role:?}");
            self.inputs.push(input.ok_or_else(misfit)?);
        }
        Ok(mask_slots)
    }

    /// Pairs each output of state with the input of the same role.
    fn read_state(
        &mut self,
        inputs: &[(Role, &Tensor)],
        outputs: &[(Role, &Tensor)],
        mask_slots: &MaskSlots,
    ) -> Result<(), String> {
        let width = self.width;
        let state_inputs = (inputs.iter().copied()).filter(|(role, _)| role.state().is_some());
        let mut unpaired = state_inputs.clone().count();
        let mut by_role: HashMap<_, _> = state_inputs.collect();
        for &(role, output) in outputs {
            let kind = role.state().ok_or(UNKNOWN_ROLE)?;
            let mut shape = output.shape.clone();
            let misfit = || format!("its output {output} is no state for {width} tokens");
            if output.element_count() == 0 {
                return Err(misfit());
            }
            let (rows, slots) = match kind {
                StateKind::Fixed => (1, 1),
                StateKind::Cache { window } => {
                    let slots = *mask_slots.get(&window).ok_or_else(|| no_mask(width))?;
                    let axis = token_axis(role, &shape).filter(|&axis| shape[axis] == width);
                    let axis = axis.ok_or_else(misfit)?;
                    shape[axis] = slots;
                    (shape[..axis].iter().product(), slots)
                }
            };
            match by_role.remove(&role) {
                Some(input) if input.shape == shape && input.scalar_type == output.scalar_type => {
                    unpaired -= 1;
                }
                // A method as wide as the context has nothing earlier to attend to.
                None if slots == 0 => {}
                _ => return Err(format!("it takes no state that fits its output {output}")),
            }
            let cells = rows * if kind == StateKind::Fixed { 1 } else { width };
            let cell = output.element_count() as usize / cells * output.scalar_type.size();
            self.pieces.push(Piece {
                role,
                kind,
                scalar: output.scalar_type,
                layout: CacheLayout { rows, cell },
            });
            self.piece_slots.push(slots);
        }
        match unpaired {
            0 => Ok(()),
            _ => Err("it takes state that it does not return".into()),
        }
    }

    fn check_completeness(&self, mask_slots: &MaskSlots) -> Result<(), String> {
        let has = |kind| self.pieces.iter().any(|piece| piece.kind == kind);
        let has_valid =
            (self.inputs.iter()).any(|it| matches!(it, Input::Valid(_) | Input::LastToken(_)));
        if self.keeps_own_cache() && self.inputs.len() == 1 {
            Err(NO_CACHE.into())
        } else if self.keeps_own_cache() != self.own_cache.is_some() {
            Err(no_mask(self.width))
        } else if mask_slots.get(&None) > Some(&0) && self.cache.is_none() {
            // Where every layer slides, that mask still gives the method's context.
            Err("it has a mask for a cache that it does not return".into())
        } else if has(StateKind::Fixed) && self.width > 1 && !has_valid {
            Err("it has fixed state, and no input that marks the padding".into())
        } else {
            Ok(())
        }
    }

    /// A full cache sets a limit, and so does a ring that is shorter than its window.
    fn most_earlier_tokens(
        &self,
        mask_slots: &MaskSlots,
        context: Option<usize>,
    ) -> Result<usize, String> {
        let limits = (mask_slots.iter())
            .filter(|&(&window, &slots)| slots < ring_len(window))
            .map(|(_, &slots)| slots);
        let stated = context
            .filter(|_| !mask_slots.contains_key(&None))
            .and_then(|context| context.checked_sub(self.rows_beyond_slots()));
        let least = limits.chain(stated).min();
        least.ok_or_else(|| "the file has no usable `get_max_seq_len`".into())
    }
}

fn width_of(role: Role, tokens: &Tensor) -> Result<usize, String> {
    match (role, &tokens.shape[..]) {
        (Role::Tokens, &[1, width @ 1..=MAX_CONTEXT]) if is_index(tokens) => Ok(width),
        (Role::PictureRows, &[1, width @ 1..=MAX_CONTEXT, _]) => Ok(width),
        _ => Err(format!("its input {tokens} is not a row of token ids")),
    }
}

fn slots_of_mask(mask: &Tensor, width: usize) -> Result<usize, String> {
    match mask.shape[..] {
        [1, rows, columns] | [1, 1, rows, columns]
            if rows == width && (width..=MAX_CONTEXT).contains(&columns) =>
        {
            Ok(columns - width)
        }
        _ => Err(no_mask(width)),
    }
}

fn no_mask(width: usize) -> String {
    format!("it takes no attention mask for {width} tokens")
}

/// The axis of a cache that has a slot for each token, as its role defines it.
fn token_axis(role: Role, shape: &[usize]) -> Option<usize> {
    let later_axes = usize::from(matches!(role, Role::Values { .. }));
    shape.len().checked_sub(1 + later_axes)
}

pub(super) fn is_index(tensor: &Tensor) -> bool {
    matches!(tensor.scalar_type, ScalarType::I32 | ScalarType::I64)
}

fn is_real(tensor: &Tensor) -> bool {
    use ScalarType::{F16, F32, U8, U16};
    matches!(tensor.scalar_type, U8 | U16 | F16 | F32)
}
