//! Who reads each value. A pass asks this before it changes a weight.

use ptero_exir::{Element, Graph, NodeId, Op};

pub(crate) struct Uses<'g> {
    pub graph: &'g Graph,
    users: Vec<Vec<NodeId>>,
}

impl<'g> Uses<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        Self {
            graph,
            users: graph.users(),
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
}
