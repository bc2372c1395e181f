//! Walks a row-major output beside a strided view of each input.

/// One axis of the output, and the step that it makes in each input.
#[derive(Clone, Copy)]
pub(super) struct Step<const N: usize> {
    pub size: usize,
    pub strides: [usize; N],
}

/// The row-major strides of `shape`.
pub(super) fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|axis| shape[axis..].iter().product())
        .collect()
}

/// The fewest axes that make the same walk, innermost first, and at least two.
pub(super) fn merge<const N: usize>(shape: &[usize], strides: [&[usize]; N]) -> Vec<Step<N>> {
    let mut steps: Vec<Step<N>> = Vec::new();
    for (axis, &size) in shape
        .iter()
        .enumerate()
        .rev()
        .filter(|&(_, &size)| size != 1)
    {
        let strides = strides.map(|strides| strides[axis]);
        match steps.last_mut() {
            Some(inner) if inner.strides.map(|stride| stride * inner.size) == strides => {
                inner.size *= size
            }
            _ => steps.push(Step { size, strides }),
        }
    }
    steps.resize(
        steps.len().max(2),
        Step {
            size: 1,
            strides: [0; N],
        },
    );
    steps
}

/// Where position `index` of the walk is in each input.
#[inline(always)]
pub(super) fn offsets<const N: usize>(steps: &[Step<N>], mut index: usize) -> [usize; N] {
    let mut offsets = [0; N];
    for step in steps {
        for (offset, stride) in offsets.iter_mut().zip(step.strides) {
            *offset += index % step.size * stride;
        }
        index /= step.size;
    }
    offsets
}
