//! Loading, encoding, decoding and chat templates on a real tokenizer.
//!
//! Set `PTERO_TEST_MODEL` to a model's folder with `tokenizer.json` and a chat template.

#[cfg(target_arch = "x86_64")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use std::path::PathBuf;

    use criterion::{Criterion, Throughput};
    use ptero_tokenizer::{
        ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer,
    };

    const PROSE: &str = "The ferry left at 7:45, and we'd counted 1,203 gulls by noon. \
        \"Unremarkable,\" said the ornithologist — 鳥が多いですね 🙂\n\n    let total = gulls.iter().sum();\n";

    let folder = PathBuf::from(
        std::env::var_os("PTERO_TEST_MODEL").ok_or("set PTERO_TEST_MODEL to a model's folder")?,
    );
    let file = std::fs::read(folder.join("tokenizer.json"))?;
    let tokenizer = Tokenizer::from_bytes(&file)?;
    let template =
        ChatTemplate::new(ChatConfig::from_dir(&folder)?.ok_or("the model has no chat template")?)?;

    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    criterion.bench_function("load", |bencher| {
        bencher.iter(|| Tokenizer::from_bytes(&file))
    });

    // Two sizes of each, so that equal throughput shows linear time.
    let mut group = criterion.benchmark_group("encode");
    for (name, unit) in [
        ("prose", PROSE),
        ("one_word", "antidisestablishment"),
        ("spaces", " "),
    ] {
        for kibibytes in [64, 1024] {
            let text = unit.repeat((kibibytes << 10) / unit.len());
            group.throughput(Throughput::Bytes(text.len() as u64));
            group.bench_function(format!("{name}/{kibibytes}KiB"), |bencher| {
                bencher.iter(|| tokenizer.encode(&text, SpecialTokens::AsText));
            });
        }
    }
    group.finish();

    let ids = tokenizer.encode(PROSE, SpecialTokens::AsText)?;
    let mut decoder = tokenizer.decoder();
    criterion.bench_function("decode_token", |bencher| {
        let mut ids = ids.iter().cycle();
        bencher.iter(|| ids.next().map(|&id| decoder.push(id).len()));
    });
    let (messages, options) = ([Message::user(PROSE)], ChatOptions::default());
    criterion.bench_function("encode_chat", |bencher| {
        bencher.iter(|| tokenizer.encode_chat(&template, &messages, &options));
    });
    criterion.final_summary();
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {
    eprintln!("this benchmark needs criterion, which is built for x86-64 only");
}
