//! A graph with inputs, for the tests of passes that change no value.

use ptero_exir::{
    Constant, Data, Error, Graph, NodeId, QuantizedWeight, Tensor, TensorType, WeightCodes,
    execute, text,
};

/// Each constant is a weight of 8 bits.
fn weight(ty: &TensorType) -> Result<Constant, Error> {
    let codes = (0..ty.element_count()).map(|at| (at * 37 % 101) as i8 - 50);
    let weight = QuantizedWeight {
        codes: WeightCodes::I8(codes.collect()),
        channel_scales: vec![0.01; ty.shape[0]],
        block_multipliers: Vec::new(),
    };
    Tensor::new(ty.clone(), Data::Weight(weight)).map(Constant::new)
}

pub struct Sample {
    pub graph: Graph,
    inputs: Vec<Tensor>,
}

impl Sample {
    /// `value` gives each input's element at each index.
    pub fn parse(source: &str, value: impl Fn(NodeId, u64) -> f32) -> Self {
        let graph = text::parse(source, &mut |_, ty| weight(ty))
            .unwrap()
            .remove(0);
        let input = |&id: &NodeId| {
            let ty = graph[id].ty.clone();
            let values = (0..ty.element_count()).map(|at| value(id, at));
            Tensor::from_real(ty, values.collect()).unwrap()
        };
        let inputs = graph.inputs().iter().map(input).collect();
        Self { graph, inputs }
    }

    /// The first output of `graph` on these inputs.
    pub fn output_of(&self, graph: &Graph) -> Vec<f32> {
        execute(graph, self.inputs.clone())
            .unwrap()
            .remove(0)
            .into_real()
    }
}
