//! What `docs/contributing/soc.md` promises: a line in the table is all that a chip needs.

use ptero_backend_qnn::export::{Compiler, Options, rules};
use ptero_backend_qnn::{Sdk, Soc, describe};
use ptero_exir::{Builder, Constant, Data, Element, Tensor, WeightFormat, execute, lower};
use ptero_quantizer::{Config, Width, prepare};
use ptero_runtime::{Method, OwnedTensor, Program};

use crate::{emulator, required};

fn document(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn the_docs_show_the_table() {
    let guide = document("contributing/soc.md");
    let line = guide.lines().find(|line| line.starts_with("soc(")).unwrap();
    assert!(include_str!("../../src/soc.rs").contains(line), "{line}");
    let manual = document("qnn.md");
    for soc in Soc::all() {
        let row = manual
            .lines()
            .find(|row| row.starts_with(&format!("| {} |", soc.arch)));
        assert!(row.unwrap().contains(soc.name), "add {soc} to docs/qnn.md");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_chip_quantizes_compiles_and_runs() -> Result<(), Box<dyn std::error::Error>> {
    let waves = |shape: [usize; 2]| {
        Tensor::from_f32(
            shape,
            (0..shape[0] * shape[1]).map(|n| (n as f32).sin()).collect(),
        )
    };
    let mut builder = Builder::new("forward");
    let x = builder.input("x", Element::F32, &[2, 64])?;
    let y = builder.linear("y", x, Constant::new(waves([32, 64])?))?;
    let (float, x) = (builder.finish(&[y])?, waves([2, 64])?);
    let sdk = Sdk::find(Some(&required("QNN_SDK_ROOT")))?;

    for &soc in Soc::all() {
        let mut config = Config::new(Width::U16, WeightFormat::Block { size: 32 });
        config.weights.push(WeightFormat::PerChannel { bits: 8 });
        let mut prepared = prepare(&float, &rules(soc), &config)?;
        prepared.calibrate(&[vec![x.clone()]], &mut ())?;
        let graphs = [prepared.convert()?];

        let work = tempfile::tempdir()?;
        let compiler = Compiler::new(&sdk, Options::new(soc)).map_err(|e| format!("{soc}: {e}"))?;
        let program = Program::from_bytes(lower(&graphs, &[&compiler], work.path())?.to_vec()?)?;
        let delegate = &program.methods()[0].delegates[0];
        assert_eq!(
            describe(&program.data(delegate.blob), &delegate.compile_specs)?
                .spec
                .soc,
            soc
        );

        let input_type = graphs[0][graphs[0].inputs()[0]].ty.clone();
        let input = Tensor::from_real(input_type, x.to_real().into())?;
        let exact = execute(&graphs[0], vec![input.clone()])?;
        let (Data::U16(input), Data::U16(exact)) = (input.data(), exact[0].data()) else {
            panic!("the graph is not quantized to 16 bits");
        };
        let mut method = Method::load(&program, "forward", &[&emulator()])?;
        let outputs = method.run(&[OwnedTensor::new([2, 64], input)?])?;
        let gaps = outputs[0]
            .as_slice::<u16>()?
            .iter()
            .zip(exact)
            .map(|(a, b)| a.abs_diff(*b));
        assert!(gaps.max() <= Some(16), "{soc}");
    }
    Ok(())
}
