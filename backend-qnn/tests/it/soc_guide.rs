//! What `docs/contributing/soc.md` promises: a line in the table is all that a chip needs.

use ptero_backend_qnn::{Soc, describe};

use crate::emulator;
use crate::layer::Layer;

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
fn every_chip_quantizes_compiles_and_runs() {
    for &soc in Soc::all() {
        let layer = Layer::compile(soc);
        let delegate = &layer.program.methods()[0].delegates[0];
        let found = describe(&layer.program.data(delegate.blob), &delegate.compile_specs);
        assert_eq!(found.unwrap().spec.soc, soc);
        layer.check(&mut layer.load(&emulator()));
    }
}
