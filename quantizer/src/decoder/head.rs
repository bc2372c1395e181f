//! A language model's head, which has a row for each token and may be its embedding table too.
//!
//! Tokenizers number tokens roughly by falling frequency, and an error in a rare token's row costs
//! little. So the head is cut into pieces, each of which gets its own format.
//!
//! An embedding table that equals the head is tied to it, and so stored once. For
//! that both use one basis of their own, with a square weight after the gather and one before the
//! head, which also take in the rotation of the residual stream and the last norm's weight.

use ndarray::{Array2, ArrayView2, s};
use ptero_exir::{Constant, Graph, NodeId, Op, Tensor, WeightFormat};
use ptero_linalg::{Precision, Update, cholesky, solve_lower};
use rand::SeedableRng;

use crate::matrix::{product, rows_of};
use crate::rotate::Orthogonal;
use crate::tied::TIED_FORMATS;
use crate::{Error, Monitor, Override};

/// The rows that a table's statistics are taken from.
const SAMPLED_ROWS: usize = 8192;
/// Directions with more than this many times the mean energy are brought down to about that.
const FLATTENED_FROM: f64 = 8.0;

/// What [`split_head`] made of a head.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Head {
    /// The `Linear` nodes that give the logits, in order.
    pub pieces: Vec<String>,
    /// The square `Linear` nodes on either side of a tied embedding table.
    bases: Vec<String>,
}

impl Head {
    /// Whether the embedding table is stored with the head.
    pub fn is_tied(&self) -> bool {
        !self.bases.is_empty()
    }

    /// The formats that suit the new weights: 4 to 8 bits for a piece, and 8 for a basis. Put them
    /// before any other overrides, which then win.
    pub fn overrides(&self) -> Vec<Override> {
        let piece = |name: &String| Override::weights_among(name, &TIED_FORMATS);
        let basis = |name: &String| Override::weights(name, WeightFormat::PerChannel { bits: 8 });
        let pieces = self.pieces.iter().map(piece);
        pieces.chain(self.bases.iter().map(basis)).collect()
    }
}

/// Cuts the `Linear` node `head` before each row in `cuts`, which rise. The logits keep its name,
/// and the graph's function stays as it is. Call it before [`rotate`](crate::rotate()).
///
/// With `tie`, an embedding table that is a multiple of the head will be quantized and stored with
/// it. The new weights go through [`Monitor::keep`].
pub fn split_head(
    graph: &Graph,
    head: NodeId,
    cuts: &[usize],
    tie: bool,
    monitor: &mut dyn Monitor,
) -> Result<(Graph, Head), Error> {
    let name = graph[head].name.as_str();
    let unsuitable = |reason| Error::Unsuitable {
        node: name.to_owned(),
        reason,
    };
    let stored = (graph[head].op == Op::Linear).then(|| graph[graph[head].inputs[1]].constant());
    let stored =
        (stored.flatten()).ok_or_else(|| unsuitable("is not a linear layer with a weight"))?;
    let tokens = stored.ty().shape[0];
    let width = stored.ty().shape[1];
    let bounds = [&[0], cuts, &[tokens]].concat();
    if !bounds.is_sorted_by(|a, b| a < b) {
        return Err(unsuitable("cannot be cut there: a piece would be empty"));
    }

    let users = graph.users();
    let is_embedding = |&(id, node): &(NodeId, &ptero_exir::Node)| {
        node.op == Op::Gather
            && graph[node.inputs[0]].ty == *stored.ty()
            && users[node.inputs[0].index()].len() == 1
            && matches!(users[id.index()][..], [user] if graph[user].op == Op::Convert)
    };
    let gather = graph.nodes().find(is_embedding).filter(|_| tie);
    let table = gather.and_then(|(_, node)| graph[node.inputs[0]].constant());
    let table = table.map(|it| Ok::<_, Error>(sample(rows_of(&it.load_real()?, width)).to_owned()));
    let table = table.transpose()?;
    let real = stored.load_real()?;
    let weight = rows_of(&real, width);
    let basis = table.and_then(|table| Basis::shared_by(table.view(), sample(weight)));
    let gather = gather.map(|(id, _)| id).filter(|_| basis.is_some());

    let piece_name = |index| match cuts {
        [] => name.to_owned(),
        _ => format!("{name}.{index}"),
    };
    let names: Vec<String> = (0..=cuts.len()).map(piece_name).collect();
    let mut pieces = Vec::new();
    for (name, ends) in names.iter().zip(bounds.windows(2)) {
        let rows = weight.slice(s![ends[0]..ends[1], ..]);
        let rows = basis
            .as_ref()
            .map_or_else(|| rows.to_owned(), |it| product(rows, it.into.view()));
        pieces.push(monitor.keep(&format!("{name}.float"), tensor(rows)?)?);
    }
    drop(real);

    let mut bases = Vec::new();
    let split = graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let is_table = gather.is_some_and(|it| graph[it].inputs[0] == id);
        Ok::<_, Error>(match &basis {
            _ if id == head => {
                let mut x = inputs[0];
                if let Some(basis) = &basis {
                    let weight = Constant::new(tensor(basis.back.clone())?);
                    x = builder.linear(&format!("{name}.basis"), x, weight)?;
                    bases.push(builder.graph()[x].name.clone());
                }
                let each = names.iter().zip(&pieces);
                let parts = each.map(|(name, piece)| builder.linear(name, x, piece.clone()));
                match &parts.collect::<Result<Vec<_>, _>>()?[..] {
                    &[whole] => whole,
                    parts => builder.concat(name, parts, node.ty.shape.len() - 1)?,
                }
            }
            // The old weight is left without a reader, and must not hold on to its name.
            _ if id == graph[head].inputs[1] && users[id.index()].len() == 1 => {
                builder.constant(&format!("{name}.whole"), stored.clone())?
            }
            Some(_) if is_table => builder.constant(&node.name, Constant::stacked(&pieces)?)?,
            Some(basis) if gather.is_some_and(|it| node.inputs == [it]) => {
                let rows = format!("{}.rows", graph[node.inputs[0]].name);
                let rows = builder.apply(&rows, Op::Convert, inputs)?;
                let weight = tensor(basis.back.t().mapv(|it| it * basis.table_factor))?;
                bases.push(node.name.clone());
                builder.linear(&node.name, rows, Constant::new(weight))?
            }
            _ => builder.copy(node, inputs)?,
        })
    })?;
    let head = Head {
        pieces: names,
        bases,
    };
    Ok((ptero_exir::passes::remove_dead_code(&split)?, head))
}

