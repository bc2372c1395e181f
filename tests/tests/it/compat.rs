//! How upstream's flags are translated. The module `field_cases` runs the results.

use ptero_tests::{Family, Outcome, Run, Sandbox, TinyModel};

const CHECKPOINT: &str = "export_llama -c w.pth -kv --disable_dynamic_shape --qnn";

fn dry_run(arguments: &str, status: i32) -> Outcome {
    let sandbox = Sandbox::new();
    let outcome = sandbox
        .ptero(&format!("compat {arguments} --dry-run"))
        .exits_with(status);
    assert!(sandbox.names().is_empty());
    outcome
}

#[track_caller]
fn assert_becomes(arguments: &str, native: &str) -> Outcome {
    let outcome = dry_run(arguments, 0);
    assert_eq!(outcome.stdout, format!("ptero export {native}\n"));
    outcome
}

#[test]
fn export_llama_keeps_its_defaults_and_says_so() {
    let native = "w.pth --soc SM8650 --recipe fp16 --mode kv --context 128 --output llama3.pte";
    assert_becomes(CHECKPOINT, native).says(&["no --soc_model", "llama_main cannot", "`forward`"]);
}

#[test]
fn export_llama_flags_are_honoured() {
    assert_becomes(
        r#"export_llama --qnn --model=qwen3_1_7b -p 'my params.json' -t t.json --soc_model SM8750
           --pt2e_quantize qnn_8a8w --max_seq_length 64 --max_context_len 256 --num_sharding 2
           -m '{"get_bos_id": 1, "get_eos_ids": [9, 2], "get_n_bos": 0}' -v -o out -n x --emulator"#,
        "Qwen/Qwen3-1.7B --params 'my params.json' --tokenizer t.json --soc SM8750 --recipe 8a8w \
         --mode kv --context 256 --shards 2 --bos-id 1 --stop-ids 9,2 --verbose --emulator \
         --output out/x.pte",
    )
    .says(&["get_n_bos in --metadata has no effect"]);
}

#[test]
fn the_cpu_adapters_and_metas_quantized_checkpoints_are_translated() {
    for (flags, native) in [
        ("-X", "--backend cpu --recipe 16a16w"),
        ("-X -qmode 8da4w", "--backend cpu --recipe 16a4w"),
        (
            "-X -sq native",
            "--spinquant true --backend cpu --recipe 16a4w",
        ),
        (
            "--qnn -qat -lora 16",
            "--spinquant false --soc SM8650 --recipe 16a4w --mode kv",
        ),
        (
            "-X --adapter_checkpoint a/adapter_model.safetensors --adapter_config a/adapter_config.json",
            "--adapter a/. --backend cpu --recipe 16a16w",
        ),
    ] {
        let native = format!("w.pth {native} --context 128 --output llama3.pte");
        assert_becomes(&format!("export_llama -c w.pth {flags}"), &native);
    }
}

#[test]
fn upstreams_names_of_the_other_families_lead_to_the_hub() {
    for (name, id) in [
        ("gemma2-2b", "google/gemma-2-2b-it"),
        ("gemma3-1b", "google/gemma-3-1b-it"),
        (
            "granite_3_3-2b_instruct",
            "ibm-granite/granite-3.3-2b-instruct",
        ),
        ("phi_4_mini", "microsoft/Phi-4-mini-instruct"),
        ("smollm3-3b", "HuggingFaceTB/SmolLM3-3B"),
    ] {
        let outcome = dry_run(
            &format!("llama.py --decoder_model {name} --params p.json"),
            0,
        );
        assert!(
            outcome
                .stdout
                .starts_with(&format!("ptero export {id} --soc")),
            "{outcome}"
        );
        outcome.says(&["--params has no effect"]);
    }
}

#[test]
fn the_output_is_named_as_upstream_names_it() {
    for (flags, output) in [
        ("--model llama3_2 --output-dir out", "out/llama3_2.pte"),
        ("-d fp16", "llama3_h.pte"),
        ("-o out -n x.pte", "x.pte"),
    ] {
        let line = dry_run(&format!("{CHECKPOINT} {flags}"), 0).stdout;
        assert!(line.ends_with(&format!(" --output {output}\n")), "{line}");
    }
}

