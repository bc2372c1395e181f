//! Scales down the residual stream of a text's first token, where it is massive.
//!
//! Many models park attention on the first token, whichever it is, and mark it with values hundreds
//! of times the others'. That one row would set every range. The stream is read only through RMS
//! norms, so a factor on a whole row changes nothing but epsilon's effect. The factor is looked up
//! by position, inside the graph, so it works under any runner.

use std::collections::HashMap;

use ptero_exir::{BinaryOp, Builder, Constant, Element, Graph, NodeId, Op, Tensor};

use crate::Error;
use crate::matrix::median;
use crate::uses::Uses;

/// Up to this many times the other tokens' peak, the first costs them too few bits to matter.
const HARMLESS_PEAK: f32 = 16.0;
/// The divisors of 255, whose inverses are exact in 8 and in 16 bits.
const DIVISORS: [f32; 4] = [255.0, 85.0, 51.0, 15.0];

/// Tells [`equalize`](crate::equalize()) where a decoder's texts start.
///
/// If the batches show massive activations at position 0, that row is scaled down. So each text in
/// those batches, and in the batches of calibration, must start there.
#[derive(Clone, Copy, Debug)]
pub struct FirstToken {
    /// The input that holds each token's position.
    pub positions: NodeId,
    /// Every position is below this.
    pub context: usize,
}

impl FirstToken {
    pub(crate) fn find_additions(self, uses: &Uses) -> Result<Vec<Addition>, Error> {
        let node = &uses.graph[self.positions];
        if node.op != Op::Input || node.ty.element != Element::I32 || self.context == 0 {
            return Err(Error::Unsuitable {
                node: node.name.clone(),
                reason: "is not an input that holds positions in a context",
            });
        }
        Ok(last_additions(uses, &node.ty.shape))
    }
}

/// The largest magnitude in a value's rows at position 0, and in each batch's others.
#[derive(Clone, Default)]
pub(crate) struct Peaks {
    first: f32,
    others: Vec<f32>,
}

impl Peaks {
    pub fn of(value: &Tensor, is_first: &[bool]) -> Self {
        let real = value.to_real();
        let (mut first, mut others) = (0.0f32, 0.0f32);
        for (row, &is_first) in real.chunks(real.len() / is_first.len()).zip(is_first) {
            let peak = if is_first { &mut first } else { &mut others };
            *peak = row.iter().fold(*peak, |peak, x| peak.max(x.abs()));
        }
        let others = Vec::from_iter((others > 0.0).then_some(others));
        Self { first, others }
    }

    pub fn merge(&mut self, other: Self) {
        self.first = self.first.max(other.first);
        self.others.extend(other.others);
    }

    /// The usual batch decides. In a rare one another token is massive too, such as the second
    /// half of a first character.
    fn ratio(&self) -> f32 {
        match self.others.is_empty() {
            true => 0.0,
            false => self.first / median(&self.others),
        }
    }
}

/// A sum of the stream and a branch.
#[derive(Clone, Copy)]
pub(crate) struct Addition {
    pub sum: NodeId,
    /// Which operand is the branch.
    branch: usize,
}

/// The additions that end a residual stream, in order, as far back as only norms read it.
fn last_additions(uses: &Uses, rows: &[usize]) -> Vec<Addition> {
    let graph = uses.graph;
    let is_norm = |id: &NodeId| matches!(graph[*id].op, Op::RmsNorm { .. });
    let is_read_by_norm = |id: &NodeId| uses.users(*id).iter().any(is_norm);
    let last_norm = graph.nodes().rev().map(|(id, _)| id).find(is_norm);
    let mut additions = Vec::new();
    let mut next = None;
    let mut stream = last_norm.map(|norm| graph[norm].inputs[0]);
    while let Some(sum) = stream.take() {
        let node = &graph[sum];
        let fits = node.op == Op::Binary(BinaryOp::Add)
            && node.ty.shape.split_last().is_some_and(|it| it.1 == rows)
            && node.ty.element_count() > 0
            && !graph.outputs().contains(&sum)
            && (uses.users(sum).iter()).all(|user| is_norm(user) || Some(*user) == next);
        if let Some(own) = node
            .inputs
            .iter()
            .position(is_read_by_norm)
            .filter(|_| fits)
        {
            let branch = 1 - own;
            additions.insert(0, Addition { sum, branch });
            (stream, next) = (Some(node.inputs[own]), Some(sum));
        }
    }
    additions
}

