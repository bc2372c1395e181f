//! Decides each value's width and each weight's format, and which values share an encoding.

use std::collections::HashMap;

use ptero_exir::passes::expand_composites;
use ptero_exir::{Composite, Element, Encoding, Graph, Lattice, Node, NodeId, Op, WeightFormat};

use crate::tied::{TABLE_ENCODING, TIED_FORMATS, TiedTable};
use crate::{Config, Error, OperandRule, Rules, Width};

/// Below this, GELU is within 0.00005 of zero.
const GELU_FLOOR: f32 = -4.25;

/// Values that share one encoding.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub width: Width,
    pub symmetric: bool,
    pub fixed: Option<Encoding>,
    /// Whether any member depends on the graph's inputs, so that its range is only an estimate.
    pub varies: bool,
    /// Its readers make no difference between this and any lower value, so the codes may end here.
    pub floor: f32,
}

/// The outcome of applying a backend's rules and a configuration to a float graph.
#[derive(Clone, Debug)]
pub(crate) struct Annotations {
    pub groups: Vec<Group>,
    /// By node. `None` for indices and weights.
    pub group_of: Vec<Option<usize>>,
    /// For each weight, the formats that it may take; never empty.
    pub formats: HashMap<NodeId, Vec<WeightFormat>>,
    /// Operands, as node and position, that must be converted to a width and symmetry first.
    pub conversions: HashMap<(NodeId, usize), (Width, bool)>,
    pub tied: Option<TiedTable>,
    pub has_coarse_sums: bool,
}

/// The weight that `node` reads, if it is an operator with one.
pub(crate) fn weight_of(node: &Node) -> Option<NodeId> {
    matches!(node.op, Op::Linear | Op::Conv2d { .. }).then(|| node.inputs[1])
}

/// The graph in which each composite that the backend does not take whole is its body.
pub(crate) fn expand(graph: &Graph, rules: &dyn Rules) -> Result<Graph, Error> {
    let expands = |_, composite| Ok(!rules.takes_whole(composite));
    Ok(expand_composites(graph, expands)?)
}

pub(crate) fn annotate(
    graph: &Graph,
    rules: &dyn Rules,
    config: &Config,
) -> Result<Annotations, Error> {
    if let Some((_, node)) = graph
        .nodes()
        .find(|(_, node)| !matches!(node.ty.element, Element::F32 | Element::I32))
    {
        return Err(Error::NotFloat {
            node: node.name.clone(),
        });
    }
    let (group_of, count) = share_encodings(graph);
    let group = Group {
        width: config.activations,
        symmetric: false,
        fixed: None,
        varies: false,
        floor: GELU_FLOOR,
    };
    let mut annotations = Annotations {
        groups: vec![group; count],
        group_of,
        formats: HashMap::new(),
        conversions: HashMap::new(),
        tied: None,
        has_coarse_sums: rules.has_coarse_sums(),
    };
    annotations.apply_width_overrides(graph, config)?;
    annotations.apply_rules(graph, rules);
    annotations.lower_floors(graph);
    annotations.list_formats(graph, rules, config)?;
    annotations.tied = annotations.tie_table(graph);
    Ok(annotations)
}

/// Groups the values that data-moving operators join. Returns each node's group, and their number.
fn share_encodings(graph: &Graph) -> (Vec<Option<usize>>, usize) {
    let mut neighbours = vec![Vec::new(); graph.len()];
    let mut needs_group: Vec<bool> = graph
        .nodes()
        .map(|(_, node)| node.ty.element == Element::F32)
        .collect();
    for (id, node) in graph.nodes() {
        if let Some(weight) = weight_of(node) {
            needs_group[weight.index()] = false;
        }
        for input in node.inputs.iter().filter(|_| node.op.moves_data()) {
            neighbours[id.index()].push(input.index());
            neighbours[input.index()].push(id.index());
        }
    }
    let mut group_of = vec![None; graph.len()];
    let mut count = 0;
    for start in 0..graph.len() {
        let mut pending = vec![start];
        while let Some(member) = pending.pop() {
            if std::mem::take(&mut needs_group[member]) {
                group_of[member] = Some(count);
                pending.extend(&neighbours[member]);
            }
        }
        count += usize::from(group_of[start] == Some(count));
    }
    (group_of, count)
}

impl Annotations {
    pub fn group(&self, id: NodeId) -> Option<&Group> {
        Some(&self.groups[self.group_of[id.index()]?])
    }

    pub fn is_tied_table(&self, id: NodeId) -> bool {
        self.tied.as_ref().is_some_and(|it| it.table == id)
    }

    pub fn is_tied_piece(&self, id: NodeId) -> bool {
        (self.tied.as_ref()).is_some_and(|it| it.pieces.contains(&id))
    }

    /// `None` where overrides ask for what a byte for each code cannot hold. Then the table is
    /// rounded and stored by itself.
    fn tie_table(&mut self, graph: &Graph) -> Option<TiedTable> {
        let tied = TiedTable::find(graph)?;
        let fits_a_byte = |&id: &NodeId| {
            let formats = &self.formats[&graph[id].inputs[1]];
            formats.iter().all(|it| TIED_FORMATS.contains(it))
        };
        let fits = self.group(tied.rows)?.width == Width::U16
            && self.group(tied.gather)?.width == Width::U8
            && tied.pieces.iter().all(fits_a_byte);
        if !fits {
            return None;
        }
        self.groups[self.group_of[tied.gather.index()]?].fixed = Some(TABLE_ENCODING);
        Some(tied)
    }

