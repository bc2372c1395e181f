//! Decides where intermediate tensors live. On the way in, each has a slot of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Kernel, Place, Step, Tensor};
use crate::pool::JOBS_AHEAD;

fn slots(tensors: &[Tensor]) -> impl Iterator<Item = usize> {
    tensors.iter().filter_map(|tensor| match tensor.place {
        Place::Slot(slot) => Some(slot),
        _ => None,
    })
}

fn count_reads(steps: &[Step], tensors: usize) -> Vec<usize> {
    let mut reads = vec![0; tensors];
    steps
        .iter()
        .flat_map(|step| slots(&step.inputs))
        .for_each(|slot| reads[slot] += 1);
    reads
}

/// Drops each copy to an output whose source the step before could as well have written there.
pub fn write_outputs_directly(steps: &mut Vec<Step>, tensors: usize) {
    let reads = count_reads(steps, tensors);
    steps.dedup_by(
        |copy, producer| match (&copy.kernel, &mut producer.outputs[..]) {
            (
                Kernel::Copy,
                [
                    source @ Tensor {
                        place: Place::Slot(_),
                        ..
                    },
                ],
            ) if source.place == copy.inputs[0].place
                && slots(&copy.inputs).all(|slot| reads[slot] == 1) =>
            {
                *source = copy.outputs[0];
                true
            }
            _ => false,
        },
    );
}

/// Reuses the slots of tensors that nothing reads any more, and returns each slot's size.
pub fn share_slots(steps: &mut [Step], tensors: usize) -> Vec<usize> {
    let mut reads = count_reads(steps, tensors);
    let mut slot_of = vec![0; tensors];
    let mut sizes = Vec::new();
    // By size, with the most recently used last: that one is likeliest to be in the cache.
    let mut free: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for step in steps {
        for output in &step.outputs {
            if let Place::Slot(tensor) = output.place {
                let fitting = free.range(output.bytes..).next().map(|(&size, _)| size);
                let reused = fitting.and_then(|size| take(&mut free, size));
                slot_of[tensor] = reused.unwrap_or_else(|| {
                    sizes.push(output.bytes);
                    sizes.len() - 1
                });
            }
        }
        let unread = slots(&step.outputs).filter(|&tensor| reads[tensor] == 0);
        let mut finished: Vec<usize> = unread.collect();
        for tensor in slots(&step.inputs) {
            reads[tensor] -= 1;
            finished.extend((reads[tensor] == 0).then_some(tensor));
        }
        for slot in finished.into_iter().map(|tensor| slot_of[tensor]) {
            free.entry(sizes[slot]).or_default().push(slot);
        }
        for tensor in step.inputs.iter_mut().chain(&mut step.outputs) {
            if let Place::Slot(slot) = &mut tensor.place {
                *slot = slot_of[*slot];
            }
        }
    }
    sizes
}

fn take(free: &mut BTreeMap<usize, Vec<usize>>, size: usize) -> Option<usize> {
    let slots = free.get_mut(&size)?;
    let slot = slots.pop();
    if slots.is_empty() {
        free.remove(&size);
    }
    slot
}

/// Tells each step where the weights of the next products with a single row lie.
pub fn find_upcoming_weights(steps: &mut [Step]) {
    let mut upcoming: [Range<usize>; JOBS_AHEAD] = Default::default();
    for step in steps.iter_mut().rev() {
        step.upcoming = upcoming.clone();
        if matches!(&step.kernel, Kernel::Linear(linear) if linear.rows == 1) {
            let weights = step.inputs[1..]
                .iter()
                .filter_map(|weight| match weight.place {
                    Place::Constant { offset } => Some(offset..offset + weight.bytes),
                    _ => None,
                });
            let hull = weights.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            upcoming.rotate_right(1);
            upcoming[0] = hull.unwrap_or_default();
        }
    }
}