/// The operands whose first row is scaled down.
pub(crate) struct Shrinking {
    first_token: FirstToken,
    divisor: f32,
    /// The positions of those operands, by the node that reads them.
    operands: HashMap<NodeId, Vec<usize>>,
    /// The node of the new graph that gathers each row's factor, once there is one.
    factors: Option<NodeId>,
    /// The number of additions that it affects.
    pub additions: usize,
}

impl Shrinking {
    /// Starts at the addition at which the first token becomes massive, if there is one.
    pub fn plan(
        first_token: FirstToken,
        uses: &Uses,
        additions: &[Addition],
        peaks: &HashMap<NodeId, Peaks>,
    ) -> Option<Self> {
        let ratio = |it: &Addition| peaks[&it.sum].ratio();
        let start = additions.iter().position(|it| ratio(it) > HARMLESS_PEAK)?;
        let largest = additions.iter().map(ratio).fold(0.0, f32::max);
        let stream = (additions[start].sum, 1 - additions[start].branch);
        let branches = additions[start..]
            .iter()
            .map(|&it| ahead_of_large_values(uses, it));
        let mut operands: HashMap<NodeId, Vec<usize>> = HashMap::new();
        for (user, position) in branches.chain([stream]) {
            operands.entry(user).or_default().push(position);
        }
        Some(Self {
            first_token,
            divisor: DIVISORS.into_iter().find(|&it| it < largest).unwrap_or(1.0),
            operands,
            factors: None,
            additions: additions.len() - start,
        })
    }

    /// A step of [`Graph::rewrite`]: replaces those `inputs` of the node `id` that are scaled.
    pub fn scale_operands(
        &mut self,
        builder: &mut Builder,
        graph: &Graph,
        id: NodeId,
        inputs: &mut [NodeId],
    ) -> Result<(), Error> {
        for position in self.operands.remove(&id).into_iter().flatten() {
            let factors = match self.factors {
                Some(factors) => factors,
                None => *self.factors.insert(self.gather_factors(builder, graph)?),
            };
            let name = format!("{}.first_token{position}", graph[id].name);
            inputs[position] = builder.mul(&name, inputs[position], factors)?;
        }
        Ok(())
    }

    fn gather_factors(&self, builder: &mut Builder, graph: &Graph) -> Result<NodeId, Error> {
        let FirstToken { positions, context } = self.first_token;
        let name = &graph[positions].name;
        let positions = builder
            .graph()
            .find(name)
            .ok_or_else(|| Error::Unsuitable {
                node: name.clone(),
                reason: "must come before the layers",
            })?;
        let mut factors = vec![1.0; context];
        factors[0] /= self.divisor;
        let factors = Constant::new(Tensor::from_f32([context, 1], factors)?);
        let factors = builder.constant("first_token.table", factors)?;
        Ok(builder.apply("first_token", Op::Gather, &[factors, positions])?)
    }
}

/// The earliest operand that a branch is proportional to, as its reader and its position there.
fn ahead_of_large_values(uses: &Uses, Addition { sum, branch }: Addition) -> (NodeId, usize) {
    let graph = uses.graph;
    let is_own = |id: NodeId, op: Op| graph[id].op == op && uses.only_user(id).is_some();
    let output = graph[sum].inputs[branch];
    if !is_own(output, Op::Linear) {
        return (sum, branch);
    }
    let hidden = graph[output].inputs[0];
    if is_own(hidden, Op::Binary(BinaryOp::Mul))
        && graph[graph[hidden].inputs[1]].ty == graph[hidden].ty
    {
        (hidden, 1)
    } else {
        (output, 0)
    }
}
