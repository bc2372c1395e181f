//! `forward(tokens, position)`, which keeps its cache to itself, as ExecuTorch's CPU files do.

use ptero_runtime::schema::{ExecutionPlan, Instruction, Tensor};

use super::signature::is_index;

/// Longer calls are no faster. They take more memory, and longer to cancel.
const MAX_DYNAMIC_WIDTH: usize = 256;

/// What sets one such method apart from another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwnCache {
    /// The most tokens in one call.
    pub width: usize,
    /// Whether a call takes fewer tokens without padding.
    pub is_dynamic: bool,
    /// Whether it takes each token's position, as optimum's files do, or only the first one's.
    pub takes_each_position: bool,
    /// Whether it returns the logits of the last token alone.
    pub returns_last_row: bool,
    /// Whether a call at an earlier position undoes the tokens from there on.
    pub can_cut: bool,
}

impl OwnCache {
    /// `None` for a method that is called in another way.
    pub fn of(plan: &ExecutionPlan, inputs: &[Tensor], outputs: &[Tensor]) -> Option<Self> {
        let ([tokens, position], [logits]) = (inputs, outputs) else {
            return None;
        };
        let &[1, declared @ (1..)] = &tokens.shape[..] else {
            return None;
        };
        let takes_each_position = position.dynamic && position.shape == [declared];
        let fits = is_index(position)
            && (declared == 1 || tokens.dynamic)
            && (takes_each_position || position.element_count() == 1);
        let vocab = *logits.shape.last()?;
        fits.then(|| Self {
            width: declared.min(MAX_DYNAMIC_WIDTH),
            is_dynamic: tokens.dynamic,
            takes_each_position,
            returns_last_row: logits.element_count() == vocab as u64,
            can_cut: has_only_plain_caches(plan),
        })
    }

    /// Whether one call can check a draft of several tokens, and those that fail be undone.
    pub fn checks_drafts(self) -> bool {
        self.can_cut && !self.returns_last_row
    }
}

/// A sliding window's ring finds its slots with a remainder. Other state, such as a convolution's,
/// is copied back after each call without having been written by position.
fn has_only_plain_caches(plan: &ExecutionPlan) -> bool {
    let calls = |name: &str| {
        let is_call = |instruction: &&Instruction| matches!(instruction, Instruction::KernelCall { operator, .. } if plan.operators[*operator].name == name);
        plan.instructions.iter().filter(is_call).count()
    };
    let rings = calls("aten::remainder") + calls("llama::update_cache_with_indices");
    rings == 0 && calls("aten::copy_") <= calls("aten::index_put")
}

#[cfg(test)]
mod tests {
    use ptero_runtime::schema::Operator;

    use super::*;

    #[test]
    fn rings_and_state_that_is_copied_back_cannot_be_cut() {
        let can_cut = |names: &[&str]| {
            let mut plan = ExecutionPlan::new("forward");
            for (operator, &name) in names.iter().enumerate() {
                plan.operators.push(Operator::new(name, "out"));
                plan.instructions.push(Instruction::KernelCall {
                    operator,
                    args: Vec::new(),
                });
            }
            has_only_plain_caches(&plan)
        };
        assert!(can_cut(&["llama::update_cache"]));
        assert!(can_cut(&["aten::index_put", "aten::copy_"]));
        assert!(!can_cut(&["llama::update_cache", "aten::copy_"]));
        assert!(!can_cut(&["llama::update_cache_with_indices"]));
    }
}
