//! The gate stops the faults that otherwise show only as nonsense on a phone.

use ptero_exir::{Element, Graph};
use ptero_export_llama::{Calibration, Error, Export, ExportOptions, Recipe, Report};
use ptero_tests::{Family, Sandbox, TinyModel};

use crate::support::offline;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    TinyModel::new(Family::Qwen3)
        .random()
        .write_hugging_face(&sandbox.path("m"));
    sandbox
}

fn plan(sandbox: &Sandbox) -> Export<'static> {
    let mut options = ExportOptions::for_cpu();
    options.recipe = Recipe::named("16a8w").unwrap();
    options.contexts = vec![64];
    options.output = Some(sandbox.path("x.pte"));
    options.cache = Some(sandbox.home());
    options.source = offline();
    Export::plan(sandbox.path("m"), options, &|_| {}).unwrap()
}

#[track_caller]
fn assert_rejected(sandbox: &Sandbox, outcome: Result<Report, Error>) {
    let Err(Error::Rejected(report)) = outcome else {
        panic!("not rejected: {outcome:#?}");
    };
    assert!(report.kl > ExportOptions::DEFAULT_MAX_KL);
    assert_eq!(
        sandbox.names(),
        ["m", "x.rejected.report.html", "x.rejected.report.json"]
    );
}

/// Shrinks the scale of one value, so that it saturates.
fn with_corrupted_scale(graph: &Graph, name: &str) -> Graph {
    let target = graph.find(name).unwrap();
    let corrupted = graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let mut element = node.ty.element;
        match &mut element {
            Element::U16(encoding) if id == target => encoding.scale /= 256.0,
            _ => return builder.copy(node, inputs),
        }
        builder.apply_as(&node.name, node.op.clone(), inputs, element)
    });
    corrupted.unwrap()
}

#[test]
fn a_model_calibrated_on_one_token_is_rejected() {
    let sandbox = sandbox();
    let export = plan(&sandbox);
    let quantized = export
        .quantize(&Calibration::from_tokens(vec![vec![1]]))
        .unwrap();
    assert_rejected(&sandbox, export.finish(&quantized));
}

#[test]
fn a_corrupted_scale_is_rejected_where_the_sound_model_passes() {
    let sandbox = sandbox();
    let export = plan(&sandbox);
    let sound = export.quantize(&export.calibration().unwrap()).unwrap();
    let mut corrupted = sound.clone();
    corrupted.graph = with_corrupted_scale(&sound.graph, "layers.0.attended");
    assert_rejected(&sandbox, export.finish(&corrupted));

    let report = plan(&sandbox).finish(&sound).unwrap();
    assert!(report.kl < 0.01, "{}", report.kl);
}
