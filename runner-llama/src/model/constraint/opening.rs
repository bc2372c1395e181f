//! Lets a constrained answer open its reasoning, whatever its grammar says.

/// The tokens of the marker that opens reasoning, while an answer may still be writing them.
pub(super) struct Opening {
    /// Those that are still to come, the next one last.
    left: Vec<u32>,
    /// Whether the tokens so far are no beginning of the grammar, so that the rest must follow.
    pub is_committed: bool,
}

impl Opening {
    pub fn new(mut tokens: Vec<u32>) -> Self {
        tokens.reverse();
        Self {
            left: tokens,
            is_committed: false,
        }
    }

    pub fn next(&self) -> Option<u32> {
        self.left.last().copied()
    }

    /// Whether `id` continues the marker. Any other token rules it out.
    pub fn accept(&mut self, id: u32) -> bool {
        let continues = self.left.pop() == Some(id);
        if !continues {
            self.left.clear();
        }
        continues
    }
}
