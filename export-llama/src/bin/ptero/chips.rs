//! `chips`: lists the chips that `--soc` takes.

use std::process::ExitCode;

use ptero_backend_qnn::Soc;
use ptero_runner_llama::cli::{console, example};
use serde_json::json;

/// List the chips that --soc takes, with their other names
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = example("chips"))]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.json {
        let chips = Soc::all().iter().map(|soc| {
            json!({
                "name": soc.name,
                "id": soc.id,
                "arch": soc.arch.to_string(),
                "vtcm_mb": soc.vtcm_mb,
                "fp16": soc.supports_fp16(),
                "other_names": soc.other_names(),
            })
        });
        console::print_json(&json!({"chips": Vec::from_iter(chips)}))?;
    } else {
        let rows = Soc::all().iter().map(|soc| {
            let Soc {
                id, arch, vtcm_mb, ..
            } = soc;
            let fp16 = if soc.supports_fp16() { "yes" } else { "no" };
            let names = soc.other_names().join(", ");
            let row = format!("{soc:<9} {arch}  {vtcm_mb:>2} MB  {id:>6}  {fp16:<4}  {names}");
            format!("{}\n", row.trim_end())
        });
        console::print(format_args!(
            "Chip      NPU   VTCM  QNN id  fp16  Other names\n{}",
            String::from_iter(rows)
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
