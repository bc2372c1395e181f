//! The float graph.

use ptero_exir::{Composite, Op, Tensor, execute, verify};
use ptero_pt2::{Archive, Error, Imported, Options, import};
use ptero_runner_llama::npy;
use ptero_tests::assert_fails;

use crate::{PROGRAMS, arrays, exported, failures};

/// `program` in the shape of its samples. `form` ends its file's name.
fn imported(program: &str, form: &str) -> Result<Imported, Error> {
    let archive = Archive::open(exported(&format!("{program}{form}.pt2")))?;
    let mut options = Options::default();
    for (input, sample) in archive.inputs().iter().zip(arrays(program, "input")) {
        options
            .shapes
            .insert(input.name.clone(), sample.info().shape.clone());
    }
    import(&archive, &options)
}

fn largest_difference(expected: &[f32], found: &[f32]) -> f64 {
    let differences = expected
        .iter()
        .zip(found)
        .map(|(a, b)| (a - b).abs() / a.abs().max(1.0));
    differences.max_by(f32::total_cmp).unwrap().into()
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_case_gives_pytorchs_values_as_exported_and_as_decomposed() {
    let mut wrong = Vec::new();
    for (program, form) in PROGRAMS
        .into_iter()
        .flat_map(|it| [(it, ""), (it, "-decomposed")])
    {
        let imported = match imported(program, form) {
            Ok(imported) => imported,
            Err(error) => {
                wrong.push(format!("{program}{form}: {error}"));
                continue;
            }
        };
        verify(std::slice::from_ref(&imported.graph)).unwrap();
        let samples = arrays(program, "input").into_iter().enumerate();
        let inputs =
            samples.map(|(index, it)| imported.input_tensor(index, npy::reals(&it)).unwrap());
        let results = execute(&imported.graph, inputs.collect()).unwrap();
        let results = Vec::from_iter(results.into_iter().map(Tensor::into_real));
        let far = failures(program, &results, 1e-4, largest_difference);
        wrong.extend(far.into_iter().map(|line| line + form));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn batch_norms_are_folded_and_images_stay_channels_last() {
    for form in ["", "-decomposed"] {
        let Imported {
            graph,
            layers,
            notes,
            ..
        } = imported("classifier", form).unwrap();
        let count = |name| {
            graph
                .nodes()
                .filter(|(_, node)| node.op.name() == name)
                .count()
        };
        let counts = ["conv2d", "transpose", "mul", "hard_swish"].map(count);
        assert_eq!(counts, [3, 1, 0, 1], "{graph}");
        let layers = Vec::from_iter(layers.iter().map(|(name, _)| name.as_str()));
        assert_eq!(
            layers,
            ["stem.0", "stem.1", "blocks.0", "blocks.1", "head.1"]
        );
        assert!(notes[0].contains("[1, 3, 16, 12]"), "{notes:?}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn a_gelu_and_a_norm_that_are_spelled_out_become_one_node() {
    let graph = imported("activations", "").unwrap().graph;
    assert_eq!(
        graph[graph.outputs()[9]].op,
        Op::Composite(Composite::GeluTanh)
    );
    let graph = imported("text", "").unwrap().graph;
    assert_eq!(
        graph[*graph.outputs().last().unwrap()].op.name(),
        "layer_norm"
    );
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn all_that_is_missing_is_named_at_once_with_its_place() {
    let archive = Archive::open(exported("unsupported.pt2")).unwrap();
    assert_fails(
        import(&archive, &Options::default()),
        &[
            "aten.sort.default",
            "aten.cumprod.default",
            "aten.nonzero.default",
            "in `ranking`",
            "exported_programs.py:",
            "`norm.num_batches_tracked`",
            "model.eval()",
        ],
    );
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn a_shape_that_the_program_rules_out_is_refused() {
    let archive = Archive::open(exported("classifier.pt2")).unwrap();
    for (name, shape, expected) in [
        ("picture", vec![1, 3, 8, 8], "name one of image"),
        ("image", vec![1, 4, 8, 8], "fixed sizes"),
        ("image", vec![3, 8, 8], "fixed sizes"),
        ("image", vec![0, 3, 8, 8], "exported for 1"),
    ] {
        let mut options = Options::default();
        options.shapes.insert(name.into(), shape);
        assert_fails(import(&archive, &options), &[expected]);
    }
}
