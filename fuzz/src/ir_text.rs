//! The text form of graphs: parsing, verifying, simplifying, printing and running.

use ptero_exir::{
    Constant, Data, Element, Error, Graph, QuantizedWeight, Tensor, TensorType, WeightCodes,
    WeightFormat, execute, passes, text, verify,
};

use crate::accepted;

/// Quantized graphs that use every operator between them.
pub(crate) const GRAPHS: [&str; 4] = [
    include_str!("../graphs/attention.ir"),
    include_str!("../graphs/feed_forward.ir"),
    include_str!("../graphs/image.ir"),
    include_str!("../graphs/reductions.ir"),
];

/// A line of text may ask for terabytes. Such a graph is checked and printed, but not run.
const MOST_ELEMENTS_TO_RUN: u64 = 1 << 12;

/// Whether the input holds valid graphs.
pub fn run(input: &[u8]) -> bool {
    let Some(graphs) = accepted(parse(&String::from_utf8_lossy(input))) else {
        return false;
    };
    if accepted(verify(&graphs)).is_none() {
        return false;
    }
    for graph in &graphs {
        let printed = graph.to_string();
        let copy = parse(&printed).expect("what we print, we parse");
        assert_eq!(copy[0].to_string(), printed);
        let simple = passes::simplify(graph).expect("a valid graph can be simplified");
        if (graph.nodes()).all(|(_, node)| node.ty.element_count() <= MOST_ELEMENTS_TO_RUN) {
            for graph in [graph, &simple] {
                let inputs = graph.inputs().iter().map(|&id| filled(&graph[id].ty));
                let inputs: Result<_, _> = inputs.collect();
                accepted(inputs.and_then(|inputs| execute(graph, inputs)));
            }
        }
    }
    true
}

/// The sample graphs, and one in floats with the values of its constants.
pub fn seeds() -> Vec<Vec<u8>> {
    let float = "graph f {\n  x = input : f32[2]\n  c = constant values=[0.5, -1e3] : f32[2]\n  \
        d = mul(c, c) : f32[2]  # folds\n  y = sub(x, d) : f32[2]\n  return y, d\n}\n";
    GRAPHS.into_iter().chain([float]).map(Vec::from).collect()
}

/// Parses with constants that are made up when they are loaded.
pub(crate) fn parse(source: &str) -> Result<Vec<Graph>, Error> {
    text::parse(source, &mut |_, ty| {
        let ty = ty.clone();
        Ok(Constant::lazy(ty.clone(), move || filled(&ty)))
    })
}

fn filled(ty: &TensorType) -> Result<Tensor, Error> {
    let values = (0..ty.element_count()).map(|index| (index % 3) as i8);
    let data = match ty.element {
        Element::I32 => Data::I32(values.map(i32::from).collect()),
        Element::Weight(format) => Data::Weight(QuantizedWeight {
            channel_scales: vec![0.1; ty.shape[0]],
            block_multipliers: match format {
                WeightFormat::Block { size } => vec![2; ty.element_count() as usize / size],
                _ => Vec::new(),
            },
            codes: match format.code_bits() {
                16 => WeightCodes::I16(values.map(i16::from).collect()),
                _ => {
                    let mut codes = Vec::from_iter(values);
                    if let WeightFormat::Lattice(lattice) = format {
                        lattice.snap(&mut codes);
                    }
                    WeightCodes::I8(codes)
                }
            },
        }),
        _ => return Tensor::from_real(ty.clone(), values.map(f32::from).collect()),
    };
    Tensor::new(ty.clone(), data)
}
