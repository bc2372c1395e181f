//! The tensors that a model carries from one call to the next.

use std::io::{self, Read, Write};
use std::ops::Range;

use ptero_runtime::{Backend, ScalarType};

use super::block::Block;
use super::cache::{Append, CacheLayout};
use super::contract::Contract;
use super::signature::Signature;
use crate::{Error, Role, StateKind};

/// One tensor of the state. A fixed tensor is laid out as one row with one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub role: Role,
    pub kind: StateKind,
    pub scalar: ScalarType,
    pub layout: CacheLayout,
}

impl Piece {
    /// The slots that are in use after `len` tokens.
    pub fn used_slots(self, len: usize) -> usize {
        match self.kind {
            StateKind::Cache { window } => len.min(ring_len(window)),
            StateKind::Fixed => 1,
        }
    }

    /// The bytes that a call of `width` tokens returns.
    pub fn output_bytes(self, width: usize) -> usize {
        match self.kind {
            StateKind::Cache { .. } => self.layout.bytes(width),
            StateKind::Fixed => self.layout.bytes(1),
        }
    }

    /// Whether it still has an entry for each of `len` tokens.
    fn can_cut(self, len: usize) -> bool {
        matches!(self.kind, StateKind::Cache { window } if len <= ring_len(window))
    }

    fn needs_checkpoints(self) -> bool {
        !self.can_cut(usize::MAX)
    }
}

/// The number of slots after which a cache starts over. A token's own entry needs none.
pub(super) fn ring_len(window: Option<usize>) -> usize {
    window.map_or(usize::MAX, |window| window - 1)
}

/// A piece, and how it lies in its memory.
#[derive(Debug)]
struct Tensor {
    piece: Piece,
    /// The slots in each row now, and the most that any method takes.
    slots: usize,
    max_slots: usize,
    /// The code that stands for zero in a fixed tensor.
    zero_code: i64,
}

impl Tensor {
    /// Where the used part of each row is after `len` tokens.
    fn rows(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let CacheLayout { rows, cell } = self.piece.layout;
        let stride = self.slots * cell;
        let used = self.piece.used_slots(len) * cell;
        (0..rows).map(move |row| row * stride..row * stride + used)
    }

    /// All methods use the same bytes, each with its own number of slots in a row.
    fn repack(&mut self, bytes: &mut [u8], slots: usize, len: usize) {
        let used = self.piece.used_slots(len);
        if slots != self.slots && used > 0 {
            self.piece.layout.repack(bytes, self.slots, slots, used);
        }
        self.slots = slots;
    }
}

/// Every piece of a model's state, after some number of tokens.
#[derive(Debug)]
pub(super) struct State {
    block: Block,
    tensors: Vec<Tensor>,
    len: usize,
}

impl State {
    /// The state before the first token. `zero_codes` has an entry for each piece.
    pub fn new(
        contract: &Contract,
        zero_codes: &[i64],
        backend: Option<&dyn Backend>,
    ) -> Result<Self, Error> {
        let tensor = |((piece, max_slots), &zero_code)| Tensor {
            piece,
            slots: max_slots,
            max_slots,
            zero_code,
        };
        let tensors: Vec<_> = contract.pieces().zip(zero_codes).map(tensor).collect();
        let lens = tensors.iter().map(|it| it.piece.layout.bytes(it.max_slots));
        let mut state = Self {
            block: Block::new(backend, lens)?.with_huge_pages(),
            tensors,
            len: 0,
        };
        state.clear();
        Ok(state)
    }

