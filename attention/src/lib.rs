//! The one description of attention: `softmax(queries · keys + mask) · values`.
//!
//! Use it through `ptero_exir::Graph::attention`. It is a crate of its own because the twin finds
//! attention in a stored graph, on a device that must not link the exporter.

/// What a node is, as far as attention goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Step<Id> {
    /// A matrix product.
    MatMul(Id, Id),
    /// A softmax along the last axis.
    Softmax(Id),
    /// A sum.
    Add(Id, Id),
    /// A function of each element by itself, such as a conversion or a soft cap.
    Map(Id),
    /// Two parts, joined along an axis that is counted from the last, which is 0.
    Concat(Id, Id, usize),
}

/// The nodes of one attention.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attention<Id> {
    /// `[.., heads, rows, head size]`
    pub queries: Id,
    /// `[.., groups, head size, slots]`
    pub keys: Entries<Id>,
    /// `[.., groups, slots, head size]`
    pub values: Entries<Id>,
    /// The product of queries and keys.
    pub scores: Id,
    /// Every later node up to the last product, in order. Each reads the one before.
    pub chain: Vec<Id>,
    /// The mask, if one is added to the scores.
    pub mask: Option<Mask<Id>>,
    /// The softmax, which is in [`chain`](Self::chain).
    pub softmax: Id,
    /// The product of probabilities and values.
    pub mixed: Id,
}

/// Keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entries<Id> {
    /// What the product reads.
    pub all: Id,
    /// The earlier slots, if `all` joins two parts.
    pub cache: Option<Id>,
    /// The later part, or else `all`.
    pub new: Id,
}

/// `sum = scores + mask`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mask<Id> {
    /// The scores, after any maps.
    pub scores: Id,
    /// What is added.
    pub mask: Id,
    /// The sum, which is in [`Attention::chain`].
    pub sum: Id,
}

impl<Id: Copy> Attention<Id> {
    /// The attention whose last product is `mixed`. `step` tells what a node is.
    ///
    /// Other nodes may read the inner ones. A caller that changes or drops them checks that.
    pub fn ending_at(mixed: Id, step: impl Fn(Id) -> Option<Step<Id>>) -> Option<Self> {
        let before_maps = |mut id: Id, chain: &mut Vec<Id>| {
            while let Some(Step::Map(input)) = step(id) {
                chain.push(std::mem::replace(&mut id, input));
            }
            id
        };
        let is_scores = |id| {
            matches!(
                step(before_maps(id, &mut Vec::new())),
                Some(Step::MatMul(..))
            )
        };
        let entries = |all: Id, slot_axis: usize| {
            let (cache, new) = match step(all) {
                Some(Step::Concat(cache, new, axis)) if axis == slot_axis => (Some(cache), new),
                _ => (None, all),
            };
            Entries { all, cache, new }
        };

        let Step::MatMul(probabilities, values) = step(mixed)? else {
            return None;
        };
        let (mut chain, mut mask) = (Vec::new(), None);
        let softmax = before_maps(probabilities, &mut chain);
        let Step::Softmax(logits) = step(softmax)? else {
            return None;
        };
        chain.push(softmax);
        let mut scores = before_maps(logits, &mut chain);
        if let Step::Add(a, b) = step(scores)? {
            let (sum, (added_to, added)) = (scores, if is_scores(a) { (a, b) } else { (b, a) });
            chain.push(sum);
            mask = Some(Mask {
                scores: added_to,
                mask: added,
                sum,
            });
            scores = before_maps(added_to, &mut chain);
        }
        let Step::MatMul(queries, keys) = step(scores)? else {
            return None;
        };
        chain.reverse();
        Some(Self {
            queries,
            keys: entries(keys, 0),
            values: entries(values, 1),
            scores,
            chain,
            mask,
            softmax,
            mixed,
        })
    }
}
