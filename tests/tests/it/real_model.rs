//! SmolLM2-135M-Instruct, from its checkpoint to an answer.

mod shared_data {
    use ptero_tests::{Run, Sandbox, inputs, real_twin};

    const QUESTION: &str = "--prompt 'What is the capital of France?' --json";

    /// Checks `m.cpu.pte` on text that no export has seen.
    fn judge(sandbox: &Sandbox, max_kl: f64) {
        let mut eval = sandbox.ptero("eval m.cpu.pte --windows 8 --window 512 --json --against");
        eval.arg(inputs::real_model()).arg("--text");
        let found = eval
            .arg(inputs::shared_data().join("text/eval.txt"))
            .succeeds()
            .json();
        println!("{found}");
        assert_eq!(found["tokens"], 4096);
        assert!(found["kl"].as_f64().unwrap() <= max_kl, "{found}");
        // What `transformers` gives on these windows.
        assert!(
            (found["float_perplexity"].as_f64().unwrap() - 16.75).abs() < 0.02,
            "{found}"
        );

        let answer = sandbox
            .ptero(&format!("run m.cpu.pte {QUESTION} --max-new-tokens 32"))
            .succeeds();
        assert!(
            answer.json()["text"].as_str().unwrap().contains("Paris"),
            "{answer}"
        );
    }

    #[test]
    #[ignore = "needs QNN_SDK_ROOT, PTERO_TEST_MODEL and PTERO_TEST_DATA"]
    fn four_bits_keep_the_model_on_the_twin_and_the_emulator() {
        let sandbox = Sandbox::with_sdk();
        let mut export =
            sandbox.ptero("export --soc SM8650 --context 512 --json --emulator -o m.pte");
        let report = export.arg(inputs::real_model()).succeeds().json();
        judge(&sandbox, 0.038);
        assert!(
            report["emulator_kl"].as_f64().unwrap() <= 0.01,
            "{report:#}"
        );
        // Four prefill calls, and then decode steps.
        assert!(report["emulator_tokens"].as_u64() > Some(128), "{report:#}");
        assert!(
            report["weight_bytes"].as_u64() <= Some(89_000_000),
            "{report:#}"
        );
        assert!(
            report["files"]["m.cpu.pte"].as_u64() <= Some(95_000_000),
            "{report:#}"
        );

        // The emulator takes seconds a token, so it gives only the start of the answer.
        let [twin, emulator] = ["m.cpu.pte", "m.pte"].map(|file| {
            let arguments = format!("run {file} {QUESTION} --max-new-tokens 2");
            sandbox.ptero_run(&arguments).succeeds().token_ids()
        });
        assert_eq!(twin, emulator);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_MODEL and PTERO_TEST_DATA"]
    fn eight_bits_lose_almost_nothing() {
        let sandbox = Sandbox::new();
        std::fs::copy(real_twin(), sandbox.path("m.cpu.pte")).unwrap();
        judge(&sandbox, 0.004);
    }
}