    fn apply_width_overrides(&mut self, graph: &Graph, config: &Config) -> Result<(), Error> {
        for exception in &config.overrides {
            let Some(width) = exception.width else {
                continue;
            };
            let matching = graph
                .nodes()
                .filter(|(_, node)| exception.matches(&node.name));
            let groups: Vec<usize> = matching
                .filter_map(|(id, _)| self.group_of[id.index()])
                .collect();
            if groups.is_empty() {
                return Err(Error::UnusedOverride {
                    pattern: exception.pattern.clone(),
                    wanted: "activation",
                });
            }
            for group in groups {
                self.groups[group].width = width;
                self.groups[group].fixed = exception.encoding;
            }
        }
        Ok(())
    }

    fn apply_rules(&mut self, graph: &Graph, rules: &dyn Rules) {
        let mut operands: Vec<(NodeId, usize, usize, OperandRule)> = Vec::new();
        let mut fixed_by_backend = Vec::new();
        for (id, node) in graph.nodes() {
            let Some(index) = self.group_of[id.index()] else {
                continue;
            };
            if node.op.moves_data() {
                continue;
            }
            let group = &mut self.groups[index];
            group.varies |= node.constant().is_none();
            fixed_by_backend.push((index, rules.fixed_output(&node.op, group.width)));
            for (position, input) in node
                .inputs
                .iter()
                .enumerate()
                .filter(|_| !matches!(node.op, Op::Convert | Op::Composite(_)))
            {
                if let Some(operand) = self.group_of[input.index()] {
                    operands.push((
                        id,
                        position,
                        operand,
                        rules.operand(&node.op, position, group.width),
                    ));
                }
            }
        }
        // A fixed range suits a group only if every source of the group has it.
        let mut agreed: HashMap<usize, Option<Encoding>> = HashMap::new();
        for (index, encoding) in fixed_by_backend {
            agreed
                .entry(index)
                .and_modify(|known| *known = known.filter(|_| *known == encoding))
                .or_insert(encoding);
        }
        for (index, encoding) in agreed {
            self.groups[index].fixed = self.groups[index].fixed.or(encoding);
        }
        for (id, position, operand, rule) in operands {
            let group = &mut self.groups[operand];
            let width = group.width.clamp(rule.narrowest, rule.widest);
            if width == group.width && (!rule.symmetric || group.fixed.is_none()) {
                group.symmetric |= rule.symmetric;
            } else {
                self.conversions
                    .insert((id, position), (width, rule.symmetric));
            }
        }
    }

    /// Only what GELU alone reads keeps a floor. That gives it finer codes, and keeps Qualcomm's
    /// GELU from its far end, where it gives `x / 4096` in place of zero.
    fn lower_floors(&mut self, graph: &Graph) {
        let is_gelu = |op: &Op| matches!(op, Op::Composite(Composite::Gelu | Composite::GeluTanh));
        let nodes = graph.nodes().map(|(_, node)| node);
        let readers = nodes.filter(|node| !node.op.moves_data() && !is_gelu(&node.op));
        for id in readers.flat_map(|node| &node.inputs).chain(graph.outputs()) {
            if let Some(index) = self.group_of[id.index()] {
                self.groups[index].floor = f32::NEG_INFINITY;
            }
        }
    }

    fn list_formats(
        &mut self,
        graph: &Graph,
        rules: &dyn Rules,
        config: &Config,
    ) -> Result<(), Error> {
        let readers = || {
            graph
                .nodes()
                .filter_map(|(id, node)| Some((id, node, weight_of(node)?)))
        };
        let exceptions = || {
            config
                .overrides
                .iter()
                .filter(|exception| exception.weights.is_some())
        };
        if let Some(unused) = exceptions()
            .find(|exception| !readers().any(|(_, node, _)| exception.matches(&node.name)))
        {
            return Err(Error::UnusedOverride {
                pattern: unused.pattern.clone(),
                wanted: "operator with weights",
            });
        }
        for (id, node, weight) in readers() {
            let asked = config.formats_of(&node.name);
            let columns = graph[weight].ty.shape.last().copied().unwrap_or(0);
            let width = self
                .group(id)
                .map_or(config.activations, |group| group.width);
            let fits = |format: &WeightFormat| {
                let well_formed = match *format {
                    WeightFormat::Block { size } => {
                        node.op == Op::Linear && columns.checked_rem(size) == Some(0)
                    }
                    WeightFormat::Lattice(_) => {
                        node.op == Op::Linear && columns.is_multiple_of(Lattice::TILE)
                    }
                    WeightFormat::PerChannel { bits } => matches!(bits, 4 | 8 | 16),
                };
                well_formed
                    && graph[weight].constant().is_some()
                    && rules.supports_weights(*format, columns, width)
            };
            let mut allowed: Vec<WeightFormat> = asked.iter().copied().filter(fits).collect();
            let suits = |format: &WeightFormat| !rules.avoids_weights(*format, columns);
            if allowed.iter().any(suits) {
                allowed.retain(suits);
            }
            if allowed.is_empty() {
                return Err(Error::NoWeightFormat {
                    node: node.name.clone(),
                    columns,
                    formats: asked.to_vec(),
                });
            }
            self.formats.insert(weight, allowed);
        }
        Ok(())
    }
}
