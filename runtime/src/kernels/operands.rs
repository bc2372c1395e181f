//! A kernel's view of its arguments.

use ptero_program_schema::{ScalarType, Tensor, Value};

use super::layout::{Dims, Layout};
use super::{Result, Tools, element};
use crate::memory::{Place, Reader};
use crate::shapes::check_shape;
use crate::values::{Current, Scalar, Values};

/// A tensor to read.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub ty: ScalarType,
    pub layout: Layout,
    pub bytes: &'a [u8],
}

impl<'a> View<'a> {
    /// The memory as floats, if it holds them at their alignment.
    pub fn floats(&self) -> Option<&'a [f32]> {
        (bytemuck::try_cast_slice(self.bytes).ok()).filter(|_| self.ty == ScalarType::F32)
    }

    /// The elements, if they are also in row-major order.
    pub fn dense_floats(&self) -> Option<&'a [f32]> {
        self.floats().filter(|_| self.layout.is_dense())
    }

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
    pub declared: &'a Tensor,
    pub layout: Layout,
    /// All its memory, of which a dynamic tensor may use only the start.
    pub bytes: &'a mut [u8],
}

impl Output<'_> {
    pub fn resize(&mut self, shape: &[usize]) -> Result<()> {
        if *self.layout.shape != *shape {
            check_shape(self.declared, shape)?;
            self.layout = Layout::of(self.declared, shape)?;
            let len = self.layout.count() * self.ty.size();
            ensure!(
                len <= self.bytes.len(),
                "{shape:?} does not fit a buffer of {} bytes",
                self.bytes.len()
            );
        }
        Ok(())
    }

    /// Works the shape out only if the file does not fix it.
    pub fn resize_if_dynamic(&mut self, shape: impl FnOnce() -> Result<Dims>) -> Result<()> {
        match self.declared.dynamic {
            true => self.resize(&shape()?),
            false => Ok(()),
        }
    }

    /// The elements, if they are aligned floats in row-major order.
    pub fn dense_floats(&mut self) -> Option<&mut [f32]> {
        let is_plain = self.ty == ScalarType::F32 && self.layout.is_dense();
        let floats = bytemuck::try_cast_slice_mut(self.bytes).ok();
        floats.filter(|_| is_plain)?.get_mut(..self.layout.count())
    }

    pub fn dense_floats_or_refuse(&mut self) -> Result<&mut [f32]> {
        let ty = self.ty;
        self.dense_floats().ok_or_else(|| match ty {
            ScalarType::F32 => "its output must be row-major and start at a multiple of 4".into(),
            _ => format!("ptero runs it only in f32, not {ty}; export the model with `-d fp32`"),
        })
    }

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

    /// Takes the shape and the elements of `source`.
    pub fn assign(&mut self, source: View<'_>) -> Result<()> {
        self.resize(&source.layout.shape)?;
        self.assign_part(self.layout, source)
    }

    /// Copies `source` into a part of the output that has its shape.
    pub fn assign_part(&mut self, part: Layout, source: View<'_>) -> Result<()> {
        part.expect_shape(&source.layout.shape)?;
        let dims = part.dense_dims().min(source.layout.dense_dims());
        let (starts, run) = part.peel(dims);
        if self.ty == source.ty && starts.rank() > 0 && run > 0 {
            self.copy_lines(starts, run, source.with_layout(source.layout.peel(dims).0));
        } else {
            self.copy_runs((starts, run), source, dims);
        }
        Ok(())
    }

    /// Copies runs of `run` elements between two layouts of their starts. The innermost dimension
    /// has a loop of its own, because rotary embeddings take every second float.
    fn copy_lines(&mut self, starts: Layout, run: usize, source: View<'_>) {
        let size = self.ty.size();
        let len = run * size;
        let last = starts.rank() - 1;
        let to_step = starts.strides[last] * size;
        let from_step = source.layout.strides[last] * size;
        let (lines, count) = starts.peel(1);
        for (to, from) in lines.indices().zip(source.layout.peel(1).0.indices()) {
            let places =
                (0..count).map(|at| (to * size + at * to_step, from * size + at * from_step));
            let mut copy = |(to, from): (usize, usize), len: usize| {
                self.bytes[to..][..len].copy_from_slice(&source.bytes[from..][..len]);
            };
            match len {
                1 => places.for_each(|place| copy(place, 1)),
                4 => places.for_each(|place| copy(place, 4)),
                _ => places.for_each(|place| copy(place, len)),
            }
        }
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
        if from.is_dense() && to.is_dense() {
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
pub(super) fn layout_of(tensor: &Current<'_>, bytes: &[u8]) -> Result<Layout> {
    let declared = tensor.declared;
    ensure!(
        element::is_numeric(declared.scalar_type),
        "operators do not support {declared}"
    );
    ensure!(
        bytes.len() >= tensor.byte_len(),
        "{declared} has a buffer of {} bytes",
        bytes.len()
    );
    Layout::of(declared, tensor.shape)
}

/// The arguments of one call, by their position in the operator's signature.
pub(super) struct Operands<'a> {
    pub values: Values<'a>,
    pub reader: Reader<'a>,
    pub args: &'a [usize],
    pub output: Option<Place>,
    pub tools: &'a Tools,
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
        let Some(tensor) = self.values.tensor(value) else {
            return Ok(None);
        };
        let bytes = self
            .reader
            .read(tensor.place.part(&(0..tensor.byte_len())))
            .map_err(|conflict| conflict.to_string())?;
        Ok(Some(View {
            ty: tensor.declared.scalar_type,
            layout: layout_of(&tensor, bytes)?,
            bytes,
        }))
    }

    pub fn tensor(&self, position: usize) -> Result<View<'a>> {
        self.view(self.value(position)?)?
            .ok_or_else(|| is_not(position, "a tensor"))
    }

    /// A tensor's shape, which can be had even while its memory is being written.
    pub fn shape(&self, position: usize) -> Result<Dims> {
        let tensor = self.values.tensor(self.value(position)?);
        let tensor = tensor.ok_or_else(|| is_not(position, "a tensor"))?;
        Dims::collect(tensor.shape.iter().copied())
    }

    /// A list of integers that are sizes.
    pub fn sizes(&self, position: usize) -> Result<Dims> {
        let sizes = self.ints(position)?;
        ensure!(
            sizes.iter().all(|&size| size >= 0),
            "{sizes:?} is not a shape"
        );
        Dims::collect(sizes.iter().map(|&size| size as usize))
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
            Some(tensor) if Some(tensor.place) == self.output => Ok(None),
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

    /// The argument, if it is a number. Unlike an error, `None` allocates nothing.
    pub fn number(&self, position: usize) -> Option<Scalar> {
        self.values.scalar(*self.args.get(position)?)
    }

    pub fn is_list(&self, position: usize) -> Result<bool> {
        Ok(matches!(self.declared(position)?, Some(Value::IntList(_))))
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
