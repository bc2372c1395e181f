//! The blob: a header, the graphs of all methods, and the constants that they share.
//!
//! | Bytes | Holds, little-endian |
//! |---|---|
//! | 0..8 | `PTEROCPU` |
//! | 8..12 | The lowest version that has all its operators and weights, so that older runners take what they can |
//! | 12..16 | The length of the graphs |
//! | 16..24 | Their XXH3 hash |
//! | 24.. | The graphs, as postcard encodes a list of [`Net`] |
//! | From the next multiple of 64 | The constants |

use xxhash_rust::xxh3::xxh3_64;

use super::{ALIGNMENT, Net, Node};
use crate::Error;

const MAGIC: &[u8; 8] = b"PTEROCPU";
/// The newest version that this crate reads.
pub const VERSION: u32 = 4;
const HEADER_LEN: usize = 24;
/// Over a hundred times what a decoder of 30 layers takes.
const MAX_GRAPHS_LEN: usize = 16 << 20;

/// All that comes before the constants, or `None` if the graphs are too large.
#[cfg(feature = "export")]
pub fn encode(nets: &[Net]) -> Option<Vec<u8>> {
    let graphs = postcard::to_allocvec(nets).ok()?;
    (graphs.len() <= MAX_GRAPHS_LEN).then(|| seal(&graphs, lowest_version(nets)))
}

fn lowest_version(nets: &[Net]) -> u32 {
    let nodes = nets.iter().flat_map(|net| &net.nodes);
    nodes.map(Node::since_version).fold(1, u32::max)
}

/// Puts the header before encoded graphs, and the padding after them.
#[cfg(feature = "export")]
fn seal(graphs: &[u8], version: u32) -> Vec<u8> {
    let (len, hash) = (
        (graphs.len() as u32).to_le_bytes(),
        xxh3_64(graphs).to_le_bytes(),
    );
    let mut head = [&MAGIC[..], &version.to_le_bytes(), &len, &hash, graphs].concat();
    head.resize(head.len().next_multiple_of(ALIGNMENT), 0);
    head
}

