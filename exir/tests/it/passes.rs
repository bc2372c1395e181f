use std::path::Path;
use std::{env, fs};

use proptest::prelude::*;
use ptero_exir::passes::{self, Pass};
use ptero_exir::{Graph, NodeId, execute, text, verify};

use crate::random::Random;
use crate::{graph, seeded};

const SEPARATOR: &str = "# expected\n";

/// Every pass, under the name that its file in `tests/passes` has.
fn all_passes() -> Vec<(&'static str, Pass)> {
    let others: &[(&str, Pass)] = &[
        ("simplify", passes::simplify),
        ("remove_float_converts", passes::remove_float_converts),
        ("merge_relus", crate::guides::merge_relus),
    ];
    [passes::SIMPLIFY, others].concat()
}

#[test]
fn each_pass_gives_its_expected_text() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/passes");
    assert_eq!(
        folder.read_dir().unwrap().count(),
        all_passes().len(),
        "each pass has one file"
    );
    for (name, pass) in all_passes() {
        let path = folder.join(format!("{name}.ir"));
        let file = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
        let (source, expected) = file.split_once(SEPARATOR).unwrap_or((&file, ""));
        let actual = text::print_with_values(&pass(&graph(source)).unwrap(), 16).unwrap();
        if env::var_os("PTERO_BLESS").is_some() {
            fs::write(&path, [source, SEPARATOR, &actual].concat()).unwrap();
        } else {
            assert!(
                actual == expected,
                "{name} gives\n{actual}If that is right, run again with PTERO_BLESS=1."
            );
        }
    }
}

#[test]
fn no_pass_loads_a_constant() {
    let graph = graph(
        "graph g {
        x = input : f32[1, 2]
        w = constant : f32[2, 3]
        turned = transpose(w) permutation=[1, 0] : f32[3, 2]
        y = linear(x, turned) : f32[1, 3]
        return y
    }",
    );
    let simple = passes::simplify(&graph).unwrap();
    let folded = simple[simple.find("turned").unwrap()].constant().unwrap();
    assert_eq!(folded.load().unwrap_err().to_string(), "loaded");
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn passes_keep_results_and_signatures(seed: u64) {
        let names = |graph: &Graph, ids: &[NodeId]| ids.iter().map(|&id| graph[id].name.clone()).collect::<Vec<_>>();
        let mut random = Random::new(seed);
        let graph = random.graph();
        let inputs = random.inputs(&graph);
        let expected = execute(&graph, inputs.clone()).unwrap();
        for (name, pass) in all_passes() {
            let after = pass(&graph).unwrap();
            prop_assert_eq!(&execute(&after, inputs.clone()).unwrap(), &expected, "{}", name);
            prop_assert_eq!(names(&after, after.inputs()), names(&graph, graph.inputs()));
            prop_assert_eq!(names(&after, after.outputs()), names(&graph, graph.outputs()));
            verify(&[after]).unwrap();
        }
    }
}