#[test]
fn llama_py_flags_are_honoured() {
    assert_becomes(
        "llama.py --decoder_model smollm2_135m --prompt 'Why?' -s 1a2b",
        "HuggingFaceTB/SmolLM2-135M-Instruct --soc SM8650 --recipe 16a4w --mode hybrid \
         --context 512 --prefill 32 --output llama_qnn/hybrid_llama_qnn.pte",
    )
    .says(&["ptero deploy llama_qnn/hybrid_llama_qnn.pte --serial 1a2b --prompt 'Why?'"]);
    assert_becomes(
        "llama.py --decoder_model llama3_2-1b_instruct -m SM8550 -F --model_mode kv -a out --seed 3 \
         --max_seq_len 128 --max_context_len 256 --calib_samples a.json b.json --enable_x86_64",
        "meta-llama/Llama-3.2-1B-Instruct --soc SM8550 --recipe fp16 --mode kv --context 256 \
         --calibration a.json --calibration b.json --seed 3 --emulator --output out/kv_llama_qnn.pte",
    );
}

#[test]
fn each_flag_without_effect_is_reported() {
    for (start, flags) in [
        (
            CHECKPOINT,
            "--calibration_tasks piqa --calibration_limit 1 --use_qnn_sha --use_shared_embedding",
        ),
        (
            CHECKPOINT,
            "--optimized_rotation_path r.bin --embedding-quantize 4,32 --dtype-override bf16",
        ),
        (
            "llama.py --checkpoint w.pth",
            "--build_folder b --kv_updater shift_pointer --calib_tasks piqa --range_setting minmax",
        ),
        (
            "llama.py --checkpoint w.pth -c",
            "--prompt a b --shared_buffer --limit 1 --temperature 0",
        ),
    ] {
        let outcome = dry_run(&format!("{start} {flags}"), 0);
        assert_eq!(outcome.stdout, dry_run(start, 0).stdout);
        for flag in flags.split(' ').filter(|word| word.starts_with("--")) {
            let is_reported = |line: &str| line.contains(flag) && line.contains("no effect");
            assert!(outcome.stderr.lines().any(is_reported), "{flag}\n{outcome}");
        }
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (flags, name) in [
        ("-X", "--xnnpack"),
        ("-qmode 8da4w", "--quantization_mode"),
        ("-V", "--vulkan"),
        ("--adapter_checkpoint a.pt", "--adapter_checkpoint"),
        ("--pt2e_quantize vulkan_8w", "vulkan_8w"),
        ("--model lfm2_350m", "lfm2_350m"),
        (
            "--metadata {get_bos_id:1}",
            "--metadata is not a JSON object",
        ),
        (r#"--metadata '{"get_eos_ids": [-1]}'"#, "get_eos_ids"),
        ("--no_such_flag", "--no_such_flag"),
    ] {
        dry_run(&format!("{CHECKPOINT} {flags}"), 2).has_one_error(&[name]);
    }
    for (arguments, name) in [
        ("export_llama -c w.pth", "--qnn"),
        ("export_llama -c w.pth --qnn --soc_model SM9999", "SM9999"),
        ("llama.py --checkpoint w.pth -m SM9999", "SM9999"),
        ("export_llama --qnn", "--checkpoint"),
        ("export_llama --qnn --model llama3_2", "--checkpoint"),
        ("llama.py --decoder_model gemma4-e2b", "gemma4-e2b"),
        (
            "llama.py --checkpoint w.pth --model_mode lookahead",
            "lookahead",
        ),
        (
            "llama.py --checkpoint w.pth --online_prepare",
            "--online_prepare",
        ),
        (
            "llama.py --checkpoint w.pth --pre_gen_pte out",
            "--pre_gen_pte",
        ),
        ("llama.py --checkpoint w.pth --backend gpu", "gpu"),
    ] {
        dry_run(arguments, 2).has_one_error(&[name]);
    }
}

#[test]
fn calibration_data_becomes_a_file_with_real_line_breaks() {
    let sandbox = Sandbox::new();
    let arguments = format!(r"compat {CHECKPOINT} --calibration_data 'a\nb' --dry-run --json");
    let words: Vec<String> =
        serde_json::from_value(sandbox.ptero(&arguments).succeeds().json()["arguments"].take())
            .unwrap();
    let file = words
        .iter()
        .skip_while(|word| *word != "--calibration")
        .nth(1);
    assert_eq!(sandbox.read(file.unwrap()), b"a\nb");
}

#[test]
fn calibration_tasks_become_data_sets() {
    for (arguments, expected) in [
        (
            &*format!("{CHECKPOINT} --calibration_tasks wikitext"),
            "--calibration wikitext",
        ),
        (
            "llama.py --checkpoint w.pth --tasks wikitext --calib_hf_dataset a/b",
            "--calibration a/b --calibration wikitext",
        ),
    ] {
        assert!(dry_run(arguments, 0).stdout.contains(expected));
    }
}

/// The flags that earlier releases had, by upstream's history, and that no other test names.
#[test]
fn every_older_flag_is_noted_or_refused_by_name() {
    let export_llama = "--use_shared_embedding --static_quantize_kv_cache --xnnpack-enable-bf16
        --static_quantize_kv_cache_scale --use-torchao-kernels --use-torchao-kernels-linear
        --use-torchao-kernels-tied-embedding --openvino_awq --openvino_scale_estimation
        --openvino_device --vulkan-force-fp16 --arm-vgf --vgf-compile-spec --vgf-quantize-scope
        --coreml-enable-state --coreml-preserve-sdpa --coreml-quantize --coreml-ios
        --coreml-compute-units --use_moe_quantized_op --samsung_chipset --fairseq2 --checkpoint_dir
        --spin_qmode --spin_group_size --spin_embedding_quantize --quantized_ckpt --groupsize
        --pt2_quantize --half --quantize --quantize_embedding";
    let llama_py = "--train_hf_limit --train_val_ratio --freeze_all_params --ip --port --ci
        --direct_build_folder --calibration_num_threads --skip_user_prompt_calibration --run_lm_eval
        --range_setting --quant_attrs_path --spinquant --enable_masked_softmax --r3 --group_size
        --kv_updator --model_size";
    for (start, flags) in [
        (CHECKPOINT, export_llama),
        ("llama.py --checkpoint w.pth", llama_py),
    ] {
        for flag in flags.split_whitespace() {
            let sandbox = Sandbox::new();
            let mut command = sandbox.ptero(&format!("compat {start} {flag} --dry-run"));
            let outcome = Outcome::from(command.output().unwrap());
            let is_named = |treatment| outcome.stderr.contains(&format!("{flag} {treatment}"));
            assert!(
                is_named("has no effect") || is_named("is not supported"),
                "{outcome}"
            );
        }
    }
    let lengths = "llama.py --checkpoint w.pth --kv_seq_len 128 --prefill_seq_len 16 -z -t a";
    assert!(
        dry_run(lengths, 0)
            .stdout
            .contains("--context 128 --prefill 16")
    );
}

#[test]
fn export_llm_takes_overrides_and_yaml() {
    let native = "w.pth --params p.json --soc SM8650 --recipe 16a4w --mode kv --context 128";
    assert_becomes(
        r#"export_llm base.checkpoint=w.pth +base.params=p.json ++backend.qnn.enabled=True
           quantization.pt2e_quantize="'qnn_16a4w'" export.output_name=a.pte
           base.metadata='"{\"get_bos_id\":1, \"get_eos_ids\":[9, 2]}"'
           quantization.calibration_tasks=[wikitext] model.use_sdpa_with_kv_cache=true"#,
        &format!("{native} --bos-id 1 --stop-ids 9,2 --calibration wikitext --output a.pte"),
    )
    .says(&[
        "model.use_sdpa_with_kv_cache has no effect",
        "there is no backend.qnn.soc_model",
    ]);

    let sandbox = Sandbox::new();
    let yaml = "# a comment\nbase:\n  checkpoint: ${oc.env:WEIGHTS}\n  params: 'p.json'\n  use_lora: 0\n\
        debug:\nexport: {output_name: b, so_library: null}\nbackend:\n  qnn:\n    enabled: True\n  \
        coreml: {enabled: false, ios: 15}\nmultimethod:\n  methods: []\n\
        quantization:\n  pt2e_quantize: qnn_8a8w\n  calibration_tasks:\n    - piqa\n    - wikitext\n";
    sandbox.write("q.yaml", yaml);
    let arguments =
        "compat export_llm --config q.yaml quantization.pt2e_quantize=qnn_16a4w --dry-run";
    let outcome = sandbox.ptero(arguments).env("WEIGHTS", "w.pth").succeeds();
    let expected = format!("ptero export {native} --calibration wikitext --output b.pte\n");
    assert_eq!(outcome.stdout, expected);
    outcome.says(&["backend.coreml.ios has no effect"]);
}

#[test]
fn export_llm_refuses_by_key() {
    let start = "export_llm base.checkpoint=w.pth backend.qnn.enabled=true";
    for (setting, expected) in [
        (
            "backend.vulkan.enabled=true",
            "backend.vulkan.enabled is not",
        ),
        (
            "model.use_attention_sink=4,124",
            "model.use_attention_sink is not",
        ),
        ("export.max_seq_length=many", "export.max_seq_length"),
        ("model.use_kv_cache=maybe", "true or false"),
        ("base.check_point=w.pth", "base has model_class"),
        ("backend.qnn.soc_model=SM9999", "SM9999"),
        ("w.pth", "key=value"),
    ] {
        dry_run(&format!("{start} {setting}"), 2).has_one_error(&[expected]);
    }
    for (yaml, expected) in [
        ("base:\n  metadata='{}'", "base is a section"),
        ("base: [", "q.yaml"),
        (
            "base:\n  params: a\n  params: b",
            "line 3: base.params is given twice",
        ),
        (
            "multimethod:\n  methods:\n    - method_name: a",
            "multimethod.methods is not",
        ),
        ("a: &a [1]\nb: *a", "alias"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("q.yaml", yaml);
        let mut command = sandbox.ptero("compat export_llm --config q.yaml");
        command.exits_with(2).has_one_error(&[expected]);
    }
}

#[test]
fn a_failed_export_leaves_no_folder() {
    let sandbox = Sandbox::new();
    let outcome = sandbox
        .ptero("compat llama.py --checkpoint w.pth -a a/b")
        .exits_with(1);
    outcome.has_one_error(&["w.pth"]);
    assert!(sandbox.names().is_empty());
}

#[test]
fn upstreams_default_name_replaces_no_other_models_export() {
    let sandbox = Sandbox::new();
    for (seed, name) in [(1, "one"), (2, "two")] {
        let model = TinyModel::new(Family::Qwen25).layers(1).seed(seed);
        model.write_hugging_face(&sandbox.path(name));
    }
    let export = |flags| sandbox.ptero(&format!("compat export_llama -X {flags}"));
    export("-c one").succeeds();
    let first = sandbox.read("llama3.pte");
    export("-c two")
        .exits_with(2)
        .has_one_error(&["llama3.pte exists"]);
    assert!(sandbox.read("llama3.pte") == first);
    export("-c two -n llama3").succeeds();
    assert!(sandbox.read("llama3.pte") != first);
}

#[test]
fn the_manuals_example_prints_what_it_says() {
    let (_, rest) = include_str!("../../../docs/compat.md")
        .split_once("$ ptero ")
        .unwrap();
    let example = rest.replace("\\\n", "");
    let mut lines = example.lines();
    let outcome = Sandbox::new().ptero(lines.next().unwrap()).succeeds();
    assert_eq!(outcome.stdout.trim_end(), lines.next().unwrap());
}