/// The checked graph of `method`, and where in `blob` the constants start.
pub fn decode(blob: &[u8], method: &str) -> Result<(Net, usize), Error> {
    let cut_short = || Error::damaged("its CPU blob is cut short");
    let (magic, rest) = blob.split_first_chunk().ok_or_else(cut_short)?;
    let (version, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    let (len, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    let (hash, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    if magic != MAGIC {
        return Err(Error::damaged("its CPU blob has no header"));
    }
    let (found, supported) = (u32::from_le_bytes(*version), VERSION);
    if !(1..=supported).contains(&found) {
        return Err(Error::Version { found, supported });
    }
    let len = u32::from_le_bytes(*len) as usize;
    let graphs = rest.get(..len).ok_or_else(cut_short)?;
    if len > MAX_GRAPHS_LEN || xxh3_64(graphs) != u64::from_le_bytes(*hash) {
        return Err(Error::damaged("its graphs do not match their checksum"));
    }
    let nets: Vec<Net> = postcard::from_bytes(graphs)
        .map_err(|cause| Error::damaged(format!("its graphs cannot be read: {cause}")))?;
    if lowest_version(&nets) != found {
        return Err(Error::damaged(
            "its graphs are not of the version that it states",
        ));
    }
    let net = nets.into_iter().find(|net| net.method == method);
    let net = net.ok_or_else(|| Error::damaged(format!("it has no graph for `{method}`")))?;
    let start = (HEADER_LEN + len).next_multiple_of(ALIGNMENT);
    net.check(blob.len().checked_sub(start).ok_or_else(cut_short)?)?;
    Ok((net, start))
}

#[cfg(test)]
mod tests {
    use crate::code::Encoding;
    use crate::net::{Element, Net, Node, Op, PadMode, ReduceKind};
    use crate::weights::{Lattice, Packing};

    fn encoded(value: &impl serde::Serialize) -> Vec<u8> {
        postcard::to_allocvec(value).unwrap()
    }

    /// Released files hold these bytes. Add to this test, and never change it.
    #[test]
    fn the_encoding_is_that_of_every_release() {
        let (window, stride, padding) = ([2, 3], [4, 5], [6, 7]);
        let operators: [(Op, &[u8]); 22] = [
            (Op::Input, &[]),
            (Op::Constant { offset: 300 }, &[0xac, 2]),
            (Op::Linear, &[]),
            (Op::Conv2d { stride, padding }, &[4, 5, 6, 7]),
            (Op::MaxPool { window, stride }, &[2, 3, 4, 5]),
            (Op::AveragePool { window, stride }, &[2, 3, 4, 5]),
            (Op::MatMul, &[]),
            (Op::Add, &[]),
            (Op::Sub, &[]),
            (Op::Mul, &[]),
            (Op::Sigmoid, &[]),
            (Op::Relu, &[]),
            (Op::Softmax, &[]),
            (Op::RmsNorm { epsilon: 1.0 }, &[0, 0, 0x80, 0x3f]),
            (Op::Gather, &[]),
            (Op::Reshape, &[]),
            (
                Op::Transpose {
                    permutation: vec![1, 0],
                },
                &[2, 1, 0],
            ),
            (Op::Slice { axis: 1, start: 9 }, &[1, 9]),
            (Op::Concat { axis: 3 }, &[3]),
            (Op::Convert, &[]),
            (Op::LookUp, &[]),
            (Op::GatherCodes, &[]),
        ];
        for (tag, (op, fields)) in (0..).zip(operators) {
            assert_eq!(encoded(&op), [&[tag], fields].concat(), "{op:?}");
            assert_eq!(op.since_version(), u32::from(tag).max(19) - 18);
        }
        let reduce = |kind| Op::Reduce {
            kind,
            axes: vec![3],
        };
        let pad = |mode| Op::Pad {
            mode,
            widths: vec![[8, 9]],
        };
        let of_version_4: [(Op, &[u8]); 10] = [
            (Op::GroupedConv2d { stride, padding }, &[22, 4, 5, 6, 7]),
            (Op::Div, &[23]),
            (Op::LayerNorm { epsilon: 1.0 }, &[24, 0, 0, 0x80, 0x3f]),
            (reduce(ReduceKind::Sum), &[25, 0, 1, 3]),
            (reduce(ReduceKind::Mean), &[25, 1, 1, 3]),
            (reduce(ReduceKind::Max), &[25, 2, 1, 3]),
            (reduce(ReduceKind::Min), &[25, 3, 1, 3]),
            (pad(PadMode::Zero), &[26, 0, 1, 8, 9]),
            (pad(PadMode::Edge), &[26, 1, 1, 8, 9]),
            (pad(PadMode::Reflect), &[26, 2, 1, 8, 9]),
        ];
        for (op, bytes) in of_version_4 {
            assert_eq!(encoded(&op), bytes, "{op:?}");
            assert_eq!(op.since_version(), 4);
        }
        let (scale, zero, max) = (2.0, 7, 255);
        let (group, generator) = (2, [1, 4, 1, 4, 1, 4, 1, 4]);
        let lattice = Packing::Lattice(Lattice { group, generator });
        let elements: [(Element, &[u8]); 7] = [
            (Element::F32, &[0]),
            (Element::I32, &[1]),
            (
                Element::Code(Encoding { scale, zero, max }),
                &[2, 0, 0, 0, 0x40, 7, 0xff, 1],
            ),
            (Element::Weight(Packing::Nibbles { block: 32 }), &[3, 0, 32]),
            (Element::Weight(Packing::Bytes), &[3, 1]),
            (Element::Weight(Packing::Words), &[3, 2]),
            (Element::Weight(lattice), &[3, 3, 2, 1, 4, 1, 4, 1, 4, 1, 4]),
        ];
        for (element, bytes) in elements {
            assert_eq!(encoded(&element), bytes, "{element:?}");
        }
        let node = Node {
            op: Op::Add,
            inputs: vec![8, 9],
            element: Element::I32,
            shape: vec![5],
        };
        let net = Net {
            method: "m".into(),
            nodes: vec![node],
            outputs: vec![4],
        };
        assert_eq!(
            encoded(&vec![net]),
            [1, 1, b'm', 1, 7, 2, 8, 9, 1, 1, 5, 1, 4]
        );
    }
}
