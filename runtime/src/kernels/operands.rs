//! A kernel's view of its arguments.

use ptero_program_schema::{ScalarType, Tensor, Value};

use super::layout::{Dims, Layout};
use super::{Result, element};
use crate::memory::{Place, Reader};
use crate::values::{Scalar, Values};

/// A tensor to read.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub ty: ScalarType,
    pub layout: Layout,
    pub bytes: &'a [u8],
}

impl View<'_> {
    pub fn get(&self, index: usize) -> Scalar {
        element::load(self.ty, self.bytes, index)
    }

    /// Every element, in row-major order.
    pub fn iter(self) -> impl Iterator<Item = Scalar> {
        self.layout.indices().map(move |index| self.get(index))
    }

    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        Ok(self.with_layout(self.layout.broadcast(shape)?))
    }
}

/// The tensor that a kernel writes.
pub(super) struct Output<'a> {
    pub ty: ScalarType,
    pub layout: Layout,
    pub bytes: &'a mut [u8],
}

impl Output<'_> {
    pub fn set(&mut self, index: usize, value: Scalar) {
        element::store(self.ty, self.bytes, index, value);
    }

    /// Writes every element, in row-major order.
    pub fn fill(&mut self, values: impl Iterator<Item = Scalar>) {
        self.layout
            .indices()
            .zip(values)
            .for_each(|(index, value)| self.set(index, value));
    }

    /// Copies `source`, which must have the output's shape.
    pub fn assign(&mut self, source: View<'_>) -> Result<()> {
        self.assign_part(self.layout, source)
    }

    /// Copies `source` into a part of the output that has its shape.
    pub fn assign_part(&mut self, part: Layout, source: View<'_>) -> Result<()> {
        part.expect_shape(&source.layout.shape)?;
        let dims = part.dense_dims().min(source.layout.dense_dims());
        self.copy_runs(part.peel(dims), source, dims);
        Ok(())
    }

    /// Copies the elements of `source` in row-major order, whatever its shape.
    pub fn assign_reshaped(&mut self, source: View<'_>) -> Result<()> {
        let (from, to) = (source.layout, self.layout);
        ensure!(
            from.count() == to.count(),
            "{:?} cannot be reshaped to {:?}",
            from.shape,
            to.shape
        );
        if from.dense_dims() == from.rank() && to.dense_dims() == to.rank() {
            self.copy_runs(to.peel(to.rank()), source, from.rank());
        } else {
            self.copy_runs(to.peel(0), source, 0);
        }
        Ok(())
    }

    fn copy_runs(&mut self, (starts, run): (Layout, usize), source: View<'_>, source_dims: usize) {
        if run == 0 {
            return;
        }
        let size = self.ty.size();
        for (to, from) in starts
            .indices()
            .zip(source.layout.peel(source_dims).0.indices())
        {
            if self.ty == source.ty {
                self.bytes[to * size..][..run * size]
                    .copy_from_slice(&source.bytes[from * size..][..run * size]);
            } else {
                (0..run).for_each(|step| self.set(to + step, source.get(from + step)));
            }
        }
    }
}

/// Checks that kernels can work on a tensor, and returns its layout.
pub(super) fn layout_of(tensor: &Tensor, bytes: &[u8]) -> Result<Layout> {
    ensure!(
        element::is_numeric(tensor.scalar_type),
        "operators do not support {tensor}"
    );
    ensure!(
        bytes.len() as u64 == tensor.byte_len(),
        "{tensor} has a buffer of {} bytes",
        bytes.len()
    );
    Layout::of(tensor)
}

/// The arguments of one call, by their position in the operator's signature.
pub(super) struct Operands<'a> {
    pub values: Values<'a>,
    pub reader: Reader<'a>,
    pub args: &'a [usize],
    pub output: Option<Place>,
}

impl<'a> Operands<'a> {
    fn value(&self, position: usize) -> Result<usize> {
        self.args
            .get(position)
            .copied()
            .ok_or_else(|| format!("argument {position} is missing"))
    }

