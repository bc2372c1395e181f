//! Which layers slide, and how much of their cache they keep.

use ptero_pipeline::Dim;
use ptero_runner_llama::Role;

use super::mixer::State;
use super::rope::Positions;
use super::shape::{CONTEXT, PAST};

/// What a network does with its layers' windows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Windows {
    context: usize,
    has_rings: bool,
}

impl Windows {
    pub fn of(positions: Positions) -> Self {
        Self {
            context: positions.context,
            has_rings: positions.has_rings,
        }
    }

    /// The window of a layer's mask. One as long as the context hides nothing.
    pub fn masked(self, window: Option<usize>) -> Option<usize> {
        window.filter(|&window| window < self.context)
    }

    /// The size of the last axis of the mask for `window`.
    pub fn mask_columns(self, window: Option<usize>) -> Dim {
        let columns = |window| ring_slots(window, &["tokens"]);
        self.ring(window).map_or(CONTEXT, columns)
    }

    /// A mixer gives a cache its layer's window. The network's role has it only for a ring.
    pub fn role(self, mut role: Role) -> Role {
        if let Role::Keys { window, .. } | Role::Values { window, .. } = &mut role {
            *window = self.ring(*window);
        }
        role
    }

    /// `state` with no more slots than the network keeps of it.
    pub fn state(self, mut state: State) -> State {
        state.role = self.role(state.role);
        if let Role::Keys { window, .. } | Role::Values { window, .. } = state.role {
            for slots in state.dims.iter_mut().filter(|dim| **dim == PAST) {
                *slots = window.map_or(PAST, |window| ring_slots(window, &[]));
            }
        }
        state
    }

    /// A ring has at least one slot.
    fn ring(self, window: Option<usize>) -> Option<usize> {
        self.masked(window)
            .filter(|&window| self.has_rings && window > 1)
    }
}

/// A token's own entry needs no slot, and a short method has fewer tokens to keep.
fn ring_slots(window: usize, plus: &'static [&'static str]) -> Dim {
    Dim::AtMost {
        size: "past",
        most: window - 1,
        plus,
    }
}
