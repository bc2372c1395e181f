//! Networks that are no language models, through the whole pipeline.

use ptero_backend_cpu::CpuBackend;
use ptero_exir::{Builder, Constant, Element, Op, Tensor, UnaryOp};
use ptero_pipeline::{
    BlockKind, Dim, Error, Feedforward, Kind, Layout, Network, Options, Recipe, Report, Role,
    Sizes, Soc, export,
};
use ptero_runner_llama::{LoadOptions, Manifest, doctor, selftest};
use ptero_runtime::{Method, Program};
use ptero_tests::{Sandbox, assert_fails, inputs};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WIDTH: usize = 32;
const ROWS: Dim = Dim::Sum(&["rows"]);

fn random(shape: [usize; 2], rng: &mut impl Rng) -> Tensor {
    let values = (0..shape[0] * shape[1]).map(|_| rng.random_range(-1.0..1.0));
    Tensor::from_f32(shape, values.collect()).unwrap()
}

/// Two blocks, whose method is called `name` too.
fn network(name: &str, rng: &mut impl Rng) -> Result<Network, Error> {
    let mut g = Builder::new(name);
    let mut layout = Layout::new(Sizes::from([("rows", 2)]));
    let mut x = layout.input(
        &mut g,
        "x",
        Role::Data,
        Element::F32,
        &[ROWS, Dim::Fixed(WIDTH)],
    )?;
    for layer in ["first", "second"] {
        x = g.linear(layer, x, Constant::new(random([WIDTH; 2], rng)))?;
        x = g.apply(&format!("{layer}.relu"), Op::Unary(UnaryOp::Relu), &[x])?;
        layout.end_block(&g, layer, BlockKind::Dense, x);
    }
    let y = layout.reshape(&mut g, "y", x, &[Dim::Fixed(1), ROWS, Dim::Fixed(WIDTH)])?;
    layout.finish(name, g, &[(Role::Data, y)])
}

fn feedforward(name: &str, seed: u64) -> Feedforward {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let samples = (0..64).map(|_| vec![random([2, WIDTH], rng)]).collect();
    Feedforward::new(network(name, rng).unwrap(), samples).unwrap()
}

fn options(sandbox: &Sandbox, mut options: Options, recipe: &str) -> Options {
    options.recipe = Recipe::named(recipe).unwrap();
    options.output = Some(sandbox.path("x.pte"));
    options.cache = Some(sandbox.home());
    options
}

#[test]
fn a_network_takes_other_sizes_on_the_axes_that_it_declared() {
    let network = feedforward("a", 1).network().unwrap();
    let resized = network
        .resized("wide", &Sizes::from([("rows", 5)]))
        .unwrap();
    let output = resized.results().next().unwrap();
    assert_eq!(resized.graph()[output].ty.shape, [1, 5, WIDTH]);
    assert_fails(
        network.resized("wide", &Sizes::from([("other", 1)])),
        &["`rows`"],
    );
}

#[test]
fn a_file_holds_named_networks_and_reports_the_cosine_of_each() {
    let sandbox = Sandbox::new();
    let [a, b] = [feedforward("a", 1), feedforward("b", 2)];
    let run = || {
        export(
            "two",
            &[&a, &b],
            options(&sandbox, Options::for_cpu(), "16a8w"),
            &|_| {},
        )
    };
    let report = run().unwrap();
    for (report, name) in [(&report, "a"), (&report.other_networks[0], "b")] {
        assert_eq!(report.network, name);
        assert!(
            report.cosine > Some(0.999) && report.cosine < Some(1.0),
            "{report}"
        );
        let layers = report
            .layers
            .iter()
            .map(|it| (&it.name[..], it.error.is_some()));
        assert!(layers.eq([("first", true), ("second", true)]));
    }
    assert!(report.warnings.is_empty(), "{:?}", report.warnings);
    let json = sandbox.read_json("x.report.json");
    assert!(json.get("kl").is_none() && json["other_networks"][0].get("kl").is_none());
    assert_eq!(serde_json::from_value::<Report>(json).unwrap(), report);
    let page = String::from_utf8(sandbox.read("x.report.html")).unwrap();
    assert!(page.contains("Cosine") && !page.contains("KL"), "{page}");

    let program = Program::open(sandbox.path("x.pte")).unwrap();
    let manifest = Manifest::of(&program).unwrap().unwrap();
    let cpu = CpuBackend::new(Default::default()).unwrap();
    for (method, name) in manifest.methods.iter().zip(["a", "b"]) {
        assert_eq!(
            (&method.network[..], &method.inputs[..]),
            (name, &[Role::Data][..])
        );
        Method::load(&program, name, &[&cpu]).unwrap();
    }
    let tested = selftest(sandbox.path("x.pte"), &LoadOptions::default()).unwrap();
    assert!(tested.ok && tested.cosine > Some(0.999_999), "{tested}");
    assert!(tested.methods.iter().map(|it| &it.name).eq(["a", "b"]));
    let diagnosis = doctor(Some(&sandbox.path("x.pte")), &Default::default());
    assert_eq!(diagnosis.findings, []);
    assert!(!report.cached && run().unwrap().other_networks[0].cached);
}