    fn declared(&self, position: usize) -> Result<Option<&'a Value>> {
        Ok(self.values.get(self.value(position)?))
    }

    fn view(&self, value: usize) -> Result<Option<View<'a>>> {
        let Some((tensor, place)) = self.values.tensor(value) else {
            return Ok(None);
        };
        let bytes = self
            .reader
            .read(place)
            .map_err(|conflict| conflict.to_string())?;
        Ok(Some(View {
            ty: tensor.scalar_type,
            layout: layout_of(tensor, bytes)?,
            bytes,
        }))
    }

    pub fn tensor(&self, position: usize) -> Result<View<'a>> {
        self.view(self.value(position)?)?
            .ok_or_else(|| is_not(position, "a tensor"))
    }

    /// Reads an argument that may be null.
    pub fn optional<T>(
        &self,
        position: usize,
        read: fn(&Self, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.declared(position)? {
            Some(Value::Null) => Ok(None),
            _ => read(self, position).map(Some),
        }
    }

    /// The tensor, or `None` if it lies in the very bytes of the output, as it does when an
    /// operator works in place.
    pub fn tensor_unless_output(&self, position: usize) -> Result<Option<View<'a>>> {
        match self.values.tensor(self.value(position)?) {
            Some((_, place)) if Some(place) == self.output => Ok(None),
            _ => self.tensor(position).map(Some),
        }
    }

    /// A list of tensors, in which `None` is a gap.
    pub fn tensors(
        &self,
        position: usize,
    ) -> Result<impl Iterator<Item = Result<Option<View<'a>>>>> {
        let (plain, optional): (&[usize], &[Option<usize>]) = match self.declared(position)? {
            Some(Value::TensorList(items)) => (items, &[]),
            Some(Value::OptionalTensorList(items)) => (&[], items),
            _ => return Err(is_not(position, "a list of tensors")),
        };
        let items = plain
            .iter()
            .copied()
            .map(Some)
            .chain(optional.iter().copied());
        Ok(items.map(|item| item.map_or(Ok(None), |value| self.view(value))))
    }

    pub fn scalar(&self, position: usize) -> Result<Scalar> {
        self.values
            .scalar(self.value(position)?)
            .ok_or_else(|| is_not(position, "a number"))
    }

    /// A number, or the only element of a tensor.
    pub fn item(&self, position: usize) -> Result<Scalar> {
        match self.view(self.value(position)?)? {
            Some(view) if view.layout.count() == 1 => Ok(view.get(0)),
            _ => self.scalar(position),
        }
    }

    /// A tensor, or a number as a tensor of no dimensions that is kept in `room`.
    pub fn tensor_or_scalar<'b>(&self, position: usize, room: &'b mut [u8; 8]) -> Result<View<'b>>
    where
        'a: 'b,
    {
        let Some(scalar) = self.values.scalar(self.value(position)?) else {
            return self.tensor(position);
        };
        let ty = match scalar {
            Scalar::Int(_) => ScalarType::I64,
            Scalar::Double(_) => ScalarType::F64,
            Scalar::Bool(_) => ScalarType::Bool,
        };
        element::store(ty, room, 0, scalar);
        Ok(View {
            ty,
            layout: Layout::default(),
            bytes: room,
        })
    }

    pub fn int(&self, position: usize) -> Result<i64> {
        match self.scalar(position)? {
            Scalar::Int(int) => Ok(int),
            _ => Err(is_not(position, "an integer")),
        }
    }

    pub fn ints(&self, position: usize) -> Result<Dims<i64>> {
        let misfit = || is_not(position, "a list of integers");
        let Some(Value::IntList(items)) = self.declared(position)? else {
            return Err(misfit());
        };
        let mut ints = Dims::default();
        for &item in items {
            ints.push(self.values.scalar(item).ok_or_else(misfit)?.to_i64())?;
        }
        Ok(ints)
    }
}

fn is_not(position: usize, kind: &str) -> String {
    format!("argument {position} is not {kind}")
}
