//! The description of attention.

use crate::graph;

const SOURCE: &str = "graph forward {
  q = input : f32[1, 2, 3, 4]
  cache = input : f32[1, 1, 4, 5]
  new = input : f32[1, 1, 4, 3]
  v = input : f32[1, 1, 8, 4]
  mask = input : f32[1, 1, 3, 8]
  k = concat(cache, new) axis=3 : f32[1, 1, 4, 8]
  scores = matmul(q, k) : f32[1, 2, 3, 8]
  mapped = gelu(scores) : f32[1, 2, 3, 8]
  sum = add(mask, mapped) : f32[1, 2, 3, 8]
  weights = softmax(sum) : f32[1, 2, 3, 8]
  mixed = matmul(weights, v) : f32[1, 2, 3, 4]
  return mixed
}";

#[test]
fn each_part_is_found_through_a_composite_and_a_cache() {
    let graph = graph(SOURCE);
    let id = |name| graph.find(name).unwrap();
    let [found] = &graph.attentions().collect::<Vec<_>>()[..] else {
        panic!("there is one attention");
    };
    assert_eq!(found.chain, ["mapped", "sum", "weights"].map(id));
    assert_eq!((found.queries, found.scores), (id("q"), id("scores")));
    assert_eq!(
        (found.keys.cache, found.keys.new),
        (Some(id("cache")), id("new"))
    );
    assert_eq!((found.values.cache, found.values.new), (None, id("v")));
    let mask = found.mask.unwrap();
    assert_eq!([mask.scores, mask.mask], ["mapped", "mask"].map(id));
}

#[test]
fn other_chains_of_products_are_no_attention() {
    for (from, to) in [("softmax", "sigmoid"), ("add", "mul"), ("gelu", "softmax")] {
        assert_eq!(
            graph(&SOURCE.replace(from, to)).attentions().count(),
            0,
            "{to}"
        );
    }
}