#[test]
fn a_low_cosine_is_rejected_with_a_limit_that_accepts_it() {
    let sandbox = Sandbox::new();
    let network = feedforward("a", 1);
    let mut options = options(&sandbox, Options::for_cpu(), "16a4w");
    options.min_cosine = 0.999_99;
    let error = export("one", &[&network], options.clone(), &|_| {}).unwrap_err();
    let message = error.to_string();
    assert!(message.contains("below the limit of 0.99999"), "{message}");
    assert_eq!(
        sandbox.names(),
        ["x.rejected.report.html", "x.rejected.report.json"]
    );

    let (_, advice) = message.split_once("min_cosine=").unwrap();
    options.min_cosine = advice.split('`').next().unwrap().parse().unwrap();
    export("one", &[&network], options, &|_| {}).unwrap();
    assert_eq!(sandbox.names(), ["x.pte", "x.report.html", "x.report.json"]);
}

#[test]
fn bad_samples_and_names_are_refused() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let network = network("a", rng).unwrap();
    let good = vec![random([2, WIDTH], rng)];
    let broken = Tensor::from_f32([2, WIDTH], vec![f32::NAN; 2 * WIDTH]).unwrap();
    for (second, expected) in [
        (None, "fewer than two"),
        (Some(Vec::new()), "sample 1 has 0 tensors"),
        (Some(vec![random([3, WIDTH], rng)]), "`x`"),
        (Some(vec![broken]), "finite"),
    ] {
        let samples = [good.clone()].into_iter().chain(second).collect();
        assert_fails(Feedforward::new(network.clone(), samples), &[expected]);
    }
    let sandbox = Sandbox::new();
    let twice = feedforward("a", 1);
    let options = options(&sandbox, Options::for_cpu(), "16a8w");
    assert_fails(
        export("two", &[&twice, &twice], options, &|_| {}),
        &["more than one", "`a`"],
    );
    assert!(sandbox.names().is_empty());
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_network_of_a_file_is_checked_on_the_emulator() {
    for recipe in ["16a8w", "fp16"] {
        let sandbox = Sandbox::new();
        let [a, b] = [feedforward("a", 1), feedforward("b", 2)];
        let npu = Options::for_npu(Soc::named("SM8650").unwrap());
        let mut options = options(&sandbox, npu, recipe);
        options.qnn_sdk = Some(inputs::sdk());
        options.shards = Some(2);
        options.dump_layers = Some(sandbox.path("layers"));
        let report = export("two", &[&a, &b], options, &|_| {}).unwrap();
        for report in [&report, &report.other_networks[0]] {
            assert!(report.cosine > Some(0.999), "{report}");
            assert!(report.checked_methods[&report.network] > 0.999, "{report}");
            assert_eq!(report.shards.len(), 2);
        }
        let dump = sandbox.path("layers/network1.first.relu.emulator.npy");
        assert_eq!(dump.exists(), recipe != "fp16");
        if recipe != "fp16" {
            let tested = selftest(sandbox.path("x.pte"), &LoadOptions::default()).unwrap();
            assert!(tested.ok && tested.methods.len() == 2, "{tested}");
        }
    }
}
