//! Runs the Kotlin library's tests on this machine's JVM, against this build of the library.

#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/sighted.rs"]
mod sighted;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/toy.rs"]
mod toy;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/toy_encoder.rs"]
mod toy_encoder;

mod kotlin {
    use std::env;

    use ptero_tests::{Family, Run, Sandbox, TinyModel, real_twin};

    use crate::sighted;
    use crate::toy_encoder::ToyEncoder;

    /// Exports the folder `m` with little calibration, which is all that these tests need.
    fn export(sandbox: &Sandbox, options: &str) {
        let recipe = sandbox.ptero("recipe 16a8w").succeeds().stdout;
        let lines = recipe
            .lines()
            .map(|line| match line.starts_with("calibration_tokens") {
                true => "calibration_tokens = 512",
                false => line,
            });
        sandbox.write("quick.toml", Vec::from_iter(lines).join("\n"));
        (sandbox.ptero(&format!("export m --recipe quick.toml {options}"))).succeeds();
    }

    fn run_junit(sandbox: &Sandbox, classes: &[&str]) {
        let classpath = env::var("PTERO_TEST_CLASSPATH");
        let classpath = classpath.expect("`cargo xtask test` sets PTERO_TEST_CLASSPATH");
        // Cargo leaves the library beside the test.
        let libraries = env::current_exe().unwrap().with_file_name("");
        let mut java = sandbox.command("java");
        java.envs([("DSP_LIBRARY_PATH", "/given"), ("LC_ALL", "C.UTF-8")])
            .arg(format!("-Djava.library.path={}", libraries.display()))
            .args([
                "-Xcheck:jni",
                "-cp",
                &classpath,
                "org.junit.runner.JUnitCore",
            ])
            .args(classes.iter().map(|class| format!("dev.ptero.{class}")));
        let outcome = java.succeeds();
        // Android aborts on the misuses of JNI that this JVM warns of.
        let is_clean = outcome.stdout.contains("OK (") && !outcome.stdout.contains("WARNING");
        assert!(is_clean, "{outcome}");
    }

    #[test]
    #[ignore = "needs QNN_SDK_ROOT and PTERO_TEST_CLASSPATH"]
    fn a_tiny_model_on_the_emulator_and_the_cpu() {
        let sandbox = Sandbox::with_sdk();
        TinyModel::new(Family::SmolLm2).write_hugging_face(&sandbox.path("m"));
        export(&sandbox, "--context 128 --soc SM8650 --emulator -o m.pte");
        export(&sandbox, "--context 64 --backend cpu -o old.cpu.pte");
        run_junit(
            &sandbox,
            &["TinyModelTest", "RemoteModelTest", "DspLibrariesTest"],
        );
    }

    #[test]
    #[ignore = "needs PTERO_TEST_CLASSPATH"]
    fn embeddings_and_pictures_on_toys() {
        let sandbox = Sandbox::new();
        ToyEncoder::embedder().write(&sandbox.path(""));
        ToyEncoder::reranker().write(&sandbox.path(""));
        sandbox.write("sighted.pte", sighted::builder(256).to_vec().unwrap());
        run_junit(&sandbox, &["EmbedderTest", "PictureTest", "SampleTest"]);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_MODEL and PTERO_TEST_CLASSPATH"]
    fn the_real_model() {
        let sandbox = Sandbox::new();
        std::fs::copy(real_twin(), sandbox.path("smol.cpu.pte")).unwrap();
        run_junit(&sandbox, &["RealModelTest"]);
    }
}