    /// The number of tokens that have been committed.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no tensors, as for a method that keeps its cache to itself.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    pub fn has_fixed(&self) -> bool {
        self.pieces().any(|piece| piece.kind == StateKind::Fixed)
    }

    /// Whether the state after `len` tokens can be cut at any of them.
    pub fn can_cut(&self, len: usize) -> bool {
        self.pieces().all(|piece| piece.can_cut(len))
    }

    /// What [`Self::write`] gives after `len` tokens.
    pub fn bytes(&self, len: usize) -> usize {
        let bytes = |piece: Piece| piece.layout.bytes(piece.used_slots(len));
        self.pieces().map(bytes).sum()
    }

    /// What [`Self::checkpoint`] gives after `len` tokens.
    pub fn checkpoint_bytes(&self, len: usize) -> usize {
        let pieces = self.pieces().filter(|piece| piece.needs_checkpoints());
        pieces.map(|it| it.layout.bytes(it.used_slots(len))).sum()
    }

    /// A piece as the input of the method that it was last laid out for.
    pub fn input(&self, piece: usize) -> &[u8] {
        let tensor = &self.tensors[piece];
        &self.block.part(piece)[..tensor.piece.layout.bytes(tensor.slots)]
    }

    pub fn lay_out_for(&mut self, method: &Signature) {
        let len = self.len;
        for ((tensor, bytes), &slots) in self.tensors_mut().zip(&method.piece_slots) {
            tensor.repack(bytes, slots, len);
        }
    }

    /// Takes in the first `count` tokens of a call, whose `outputs` have room for `width`.
    pub fn commit<'a>(
        &mut self,
        outputs: impl Iterator<Item = &'a [u8]>,
        width: usize,
        count: usize,
    ) {
        let len = self.len;
        for ((tensor, bytes), output) in self.tensors_mut().zip(outputs) {
            let StateKind::Cache { window } = tensor.piece.kind else {
                bytes.copy_from_slice(output);
                continue;
            };
            if tensor.piece.used_slots(len + count) > tensor.slots {
                tensor.repack(bytes, tensor.max_slots, len);
            }
            let ring = ring_len(window);
            let mut first = count.saturating_sub(ring);
            while first < count {
                let at = (len + first) % ring;
                let append = Append {
                    slots: tensor.slots,
                    at,
                    width,
                    first,
                    count: (count - first).min(ring - at),
                };
                tensor.piece.layout.append(bytes, output, append);
                first += append.count;
            }
        }
        self.len += count;
    }

    /// Goes back to before the first token.
    pub fn clear(&mut self) {
        self.truncate(0);
        for (tensor, bytes) in self.tensors_mut() {
            if tensor.piece.kind == StateKind::Fixed {
                let zero = &tensor.zero_code.to_le_bytes()[..tensor.piece.scalar.size()];
                (bytes.chunks_exact_mut(zero.len())).for_each(|code| code.copy_from_slice(zero));
            }
        }
    }

    /// Goes back to `len` tokens, which is right only if [`Self::can_cut`] says so.
    pub fn truncate(&mut self, len: usize) {
        let before = std::mem::replace(&mut self.len, len);
        for (tensor, bytes) in self.tensors_mut() {
            let freed = tensor.piece.used_slots(len)..tensor.piece.used_slots(before);
            if !freed.is_empty() {
                tensor.piece.layout.clear(bytes, tensor.slots, freed);
            }
        }
    }

    /// A copy of the pieces that cannot be cut.
    pub fn checkpoint(&self) -> Vec<u8> {
        let mut saved = Vec::with_capacity(self.checkpoint_bytes(self.len));
        (self.write_pieces(Piece::needs_checkpoints, &mut saved)).expect("writing to memory");
        saved
    }

    /// Goes back to `len` tokens, after which [`Self::checkpoint`] gave `saved`.
    pub fn restore(&mut self, len: usize, mut saved: &[u8]) {
        self.truncate(len);
        (self.read_pieces(Piece::needs_checkpoints, &mut saved)).expect("the checkpoint is whole");
    }

    /// Writes each piece, and of each of its rows the slots in use. The bytes do not depend on how
    /// the rows are laid out at the moment.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        self.write_pieces(|_| true, out)
    }

    /// Reads what [`Self::write`] wrote after `len` tokens. After an error the state is cleared.
    pub fn read(&mut self, len: usize, input: &mut impl Read) -> io::Result<()> {
        self.truncate(0);
        for tensor in &mut self.tensors {
            tensor.slots = tensor.max_slots;
        }
        self.len = len;
        (self.read_pieces(|_| true, input)).inspect_err(|_| self.clear())
    }

    fn write_pieces(&self, is_wanted: fn(Piece) -> bool, out: &mut impl Write) -> io::Result<()> {
        let tensors = self.tensors.iter().zip(self.block.parts());
        for (tensor, bytes) in tensors.filter(|(tensor, _)| is_wanted(tensor.piece)) {
            (tensor.rows(self.len)).try_for_each(|row| out.write_all(&bytes[row]))?;
        }
        Ok(())
    }

    fn read_pieces(
        &mut self,
        is_wanted: fn(Piece) -> bool,
        input: &mut impl Read,
    ) -> io::Result<()> {
        let len = self.len;
        for (tensor, bytes) in (self.tensors_mut()).filter(|(tensor, _)| is_wanted(tensor.piece)) {
            (tensor.rows(len)).try_for_each(|row| input.read_exact(&mut bytes[row]))?;
        }
        Ok(())
    }

    fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.tensors.iter().map(|tensor| tensor.piece)
    }

    fn tensors_mut(&mut self) -> impl Iterator<Item = (&mut Tensor, &mut [u8])> {
        self.tensors.iter_mut().zip(self.block.parts_mut())
    }
}