fn sample(rows: ArrayView2<f32>) -> ArrayView2<f32> {
    let step = rows.nrows().div_ceil(SAMPLED_ROWS);
    rows.slice_move(s![..;step, ..])
}

fn tensor(matrix: Array2<f32>) -> Result<Tensor, ptero_exir::Error> {
    let shape = matrix.shape().to_vec();
    let values = match matrix.is_standard_layout() {
        true => matrix.into_raw_vec_and_offset().0,
        false => matrix.iter().copied().collect(),
    };
    Tensor::from_f32(shape, values)
}

/// The basis in which a tied table is stored: `stored = head · into`, and `head = stored · back`.
struct Basis {
    into: Array2<f32>,
    back: Array2<f32>,
    /// The table over the head.
    table_factor: f32,
}

impl Basis {
    /// Flattens the few directions that all rows share, such as their mean, so that they take no
    /// range from the rest, and then rotates. `None` unless `table` is a multiple of `head`.
    fn shared_by(table: ArrayView2<f32>, head: ArrayView2<f32>) -> Option<Self> {
        let dot = |a: ArrayView2<f32>, b: ArrayView2<f32>| -> f64 {
            a.iter()
                .zip(b)
                .map(|(&a, &b)| f64::from(a) * f64::from(b))
                .sum()
        };
        let both = dot(table, head);
        let size = dot(head, head);
        let is_multiple = both * both > (1.0 - 1e-9) * size * dot(table, table);
        if !is_multiple {
            return None;
        }
        let width = head.ncols();
        let floor = FLATTENED_FROM * size / width as f64;
        let mut lower = Array2::eye(width);
        Precision::Full.gram_lower(
            lower.view_mut(),
            head,
            floor.recip() as f32,
            Update::Accumulate,
        );
        cholesky(lower.view_mut()).ok()?;

        let mut rotation = Array2::eye(width);
        // Were it the residual stream's rotation, the square weights would be nearly diagonal, which
        // a scale for each row holds badly.
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        random.set_stream(1);
        Orthogonal::random(width, &mut random).rotate_rows(rotation.as_slice_mut()?);
        let mut inverse = Array2::eye(width);
        solve_lower(lower.view(), inverse.view_mut());
        Some(Self {
            into: product(inverse.t(), rotation.view()),
            back: product(rotation.t(), lower.t()),
            table_factor: (both / size) as f32,
        })
    }
}
