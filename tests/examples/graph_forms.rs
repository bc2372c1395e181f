//! Compiles a few layers of a decoder at each optimization level, and prints what Qualcomm's compiler counts.
//!
//! `cargo run --release -p ptero-tests --example graph_forms -- MODEL LAYERS CONTEXT PREFILL [FORM [SOC]]`

use std::error::Error;
use std::time::Instant;

use ptero_backend_qnn::export::{CompiledMethod, Compiler, Options};
use ptero_backend_qnn::{Sdk, Soc};
use ptero_exir::WeightFormat;
use ptero_tests::graphs::{Codes, Decoder};

const USAGE: &str = "usage: graph_forms MODEL LAYERS CONTEXT PREFILL [FORM [SOC]]";

/// The model's width, heads, KV heads, head size and MLP width.
const MODELS: [(&str, [usize; 5]); 6] = [
    ("smollm2-135m", [576, 9, 3, 64, 1536]),
    ("smollm2-360m", [960, 15, 5, 64, 2560]),
    ("smollm2-1.7b", [2048, 32, 32, 64, 8192]),
    ("qwen3-0.6b", [1024, 16, 8, 128, 3072]),
    ("llama3.2-1b", [2048, 32, 8, 64, 8192]),
    ("llama3.2-3b", [3072, 24, 8, 128, 8192]),
];

/// Each form's optimization level.
const FORMS: [(&str, u8); 3] = [("default", 1), ("level-2", 2), ("level-3", 3)];

fn look_up<T: Copy>(table: &[(&str, T)], name: &str) -> Result<T, String> {
    let found = table.iter().find(|(known, _)| *known == name);
    let names: Vec<_> = table.iter().map(|(known, _)| *known).collect();
    found
        .map(|(_, value)| *value)
        .ok_or(format!("`{name}` is none of {}", names.join(", ")))
}

fn compare(arguments: &[String]) -> Result<(), Box<dyn Error>> {
    let [model, layers, context, prefill, rest @ ..] = arguments else {
        return Err(USAGE.into());
    };
    let [dim, heads, kv_heads, head_size, hidden] = look_up(&MODELS, model)?;
    let (layers, context, prefill) = (layers.parse()?, context.parse()?, prefill.parse()?);
    if layers == 0 || !(1..context).contains(&prefill) {
        return Err("LAYERS and PREFILL start at 1, and PREFILL is below CONTEXT".into());
    }
    let forms = match rest.first() {
        Some(name) if name != "all" => vec![(&**name, look_up(&FORMS, name)?)],
        _ => FORMS.into(),
    };
    let soc = Soc::named(rest.get(1).map_or("SM8650", |name| name))?;
    let weights = Some(match soc.supports_lpbq() {
        true => WeightFormat::Block { size: 32 },
        false => WeightFormat::PerChannel { bits: 4 },
    });
    let (activations, cache, vocabulary) = (Codes::U16, Codes::U8, 256);
    let decoder = Decoder {
        layers,
        dim,
        heads,
        kv_heads,
        head_size,
        hidden,
        vocabulary,
        context,
        weights,
        activations,
        cache,
    };
    let graphs = [
        decoder.build("decode", 1).graph,
        decoder.build("prefill", prefill).graph,
    ];

    let sdk = Sdk::find(None)?;
    println!(
        "| Form | Decode moves, MB | Prefill moves, MB | Prefill spills, MB | Binary, MB | Compile, s |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, level) in forms {
        let mut options = Options::new(soc);
        options.optimization_level = level;
        let (compiler, work_dir) = (Compiler::new(&sdk, options)?, tempfile::tempdir()?);
        let start = Instant::now();
        let compiled = compiler.compile(&graphs, work_dir.path())?;
        let (decode, prefill) = (&compiled.methods[0], &compiled.methods[1]);
        let moved = |it: &CompiledMethod| Some(it.ddr_read_bytes? + it.ddr_write_bytes?);
        let sizes = [
            moved(decode),
            moved(prefill),
            prefill.spill_bytes,
            Some(compiled.blob_bytes),
        ];
        let sizes = sizes
            .map(|bytes| bytes.map_or("?".into(), |bytes| format!("{:.2}", bytes as f64 / 1e6)));
        println!(
            "| {name} | {} | {:.1} |",
            sizes.join(" | "),
            start.elapsed().as_secs_f64()
        );
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let compared = compare(&arguments).inspect_err(|error| eprintln!("error: {error}"));
    u8::from(compared.is_err()).into()
}
