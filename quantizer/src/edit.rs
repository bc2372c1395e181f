//! Collects changes to a graph's constants that keep its function, then applies them at once.

use std::collections::HashMap;

use ptero_exir::{BinaryOp, Builder, Constant, Element, Graph, NodeId, Op};

use crate::Error;

/// An element-wise operation, put in front of one operand of a node.
pub(crate) struct Insertion {
    pub name: String,
    pub op: BinaryOp,
    pub operand: Operand,
}

/// The second operand of an [`Insertion`].
pub(crate) enum Operand {
    Constant(Constant),
    /// Rows of a table. Insertions that give the same name share one look-up.
    Rows {
        name: &'static str,
        table: Constant,
        indices: NodeId,
    },
}

pub(crate) struct Edits<'g> {
    pub graph: &'g Graph,
    users: Vec<Vec<NodeId>>,
    constants: HashMap<NodeId, Constant>,
    insertions: HashMap<NodeId, Vec<(usize, Insertion)>>,
}

impl<'g> Edits<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        Self {
            graph,
            users: graph.users(),
            constants: HashMap::new(),
            insertions: HashMap::new(),
        }
    }

    pub fn users(&self, id: NodeId) -> &[NodeId] {
        &self.users[id.index()]
    }

    /// The one reader of `id`, if nothing else, not even the caller of the graph, sees it.
    pub fn only_user(&self, id: NodeId) -> Option<NodeId> {
        match self.users(id) {
            &[user] if !self.graph.outputs().contains(&id) => Some(user),
            _ => None,
        }
    }

    /// Operand `position` of `user`, if it is a float constant that may be changed for it alone.
    pub fn own_constant(&self, user: NodeId, position: usize) -> Option<NodeId> {
        let id = *self.graph[user].inputs.get(position)?;
        let is_float = self.graph[id].constant()?.ty().element == Element::F32;
        (is_float && self.only_user(id) == Some(user)).then_some(id)
    }

    /// The weight of `id`, if that is a `Linear` with a weight of its own.
    pub fn linear_weight(&self, id: NodeId) -> Option<NodeId> {
        self.own_constant(id, 1)
            .filter(|_| self.graph[id].op == Op::Linear)
    }

    /// Adds a step to what happens to the constant `id` when it is loaded.
    pub fn change(&mut self, id: NodeId, edit: impl Fn(&mut [f32]) + Send + Sync + 'static) {
        if let Some(current) = self.constants.get(&id).or(self.graph[id].constant()) {
            let changed = current.map(move |values| {
                edit(values);
                Ok(())
            });
            self.constants.insert(id, changed);
        }
    }

    /// Passes the first operand of `user` through `insertion`, after any inserted before.
    pub fn insert_before(&mut self, user: NodeId, insertion: Insertion) {
        self.insert_at(user, 0, insertion);
    }

    /// The same for the operand at `position`.
    pub fn insert_at(&mut self, user: NodeId, position: usize, insertion: Insertion) {
        let list = self.insertions.entry(user).or_default();
        list.push((position, insertion));
    }

    pub fn apply(self) -> Result<Graph, Error> {
        self.graph.rewrite(|builder, id, inputs| {
            let node = &self.graph[id];
            if let Some(constant) = self.constants.get(&id) {
                return Ok(builder.constant(&node.name, constant.clone())?);
            }
            let mut inputs = inputs.to_vec();
            for (position, insertion) in self.insertions.get(&id).into_iter().flatten() {
                let Insertion { name, op, operand } = insertion;
                let operands = [inputs[*position], self.add_operand(builder, name, operand)?];
                inputs[*position] = builder.apply(name, Op::Binary(*op), &operands)?;
            }
            Ok(builder.copy(node, &inputs)?)
        })
    }

    fn add_operand(
        &self,
        builder: &mut Builder,
        user: &str,
        operand: &Operand,
    ) -> Result<NodeId, Error> {
        let (name, table, indices) = match operand {
            Operand::Constant(it) => {
                return Ok(builder.constant(&format!("{user}.by"), it.clone())?);
            }
            Operand::Rows {
                name,
                table,
                indices,
            } => (name, table, &self.graph[*indices].name),
        };
        if let Some(known) = builder.graph().find(name) {
            return Ok(known);
        }
        let indices = builder.graph().find(indices).expect("an input comes first");
        let table = builder.constant(&format!("{name}.table"), table.clone())?;
        Ok(builder.apply(name, Op::Gather, &[table, indices])?)
    }
}

/// Multiplies each column of a row-major matrix by its factor.
pub(crate) fn scale_columns(values: &mut [f32], factors: &[f32]) {
    for row in values.chunks_exact_mut(factors.len()) {
        row.iter_mut()
            .zip(factors)
            .for_each(|(value, factor)| *value *= factor);
    }
}
