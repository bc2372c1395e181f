//! Tells which phones get which file of a catalog, and what they may lose on it.

use std::fmt;

use ptero_export_llama::{Report, Soc};
use ptero_pipeline::size_text;
use ptero_runner_llama::{Catalog, CatalogFile};
use serde::Serialize;

/// A file of a catalog, with those who get it.
#[derive(Serialize)]
pub struct Coverage<'a> {
    #[serde(flatten)]
    file: &'a CatalogFile,
    /// By the names that their chips are sold under.
    phones: Vec<String>,
    /// What some of them may lose, against a file of their own.
    losses: Vec<String>,
}

/// `reports` are those of the catalog's files.
pub fn coverage<'a>(catalog: &'a Catalog, reports: &[Report]) -> Vec<Coverage<'a>> {
    let describe = |file: &'a CatalogFile| {
        let phones = Soc::all().iter().filter(|chip| chip.is_in_phones());
        let phones = phones.filter(|&&chip| catalog.pick(Some(chip)).ok() == Some(file));
        let phones = Vec::from_iter(phones.copied());
        let is_its_report = |report: &&Report| report.program.as_ref() == Some(&file.name);
        let prefill = reports.iter().find(is_its_report).and_then(|it| it.prefill);
        Coverage {
            file,
            phones: phones.iter().map(Soc::with_marketing_name).collect(),
            losses: (file.compiled_for()).map_or(Vec::new(), |own| losses(own, &phones, prefill)),
        }
    };
    catalog.files.iter().map(describe).collect()
}

fn losses(own: Soc, phones: &[Soc], prefill: Option<usize>) -> Vec<String> {
    let names = |chips: &[&Soc]| Vec::from_iter(chips.iter().map(|it| it.name)).join(", ");
    let mut losses = Vec::new();
    let roomier = Vec::from_iter(phones.iter().filter(|it| it.vtcm_mb > own.vtcm_mb));
    if !roomier.is_empty() {
        let calls = prefill.map_or(String::new(), |tokens| {
            format!(", and reads a prompt {tokens} tokens at a time")
        });
        losses.push(format!(
            "speed on {}: the file uses only {} MB of their on-chip memory{calls}",
            names(&roomier),
            own.vtcm_mb
        ));
    }
    let newer = Vec::from_iter(phones.iter().filter(|it| it.arch > own.arch));
    if !newer.is_empty() {
        losses.push(format!(
            "speed on {}: the file uses nothing that their NPUs gained after {}",
            names(&newer),
            own.arch
        ));
    }
    losses
}

impl fmt::Display for Coverage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = size_text(self.file.bytes);
        writeln!(f, "{:9} {}, {size}", "file", self.file.name)?;
        let mut users = self.phones.clone();
        if self.file.is_twin() {
            users.push("any other phone, and any whose NPU fails".into());
        } else if users.is_empty() {
            users.clone_from(&self.file.chips);
        }
        writeln!(f, "{:9} {}", "  for", users.join(", "))?;
        for loss in &self.losses {
            writeln!(f, "{:9} may lose {loss}", "")?;
        }
        if !self.losses.is_empty() {
            writeln!(
                f,
                "{:9} name a chip in --soc too, to give it its own file",
                ""
            )?;
        }
        Ok(())
    }
}
