//! Builds the steps of a [part](ptero_pipeline::Part) whose values have known bounds. The same code
//! gives the float graph and the quantized one, which needs no calibration.

use std::ops::Range;

use ptero_exir::{
    BinaryOp, Builder, Constant, Element, Encoding, Error, NodeId, Op, ReduceKind, Tensor,
    TensorType, UnaryOp,
};

/// From `-limit` to `limit`. The NPU's products saturate their second operand at 32,639 codes.
pub(super) const fn signed(limit: f32) -> Encoding {
    Encoding {
        scale: limit / 32_000.0,
        zero_point: 32_768,
    }
}

/// From 0 to `limit`.
pub(super) const fn positive(limit: f32) -> Encoding {
    Encoding {
        scale: limit / 65_535.0,
        zero_point: 0,
    }
}

/// From `-limit` to 0.
pub(super) const fn negative(limit: f32) -> Encoding {
    Encoding {
        zero_point: 65_535,
        ..positive(limit)
    }
}

/// A code for each whole number.
const WHOLE: Encoding = signed(32_000.0);

/// A builder whose steps take the encoding that their result has if the graph is quantized.
pub(super) struct Bounded<'a> {
    pub g: &'a mut Builder,
    pub is_quantized: bool,
}

impl<'a> Bounded<'a> {
    /// For the graph that `value` is in.
    pub fn like(g: &'a mut Builder, value: NodeId) -> Self {
        let is_quantized = g.graph()[value].ty.element != Element::F32;
        Self { g, is_quantized }
    }

    pub fn scoped<T>(&mut self, scope: &str, build: impl FnOnce(&mut Bounded) -> T) -> T {
        let is_quantized = self.is_quantized;
        (self.g).scoped(scope, |g| build(&mut Bounded { g, is_quantized }))
    }

    fn element(&self, encoding: Encoding) -> Element {
        match self.is_quantized {
            true => Element::U16(encoding),
            false => Element::F32,
        }
    }

    pub fn apply(
        &mut self,
        name: &str,
        op: Op,
        inputs: &[NodeId],
        to: Encoding,
    ) -> Result<NodeId, Error> {
        self.g.apply_as(name, op, inputs, self.element(to))
    }

    /// The constant whose element at each index of its data is `value(index)`.
    pub fn constant(
        &mut self,
        name: &str,
        shape: &[usize],
        to: Encoding,
        value: impl Fn(usize) -> f32 + Send + Sync + 'static,
    ) -> Result<NodeId, Error> {
        let ty = TensorType::new(self.element(to), shape);
        let count = ty.element_count() as usize;
        let own = ty.clone();
        let load = move || Tensor::from_real(own.clone(), (0..count).map(&value).collect());
        self.g.constant(name, Constant::lazy(ty, load))
    }

    /// A constant that depends on the `size` of a call. That joins its name, as the methods of a
    /// file share a constant by its name.
    pub fn sized_constant(
        &mut self,
        name: &str,
        size: usize,
        shape: &[usize],
        to: Encoding,
        value: impl Fn(usize) -> f32 + Send + Sync + 'static,
    ) -> Result<NodeId, Error> {
        self.constant(&format!("{name}{size}"), shape, to, value)
    }

    /// `x` combined with `number`, which is not zero.
    pub fn with_number(
        &mut self,
        name: &str,
        x: NodeId,
        op: BinaryOp,
        number: f32,
        to: Encoding,
    ) -> Result<NodeId, Error> {
        let exact = signed(number.abs());
        let number = self.constant(&format!("{name}.number"), &[1], exact, move |_| number)?;
        self.apply(name, Op::Binary(op), &[x, number], to)
    }

