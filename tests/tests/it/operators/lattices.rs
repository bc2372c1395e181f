//! Weights between 4 and 8 bits: their products, their bytes, and the tables that hold their codes.

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::export::Options;
use ptero_backend_qnn::{Arch, Soc};
use ptero_exir::{
    Builder, Constant, Data, Element, Encoding, HostGather, Lattice, Tensor, TensorType,
    WeightFormat, execute, lower,
};
use ptero_tests::graphs::Codes::U16;
use ptero_tests::graphs::{Case, Net};
use rand::{Rng, SeedableRng};

use super::{Gap, bytes, compiler, numbers, on_twin, options, run_on};

/// Each lattice on one input, in a run of `rows`.
fn products(name: &str, rows: usize, [channels, width]: [usize; 2]) -> Case {
    let mut net = Net::new(name);
    let x = net.input(&[1, rows, width], 1.0, U16.between(-4.0, 5.0));
    let project = |it| {
        net.linear(
            x,
            channels,
            Some(WeightFormat::Lattice(it)),
            U16.within(5.0),
        )
    };
    let outputs = Lattice::ALL.map(project);
    net.finish(&outputs)
}

/// The NPU rounds each group's sum, so now and then its total falls into the next of its coarse
/// units. The twin then still is nearer to it than the exact result is, except on v85, whose
/// sums of 4-bit weights are exact.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_generation_multiplies_as_the_twin_does() {
    for chips in Soc::all().chunk_by(|a, b| a.arch == b.arch) {
        for (rows, width) in [(1, 576), (9, 32), (32, 512)] {
            let case = products("forward", rows, [96, width]);
            let emulator = run_on(&compiler(options(chips[0].name)), &case).concat();
            let exact = execute(&case.graph, case.inputs.clone()).unwrap();
            let exact = Vec::from_iter(exact.iter().flat_map(|it| numbers(bytes(it), 2)));
            let [twin, exact] =
                [on_twin(&case).concat(), exact].map(|it| Gap::between(&emulator, &it));
            assert!(
                (twin.rms < exact.rms || chips[0].arch >= Arch::V85) && twin.largest <= 32.0,
                "{}, {width}: {twin:?} against {exact:?}",
                chips[0]
            );
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_compiler_counts_the_stated_bits_once_for_all_methods() {
    for shape @ [channels, width] in [[6144, 576], [1024, 2048]] {
        let graphs =
            [("decode", 1), ("prefill", 128)].map(|(name, rows)| products(name, rows, shape).graph);
        let shared = compiler(Options::new(Soc::named("SM8650").unwrap()));
        let compiled = shared
            .compile(&graphs, tempfile::tempdir().unwrap().path())
            .unwrap();
        let bits = Lattice::ALL.map(|it| WeightFormat::Lattice(it).bits_per_weight(width));
        let stated = bits.iter().sum::<f64>() * (channels * width / 8) as f64;
        let read = compiled.methods[0].ddr_read_bytes.unwrap();
        assert!(
            (1.0..1.04).contains(&(read as f64 / stated)),
            "{compiled:?}"
        );
        assert!((compiled.blob_bytes as f64) < 1.1 * stated, "{compiled:?}");
    }
}

#[test]
fn a_table_takes_only_the_bits_of_its_rows() {
    const ROWS: usize = 1000;
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    for width in [16, 48, 320] {
        let mut codes = Vec::from_iter((0..ROWS * width).map(|_| random.random::<i8>()));
        for (index, row) in codes.chunks_mut(width).enumerate() {
            match index % 5 {
                0 => row.iter_mut().for_each(|code| *code &= !15),
                1 => {}
                kind => Lattice::ALL[kind - 2].snap(row),
            }
        }
        let element = Element::U8(Encoding {
            scale: 1.0,
            zero_point: 128,
        });
        let codes = Data::U8(codes.iter().map(|&code| code as u8 ^ 0x80).collect());
        let table = Tensor::new(TensorType::new(element, [ROWS, width]), codes).unwrap();
        let mut g = Builder::new("forward");
        let tokens = g.input("tokens", Element::I32, &[2, ROWS / 2]).unwrap();
        let table = g.constant("table", Constant::new(table)).unwrap();
        let rows = g
            .apply("rows", ptero_exir::Op::Gather, &[table, tokens])
            .unwrap();
        let graph = g.finish(&[rows]).unwrap();
        let tokens = Tensor::from_i32([2, ROWS / 2], (0..ROWS as i32).rev().collect()).unwrap();
        let case = Case {
            graph,
            inputs: vec![tokens],
        };
        assert_eq!(
            run_on(&HostGather::of("rows"), &case),
            run_on(&CpuTarget::new(), &case)
        );

        let work = tempfile::tempdir().unwrap();
        let program = lower(&[case.graph], &[&HostGather::of("rows")], work.path()).unwrap();
        let mean_bits = (4.0 + 8.0 + 4.5 + 5.0 + 6.0) / 5.0;
        let rest = 8 * ROWS + 16 * width + 16_000;
        let most = ((ROWS * width) as f64 * mean_bits / 8.0) as usize + rest;
        assert!(program.to_vec().unwrap().len() < most, "{width}");
    }
}
