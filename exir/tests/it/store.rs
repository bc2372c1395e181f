use std::fs;

use proptest::prelude::*;
use ptero_exir::{
    Builder, Constant, Element, Error, Graph, Tensor, TensorType, WeightFormat, execute, store,
    verify,
};

use crate::random::Random;
use crate::seeded;

fn scalar(value: f32) -> Tensor {
    Tensor::from_f32([1], vec![value]).unwrap()
}

fn sum(name: &str, a: &Constant, b: &Constant) -> Graph {
    let mut builder = Builder::new(name);
    let a = builder.constant("a", a.clone()).unwrap();
    let b = builder.constant("b", b.clone()).unwrap();
    let sum = builder.add("sum", a, b).unwrap();
    builder.finish(&[sum]).unwrap()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn graphs_round_trip_through_a_folder(seed: u64) {
        let mut random = Random::new(seed);
        let (graph, folder) = (random.graph(), tempfile::tempdir().unwrap());
        store::save_graphs(folder.path(), std::slice::from_ref(&graph)).unwrap();
        let loaded = store::load_graphs(folder.path()).unwrap().remove(0);
        prop_assert_eq!(loaded.to_string(), graph.to_string());
        for ((_, before), (_, after)) in graph.nodes().zip(loaded.nodes()) {
            let data = |constant: &Constant| constant.load().unwrap();
            prop_assert_eq!(before.constant().map(data), after.constant().map(data));
        }
    }
}

#[test]
fn stored_constants_are_not_copied_and_the_folder_can_move() {
    let root = tempfile::tempdir().unwrap();
    let (folder, moved) = (root.path().join("graphs"), root.path().join("moved"));
    let outside = store::write_tensor(&root.path().join("é a.tensor"), &scalar(1.0)).unwrap();
    let in_memory = Constant::new(scalar(2.0));
    store::save_graphs(
        &folder,
        &["prefill", "decode"].map(|name| sum(name, &outside, &in_memory)),
    )
    .unwrap();
    assert_eq!(
        folder.read_dir().unwrap().count(),
        2,
        "the text and one tensor"
    );

    store::save_graphs(&folder, &store::load_graphs(&folder).unwrap()).unwrap();
    fs::rename(&folder, &moved).unwrap();
    let graphs = store::load_graphs(&moved).unwrap();
    assert_eq!(execute(&graphs[1], vec![]).unwrap(), [scalar(3.0)]);

    fs::remove_file(root.path().join("é a.tensor")).unwrap();
    verify(&graphs).expect("shared constants are compared without loading");
    assert!(
        store::load_graphs(&moved)
            .unwrap_err()
            .to_string()
            .contains("é a.tensor")
    );
}

#[test]
fn the_verifier_compares_files_by_checksum() {
    let folder = tempfile::tempdir().unwrap();
    let write =
        |(name, value)| store::write_tensor(&folder.path().join(name), &scalar(value)).unwrap();
    let [one, copy, two] = [("one", 1.0), ("copy", 1.0), ("two", 2.0)].map(write);
    drop(folder);
    verify(&[sum("f", &one, &two), sum("g", &copy, &two)]).unwrap();
    assert!(matches!(
        verify(&[sum("f", &one, &two), sum("g", &two, &two)]),
        Err(Error::Invalid { .. })
    ));
}

#[test]
fn every_truncation_and_flipped_bit_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weight");
    let ty = TensorType::new(Element::Weight(WeightFormat::Block { size: 3 }), [3, 3]);
    store::write_tensor(&path, &Random::new(0).tensor(&ty)).unwrap();
    let good = fs::read(&path).unwrap();
    assert_eq!(
        good.len(),
        18 + "lpbq3[3, 3]".len() + 3 * 4 + 3 + 5,
        "codes take half a byte"
    );
    for at in 0..good.len() {
        fs::write(&path, &good[..at]).unwrap();
        assert!(matches!(
            store::open_tensor(&path),
            Err(Error::Damaged { .. })
        ));
        for bit in 0..8 {
            let mut bad = good.clone();
            bad[at] ^= 1 << bit;
            fs::write(&path, bad).unwrap();
            let loaded = store::open_tensor(&path).and_then(|constant| constant.load());
            assert!(
                matches!(loaded, Err(Error::Damaged { .. })),
                "byte {at}, bit {bit}"
            );
        }
    }
}

#[test]
fn a_huge_claim_is_refused_before_anything_is_allocated() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("huge");
    let ty = "int16[18446744073709551615, 18446744073709551615]";
    fs::write(
        &path,
        [
            &b"pteroT01"[..],
            &[0; 8],
            &[ty.len() as u8, 0],
            ty.as_bytes(),
        ]
        .concat(),
    )
    .unwrap();
    assert!(
        store::open_tensor(&path)
            .unwrap_err()
            .to_string()
            .contains("it has 67 bytes")
    );
}

#[test]
fn a_replaced_file_is_not_taken_for_the_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensor");
    let old = store::write_tensor(&path, &scalar(1.0)).unwrap();
    store::write_tensor(&path, &scalar(2.0)).unwrap();
    assert!(matches!(old.load(), Err(Error::Damaged { .. })));
}

#[test]
fn a_failed_write_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let taken = folder.path().join("taken");
    fs::create_dir(&taken).unwrap();
    assert!(matches!(
        store::write_tensor(&taken, &scalar(1.0)),
        Err(Error::Io { .. })
    ));
    let broken = Constant::lazy(scalar(0.0).ty().clone(), || {
        Err(Error::external("unreadable"))
    });
    store::save_graphs(folder.path(), &[sum("f", &broken, &broken)]).unwrap_err();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
