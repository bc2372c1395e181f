//! What a method's values hold during a call.

use ptero_program_schema::{Tensor, Value};

use crate::memory::Place;
use crate::shapes::ShapeTable;

/// A number that instructions can compute.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    Int(i64),
    Double(f64),
    Bool(bool),
}

impl Scalar {
    pub fn of(value: &Value) -> Option<Self> {
        match *value {
            Value::Int(value) => Some(Self::Int(value)),
            Value::Double(value) => Some(Self::Double(value)),
            Value::Bool(value) => Some(Self::Bool(value)),
            _ => None,
        }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Double(value) => value,
            Self::Bool(value) => value.into(),
        }
    }

    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Double(value) => value as i64,
            Self::Bool(value) => value.into(),
        }
    }

    pub fn is_true(self) -> bool {
        self.to_f64() != 0.0
    }
}

/// The state of one value. Moves and scalar operators change it, and each call starts afresh.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    Scalar(Scalar),
    /// Stands for the value that the file declares at this index.
    Declared(usize),
}

/// A method's values as they are now.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub declared: &'a [Value],
    /// Where each declared tensor lives.
    pub places: &'a [Option<Place>],
    pub slots: &'a [Slot],
    pub shapes: &'a ShapeTable,
}

/// A tensor as it is now.
#[derive(Clone, Copy)]
pub(crate) struct Current<'a> {
    /// Its index among the declared values.
    pub value: usize,
    pub declared: &'a Tensor,
    pub place: Place,
    pub shape: &'a [usize],
}

impl Current<'_> {
    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.declared.scalar_type.size()
    }
}

impl<'a> Values<'a> {
    pub fn scalar(&self, index: usize) -> Option<Scalar> {
        match self.slots[index] {
            Slot::Scalar(scalar) => Some(scalar),
            Slot::Declared(_) => None,
        }
    }

    /// The value, unless it is a scalar.
    pub fn get(&self, index: usize) -> Option<&'a Value> {
        match self.slots[index] {
            Slot::Scalar(_) => None,
            Slot::Declared(index) => Some(&self.declared[index]),
        }
    }

    pub fn tensor(&self, index: usize) -> Option<Current<'a>> {
        let Slot::Declared(index) = self.slots[index] else {
            return None;
        };
        Some(Current {
            value: index,
            declared: self.declared[index].as_tensor()?,
            place: self.places[index]?,
            shape: self.shapes.get(index),
        })
    }
}