    pub fn add(&mut self, name: &str, a: NodeId, b: NodeId, to: Encoding) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Add), &[a, b], to)
    }

    pub fn sub(&mut self, name: &str, a: NodeId, b: NodeId, to: Encoding) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Sub), &[a, b], to)
    }

    pub fn mul(&mut self, name: &str, a: NodeId, b: NodeId, to: Encoding) -> Result<NodeId, Error> {
        self.apply(name, Op::Binary(BinaryOp::Mul), &[a, b], to)
    }

    /// `b` has a [`signed`] encoding.
    pub fn matmul(
        &mut self,
        name: &str,
        a: NodeId,
        b: NodeId,
        to: Encoding,
    ) -> Result<NodeId, Error> {
        self.apply(name, Op::MatMul, &[a, b], to)
    }

    pub fn relu(&mut self, name: &str, x: NodeId, to: Encoding) -> Result<NodeId, Error> {
        self.apply(name, Op::Unary(UnaryOp::Relu), &[x], to)
    }

    /// For an `x` of at most 0.
    pub fn exp(&mut self, name: &str, x: NodeId) -> Result<NodeId, Error> {
        self.apply(name, Op::Unary(UnaryOp::Exp), &[x], positive(1.0))
    }

    pub fn convert(&mut self, name: &str, x: NodeId, to: Encoding) -> Result<NodeId, Error> {
        match self.is_quantized {
            true => self.apply(name, Op::Convert, &[x], to),
            false => Ok(x),
        }
    }

    /// A slice, or `x` itself if the range is all of the axis.
    pub fn slice(
        &mut self,
        name: &str,
        x: NodeId,
        axis: usize,
        range: Range<usize>,
    ) -> Result<NodeId, Error> {
        match range.len() == self.g.shape(x)[axis] {
            true => Ok(x),
            false => self.g.slice(name, x, axis, range),
        }
    }

    /// 1 where the whole number `x` is at most 0, and 0 elsewhere.
    fn is_at_most_zero(&mut self, x: NodeId) -> Result<NodeId, Error> {
        let excess = self.relu("excess", x, WHOLE)?;
        let one = self.constant("one", &[1], WHOLE, |_| 1.0)?;
        let left = self.sub("left", one, excess, WHOLE)?;
        // The NPU multiplies coarsely with a factor of few codes. Each step gives it 256 times as many.
        let coarse = self.relu("coarse", left, signed(125.0))?;
        self.convert("holds", coarse, positive(1.0))
    }

    /// `[1, tokens, 1, 1]`: 1 for the rows up to `last`, and 0 for the padding after it.
    pub fn valid_rows(&mut self, last: NodeId, tokens: usize) -> Result<NodeId, Error> {
        // Counted from the middle, the rows of the widest call are still exact in fp16.
        let number = move |row: usize| row as f32 - (tokens / 2) as f32;
        self.scoped("valid", |b| {
            let table = b.sized_constant("table", tokens, &[tokens, 1], WHOLE, number)?;
            let last = b.g.apply("last", Op::Gather, &[table, last])?;
            let rows = b.sized_constant("rows", tokens, &[1, tokens, 1, 1], WHOLE, number)?;
            let beyond = b.sub("beyond", rows, last, WHOLE)?;
            b.is_at_most_zero(beyond)
        })
    }

    /// For a call with no cache, which may hold several texts: the number of tokens that each one
    /// sees, its own included, as `[1, tokens, 1]`. Any other call continues a single text.
    pub fn seen_counts(&mut self, mask: NodeId) -> Result<Option<NodeId>, Error> {
        let tokens = self.g.shape(mask)[2];
        if self.g.shape(mask)[3] != tokens {
            return Ok(None);
        }
        self.scoped("seen", |b| {
            let raised = b.with_number("raised", mask, BinaryOp::Add, 1.0, WHOLE)?;
            let is_seen = b.relu("each", raised, WHOLE)?;
            let counts = b.g.reduce("sum", ReduceKind::Sum, is_seen, &[3])?;
            b.g.reshape("counts", counts, &[1, tokens, 1]).map(Some)
        })
    }

    /// 1 for each token that has at least `distance` others before it in its text, and 0 elsewhere.
    pub fn reaches_back(&mut self, seen_counts: NodeId, distance: usize) -> Result<NodeId, Error> {
        self.scoped(&format!("back{distance}"), |b| {
            let needed = b.constant("needed", &[1], WHOLE, move |_| distance as f32 + 1.0)?;
            let lacking = b.sub("lacking", needed, seen_counts, WHOLE)?;
            b.is_at_most_zero(lacking)
        })
    }
}
