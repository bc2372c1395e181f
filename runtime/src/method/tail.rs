//! Finds the last instructions of a method, which only its first output needs.

use std::collections::HashSet;

use ptero_program_schema::{ExecutionPlan, Instruction};

/// The position from which all instructions are delegates that give no other output than the first.
/// A delegate gives the values that it is the first to name.
pub(super) fn start(plan: &ExecutionPlan) -> usize {
    let mut unwritten: HashSet<usize> = plan.outputs.iter().skip(1).copied().collect();
    let mut start = 0;
    for (position, instruction) in plan.instructions.iter().enumerate() {
        let is_needed = match instruction {
            Instruction::DelegateCall { args, .. } => {
                args.iter().filter(|arg| unwritten.remove(arg)).count() > 0
            }
            Instruction::KernelCall { .. } => true,
            _ => return plan.instructions.len(),
        };
        if is_needed {
            start = position + 1;
        }
    }
    start
}
