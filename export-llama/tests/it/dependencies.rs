//! A program that needs no download and no command line pays for neither.

use std::process::Command;

use ptero_tests::Run;

#[test]
fn tls_comes_only_with_the_hub_and_clap_only_with_the_binary() {
    for (features, has_tls, has_clap) in [
        ("", false, false),
        ("hub", true, false),
        ("cli", true, true),
    ] {
        let mut tree = Command::new(env!("CARGO"));
        tree.args(["tree", "--offline", "--edges=no-dev", "--prefix=none"]);
        tree.args(["--package", env!("CARGO_PKG_NAME")]);
        tree.args(["--no-default-features", "--features", features]);
        let tree = tree.succeeds().stdout;
        let has = |name| tree.lines().any(|it| it.split(' ').next() == Some(name));
        assert!(has("ptero-quantizer"));
        assert_eq!(
            ["rustls", "ring", "ureq"].map(has),
            [has_tls; 3],
            "{features}"
        );
        assert_eq!(has("clap"), has_clap, "{features}");
    }
}
