//! What goes to the device holds no exporter and no C.

use std::process::Command;

fn crates(flags: &[&str]) -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .args([
            "tree",
            "--offline",
            "--edges=no-dev",
            "--prefix=none",
            "--package",
            env!("CARGO_PKG_NAME"),
        ])
        .args(flags)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines()
        .filter_map(|line| Some(line.split(' ').next()?.into()))
        .collect()
}

#[test]
fn the_binary_links_no_exporter_no_network_code_and_no_c() {
    let crates = crates(&["--all-features"]);
    assert!(crates.contains(&"ptero-backend-qnn".into()));
    let exporter = [
        "ptero-exir",
        "ptero-quantizer",
        "ptero-export-llama",
        "ureq",
        "rustls",
        "zip",
    ];
    let builds_c = ["cc", "cmake", "bindgen", "pkg-config"];
    for name in crates.iter().map(String::as_str) {
        assert!(
            !exporter.contains(&name) && !builds_c.contains(&name),
            "{name}"
        );
    }
}

#[test]
fn the_library_alone_needs_nothing_of_the_command_line() {
    let crates = crates(&["--no-default-features"]);
    assert!(crates.contains(&"ptero-runtime".into()));
    assert!(
        !crates
            .iter()
            .any(|name| name == "clap" || name == "rustyline")
    );
}
