//! The shapes that a method's tensors have now. A dynamic tensor declares only its largest.

use ptero_program_schema::{Tensor, Value};

use crate::Error;
use crate::values::Slot;

/// The current shape of each of a method's declared values.
#[derive(Debug)]
pub(crate) struct ShapeTable {
    sizes: Vec<usize>,
    /// Where each value's sizes start, and then their end.
    starts: Vec<usize>,
}

impl ShapeTable {
    pub fn new(values: &[Value]) -> Self {
        let mut sizes = Vec::new();
        let mut starts = vec![0];
        for value in values {
            sizes.extend(value.as_tensor().into_iter().flat_map(|it| &it.shape));
            starts.push(sizes.len());
        }
        Self { sizes, starts }
    }

    pub fn get(&self, value: usize) -> &[usize] {
        &self.sizes[self.starts[value]..self.starts[value + 1]]
    }

    /// `shape` must have passed [`check_shape`].
    pub fn set(&mut self, value: usize, shape: &[usize]) {
        self.sizes[self.starts[value]..self.starts[value + 1]].copy_from_slice(shape);
    }
}

/// Checks that a tensor can take this shape: its own, or if it is dynamic, one of its rank that
/// fits its memory.
pub(crate) fn check_shape(tensor: &Tensor, shape: &[usize]) -> Result<(), String> {
    // Empty dimensions count as 1, so that no product of some of the sizes can overflow.
    let extent = |shape: &[usize]| {
        let sizes = shape.iter().map(|&size| size.max(1));
        sizes.fold(1, usize::saturating_mul)
    };
    if !tensor.dynamic && tensor.shape != shape {
        return Err(format!(
            "a tensor has the shape {:?} where {shape:?} is needed",
            tensor.shape
        ));
    }
    if shape.len() != tensor.shape.len() || extent(shape) > extent(&tensor.shape) {
        return Err(format!(
            "{shape:?} does not fit a tensor of at most {:?}",
            tensor.shape
        ));
    }
    Ok(())
}

/// The shapes of a delegate's arguments in this call.
///
/// A delegate that takes dynamic shapes reads those of its inputs, and sets those of its outputs.
/// Its buffers may be longer than the shapes need.
#[derive(Debug)]
pub struct Shapes<'a> {
    pub(crate) table: &'a mut ShapeTable,
    pub(crate) declared: &'a [Value],
    pub(crate) slots: &'a [Slot],
    pub(crate) args: &'a [usize],
}

impl Shapes<'_> {
    fn value(&self, argument: usize) -> Option<usize> {
        match self.slots[*self.args.get(argument)?] {
            Slot::Declared(value) => Some(value),
            Slot::Scalar(_) => None,
        }
    }

    /// The shape of an argument. What is not a tensor has no dimensions.
    pub fn get(&self, argument: usize) -> &[usize] {
        self.value(argument)
            .map_or(&[], |value| self.table.get(value))
    }

    /// Gives an output its shape, which must fit what the file declares.
    pub fn set(&mut self, argument: usize, shape: &[usize]) -> Result<(), Error> {
        let found = self.value(argument);
        let found = found.and_then(|value| Some((value, self.declared[value].as_tensor()?)));
        let (value, tensor) = found
            .ok_or_else(|| Error::Arguments(format!("argument {argument} is not a tensor")))?;
        check_shape(tensor, shape).map_err(Error::Arguments)?;
        self.table.set(value, shape);
        Ok(())
    }
}
