//! Catalogs: which file a chip gets, what is refused, and the commands that take one.

use ptero_runner_llama::{Catalog, CatalogFile, Soc};
use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::toy::Toy;

fn chip(name: &str) -> Soc {
    Soc::named(name).unwrap()
}

/// Every file has the toy's bytes. The twin is `toy.pte` itself.
fn catalog_for(sandbox: &Sandbox, chips: &[&str]) -> Catalog {
    let toy = sandbox.path().join("toy.pte");
    let for_chip = |name: &&str| {
        let mut file = CatalogFile::of(&toy, Some(chip(name))).unwrap();
        file.name = format!("{name}.pte");
        file
    };
    let twin = CatalogFile::of(&toy, None).unwrap();
    Catalog::new("toy", chips.iter().map(for_chip).chain([twin]).collect()).unwrap()
}

#[test]
fn a_chip_gets_its_own_file_or_the_best_that_loads_or_the_twin() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let catalog = catalog_for(&sandbox, &["SM7550", "SM8450", "SM8650", "SM8550"]);
    let catalog = Catalog::from_bytes(catalog.to_json().as_bytes()).unwrap();
    for (device, name) in [
        ("SM8550", "SM8550.pte"),
        ("SM8850", "SM8650.pte"),
        ("SM8735", "SM8550.pte"),
        ("SM8635", "SM7550.pte"),
        ("SM8475", "SM8450.pte"),
        ("SM7450", "toy.pte"),
        ("SM8350", "toy.pte"),
        ("id200-v89-8mb", "SM8650.pte"),
    ] {
        assert_eq!(catalog.pick(Some(chip(device))).unwrap().name, name);
    }
    for soc in Soc::all() {
        let listing = (catalog.files.iter()).filter(|it| it.chips.contains(&soc.to_string()));
        assert!(listing.eq(catalog.for_npu(*soc)), "{soc}");
    }
}

#[test]
fn a_bad_catalog_is_refused_with_its_cause() {
    let refusal = |key: &str, value: Value| {
        let mut file = json!({"name": "m.pte", "bytes": 1, "sha256": "0".repeat(64), "chips": []});
        file[key] = value;
        let text = json!({"format_version": 1, "files": [file]}).to_string();
        let error = Catalog::from_bytes(text.as_bytes()).unwrap_err();
        error.to_string()
    };
    for name in ["../m.pte", "/m.pte", "a/m.pte", "a\\m.pte", "..", "", "m\0"] {
        assert_contains(&refusal("name", name.into()), &["a file beside it"]);
    }
    assert_contains(&refusal("sha256", "../".into()), &["64 hex digits"]);
    assert_contains(&refusal("bytes", u64::MAX.into()), &["64 GB"]);
    let large = " ".repeat(2 << 20);
    for (text, says) in [
        (r#"{"format_version": 2, "files": 1}"#, "update ptero"),
        (r#"{"files": []}"#, "0 files"),
        ("<html>", "no catalog"),
        (&large, "1 MiB"),
    ] {
        let error = Catalog::from_bytes(text.as_bytes()).unwrap_err();
        assert_contains(&error.to_string(), &[says]);
    }
}

#[test]
fn commands_take_the_twin_here_and_doctor_checks_every_hash() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut catalog = catalog_for(&sandbox, &["SM8550"]);
    // As an editor on Windows saves it.
    let text = format!("\u{feff}{}", catalog.to_json().replace('\n', "\r\n"));
    sandbox.write("toy.catalog.json", text);
    let answer = |file: &str| sandbox.run(&format!("run {file} --prompt Hi"));
    let picked = answer("toy.catalog.json");
    assert_contains(&picked.stderr, &["the catalog's twin, toy.pte"]);
    assert_eq!(picked.stdout, answer("toy.pte").stdout);

    let here = sandbox.run("doctor toy.catalog.json");
    assert_contains(&here.stdout, &["this machine gets toy.pte", "SM8550.pte"]);
    assert_eq!(here.status, 0);
    let for_phone = sandbox.run("doctor toy.catalog.json --soc SM8650");
    assert_contains(&for_phone.stdout, &["error    cannot read SM8550.pte"]);
    assert_eq!(for_phone.status, 1);

    catalog.files[1].bytes += 1;
    sandbox.write("toy.catalog.json", catalog.to_json());
    answer("toy.catalog.json").fails(1, &["toy.pte is not the file that the catalog lists"]);
}
