//! A whole decoder in each recipe, as prefill and as decode.

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::{Arch, Soc};
use ptero_exir::WeightFormat::{Block, PerChannel};
use ptero_exir::{Lattice, Op, WeightFormat, execute};
use ptero_tests::graphs::Codes::{F32, U8, U16};
use ptero_tests::graphs::{Case, Codes, Decoder, Net};

use super::{CHIPS, Gap, compiler, lower, options, run, run_on};

/// A chip for each generation of the NPU.
const GENERATIONS: [&str; 6] = ["SA8295", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850"];

pub fn decoder(weights: Option<WeightFormat>, activations: Codes, cache: Codes) -> Decoder {
    Decoder {
        layers: 1,
        dim: 128,
        heads: 4,
        kv_heads: 2,
        head_size: 32,
        hidden: 256,
        vocabulary: 256,
        context: 32,
        weights,
        activations,
        cache,
    }
}

pub fn methods(decoder: Decoder) -> [Case; 2] {
    [decoder.build("prefill", 8), decoder.build("decode", 1)]
}

/// Every output is within `rms` codes of the twin's, or of a 256th of that if it has fewer bits than the logits.
#[track_caller]
fn agrees_with_the_twin(soc: &str, decoder: Decoder, rms: f32) {
    let cases = methods(decoder);
    let graphs = cases.each_ref().map(|case| case.graph.clone());
    let npu = lower(&graphs, &[&compiler(options(soc))]).unwrap();
    let twin = lower(&graphs, &[&CpuTarget::new()]).unwrap();
    for case in &cases {
        for (index, (npu, twin)) in run(&npu, case).iter().zip(run(&twin, case)).enumerate() {
            let is_narrower = index > 0 && decoder.cache != decoder.activations;
            let (gap, limit) = (
                Gap::between(npu, &twin),
                if is_narrower { 0.5 } else { rms },
            );
            assert!(
                gap.rms <= limit,
                "{soc}, output {index} of {}: {gap:?}\n{decoder:?}",
                case.graph.name()
            );
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_recipe_runs_on_v75() {
    for format in [
        Block { size: 16 },
        Block { size: 32 },
        Block { size: 128 },
        PerChannel { bits: 4 },
        PerChannel { bits: 8 },
        WeightFormat::Lattice(Lattice::Fours),
    ] {
        agrees_with_the_twin("SM8650", decoder(Some(format), U16, U8), 64.0);
    }
    agrees_with_the_twin(
        "SM8650",
        decoder(Some(PerChannel { bits: 16 }), U16, U16),
        64.0,
    );
    agrees_with_the_twin("SM8650", decoder(Some(PerChannel { bits: 8 }), U8, U8), 3.0);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_recipes_that_v68_has_run_on_it() {
    for bits in [4, 8] {
        agrees_with_the_twin("SA8295", decoder(Some(PerChannel { bits }), U16, U8), 128.0);
    }
    agrees_with_the_twin("SA8295", decoder(Some(PerChannel { bits: 8 }), U8, U8), 3.0);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_chip_runs_a_decoder_with_four_bits() {
    for soc in Soc::all() {
        let format = match soc.supports_lpbq() {
            true => Block { size: 32 },
            false => PerChannel { bits: 4 },
        };
        let rms = if soc.arch >= Arch::V73 { 64.0 } else { 128.0 };
        agrees_with_the_twin(soc.name, decoder(Some(format), U16, U8), rms);
    }
}

/// A context of one tile hides faults that every real one shows, as it did on v69.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_generation_attends_over_several_tiles() {
    for chips in Soc::all().chunk_by(|a, b| a.arch == b.arch) {
        for kv_heads in [2, 4] {
            let mut wide = decoder(Some(PerChannel { bits: 8 }), U16, U8);
            (wide.kv_heads, wide.head_size, wide.context) = (kv_heads, 64, 160);
            agrees_with_the_twin(chips[0].name, wide, 128.0);
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn fp16_agrees_with_the_float_graph() {
    for case in methods(decoder(None, F32, F32)) {
        let exact = execute(&case.graph, case.inputs.clone()).unwrap();
        for soc in CHIPS {
            for (npu, exact) in run_on(&compiler(options(soc)), &case).iter().zip(&exact) {
                let gap = Gap::between(npu, &exact.to_real());
                assert!(gap.rms < 0.005, "{soc}: {gap:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_table_knows_which_chips_compile_fp16() {
    let graphs = [decoder(None, F32, F32).build("decode", 1).graph];
    let compiles = |soc: &Soc| lower(&graphs, &[&compiler(options(soc.name))]).is_ok();
    let wrong = (Soc::all().iter()).filter(|soc| soc.supports_fp16() != compiles(soc));
    assert_eq!(Vec::from_iter(wrong.map(|soc| soc.name)), [""; 0]);
}

/// SXR1230P has 2 MB of VTCM, so these lengths give pieces of one head, and of half its rows.
/// SM8550 has the same NPU with room for a whole group of heads.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn attention_in_small_pieces_keeps_every_code() {
    for (context, tokens) in [(1024, 64), (2048, 64)] {
        let shape = decoder(Some(PerChannel { bits: 8 }), U16, U8);
        let case = Decoder { context, ..shape }.build("prefill", tokens);
        let [small, whole] =
            ["SXR1230P", "SM8550"].map(|soc| run_on(&compiler(options(soc)), &case));
        assert!(small == whole);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_generation_takes_turns_in_attention_and_a_wide_mlp_in_runs() {
    let mut shape = decoder(Some(PerChannel { bits: 8 }), U16, U8);
    (shape.context, shape.hidden) = (2304, 4160);
    let case = shape.build("prefill", 128);
    let twin = super::on_twin(&case);
    for chips in Soc::all().chunk_by(|a, b| a.arch == b.arch) {
        let npu = run_on(&compiler(options(chips[0].name)), &case);
        let gap = Gap::between(&npu[0], &twin[0]);
        assert!(gap.rms <= 128.0, "{}: {gap:?}", chips[0].name);
    }
}

fn is_same_with_2_mb_of_vtcm(soc: &str, case: &Case) -> bool {
    let [roomy, mut cramped] = [options(soc); 2];
    cramped.soc.vtcm_mb = 2;
    run_on(&compiler(roomy), case) == run_on(&compiler(cramped), case)
}

/// With 2 MB of VTCM, each layer of this shape cuts and joins the mask for itself.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_mask_for_each_layer_keeps_every_code_on_every_generation() {
    let mut shape = decoder(Some(PerChannel { bits: 8 }), U16, U8);
    (shape.layers, shape.context, shape.hidden) = (2, 1280, 2560);
    let case = shape.build("prefill", 128);
    for soc in GENERATIONS {
        assert!(is_same_with_2_mb_of_vtcm(soc, &case), "{soc}");
    }
}

/// With 2 MB of VTCM, the caches of this shape wait for the queries, by a sum that adds nothing.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn caches_that_wait_keep_every_code_on_every_generation() {
    let recipes = GENERATIONS.map(|soc| (soc, U8)).into_iter();
    for (soc, cache) in recipes.chain([("SM8650", U16)]) {
        let mut shape = decoder(Some(PerChannel { bits: 8 }), U16, cache);
        (shape.head_size, shape.context) = (256, 1088);
        let case = shape.build("prefill", 64);
        assert!(is_same_with_2_mb_of_vtcm(soc, &case), "{soc}, {cache:?}");
    }
}

/// Llama 3.2 1B's attention.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn long_caches_spill_little_with_half_the_vtcm() {
    let mut shape = decoder(Some(Block { size: 32 }), U16, U8);
    (shape.layers, shape.dim, shape.context) = (2, 2048, 4096);
    (shape.heads, shape.kv_heads, shape.head_size) = (32, 8, 64);
    for tokens in [1, 128] {
        let graphs = [shape.build("forward", tokens).graph];
        let work = tempfile::tempdir().unwrap();
        let compiled = compiler(options("SM8635")).compile(&graphs, work.path());
        let spilled = compiled.unwrap().methods[0].spill_bytes.unwrap();
        // The caches have 8 MB.
        assert!(spilled < 2 << 20, "{tokens} tokens: {spilled}");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_wide_prefill_in_a_long_context_spills_nothing() {
    // Llama 3.2 1B's shape, and 3B's. Spills show only with two layers and a wide MLP.
    for (dim, heads, head_size) in [(2048, 32, 64), (3072, 24, 128)] {
        let shape = Decoder {
            layers: 2,
            dim,
            hidden: 8192,
            heads,
            kv_heads: 8,
            head_size,
            context: 4096,
            ..decoder(Some(Block { size: 32 }), U16, U8)
        };
        let (graphs, work) = (
            [shape.build("prefill", 128).graph],
            tempfile::tempdir().unwrap(),
        );
        let compiled = compiler(options("SM8650")).compile(&graphs, work.path());
        assert_eq!(compiled.unwrap().methods[0].spill_bytes, Some(0), "{dim}");
    }
}

/// The shorter lengths take most calls. There a piece of attention has room for several heads.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_prefill_with_lattices_in_a_short_context_spills_nothing() {
    // The shapes of Granite 4.0 350M, Qwen3-0.6B and SmolLM2-135M.
    for (soc, context, [dim, hidden], [heads, kv_heads, head_size]) in [
        ("SM8650", 1024, [1024, 2048], [16, 4, 64]),
        ("SM8635", 512, [1024, 3072], [16, 8, 128]),
        ("SM8635", 2048, [576, 1536], [9, 3, 64]),
    ] {
        let shape = Decoder {
            layers: 2,
            dim,
            hidden,
            heads,
            kv_heads,
            head_size,
            context,
            ..decoder(Some(WeightFormat::Lattice(Lattice::Eights)), U16, U8)
        };
        let graphs = [shape.build("prefill", 128).graph];
        let work = tempfile::tempdir().unwrap();
        let compiled = compiler(options(soc)).compile(&graphs, work.path());
        assert_eq!(
            compiled.unwrap().methods[0].spill_bytes,
            Some(0),
            "{hidden}"
        );
    }
}

/// With 2 MB of VTCM, this shape takes its groups' sums run by run, and its heads one by one.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn sums_by_runs_and_single_heads_keep_every_code_on_every_generation() {
    let mut shape = decoder(Some(WeightFormat::Lattice(Lattice::Fours)), U16, U8);
    (shape.heads, shape.context, shape.hidden) = (16, 288, 1152);
    let case = shape.build("prefill", 64);
    for soc in GENERATIONS {
        assert!(is_same_with_2_mb_of_vtcm(soc, &case), "{soc}");
    }
}

/// A head in pieces of so many rows, with its logits joined or apart.
fn head(pieces: &[usize], tokens: usize, is_joined: bool) -> Case {
    let mut net = Net::new("head");
    let x = net.input(&[1, tokens, 32], 1.0, U16.within(4.0));
    let piece = |&rows| net.linear(x, rows, Some(PerChannel { bits: 8 }), U16.within(5.0));
    let mut logits: Vec<_> = pieces.iter().map(piece).collect();
    if is_joined {
        logits = vec![net.moved(Op::Concat { axis: 2 }, &logits)];
    }
    net.finish(&logits)
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_wide_head_spills_nothing() {
    let [even, odd, whole] = [&[16_000; 8][..], &[16_001; 8], &[128_001]];
    for (pieces, tokens) in [
        (even, 1),
        (even, 8),
        (even, 128),
        (odd, 128),
        (whole, 1),
        (whole, 128),
    ] {
        let graphs = [head(pieces, tokens, pieces.len() > 1).graph];
        let work = tempfile::tempdir().unwrap();
        let compiled = compiler(options("SM8650")).compile(&graphs, work.path());
        let method = &compiled.unwrap().methods[0];
        assert_eq!(method.spill_bytes, Some(0));
        assert!(method.ddr_write_bytes < Some(260_000 * tokens as u64));
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn joining_a_wide_head_keeps_every_code_on_every_generation() {
    let [even, odd] = [[4160, 4096, 64], [4160, 4096, 7]];
    for soc in GENERATIONS {
        for (widths, tokens) in [(even, 1), (even, 8), (even, 40), (odd, 1), (odd, 40)] {
            let run =
                |is_joined| run_on(&compiler(options(soc)), &head(&widths, tokens, is_joined));
            let apart = run(false);
            let row = |token| {
                let pieces = apart.iter().zip(widths);
                pieces.flat_map(move |(piece, width)| &piece[token * width..][..width])
            };
            let is_same = (0..tokens).flat_map(row).eq(&run(true)[0]);
            assert!(is_same, "{soc}, {widths:?}, {tokens} tokens");
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_optimization_level_keeps_the_logits() {
    let case = decoder(Some(Block { size: 32 }), U16, U8).build("prefill", 8);
    let [plain, mut thorough] = [options("SM8650"); 2];
    thorough.optimization_level = 3;
    assert!(run_on(&compiler(plain), &case) == run_on(&compiler(thorough), &case));
}
