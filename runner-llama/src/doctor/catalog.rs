//! The checks of a catalog, and of the files that it gives to the chips in question.

use std::path::Path;

use ptero_backend_qnn::Soc;

use super::{Diagnosis, DoctorOptions, Severity, doctor};
use crate::Catalog;

pub(super) fn check(path: &Path, options: &DoctorOptions) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let catalog = match Catalog::open(path) {
        Ok(catalog) => catalog,
        Err(error) => {
            diagnosis.report_error(Severity::Error, "catalog", error);
            return diagnosis;
        }
    };
    // `None` stands for this machine.
    let mut targets = vec![options.soc];
    targets.extend(options.other_socs.iter().copied().map(Some));
    let mut picked = Vec::new();
    for target in targets {
        let chip = target.or_else(Soc::detect);
        match catalog.pick(chip) {
            Ok(file) => picked.push((target, file)),
            Err(error) => diagnosis.report_error(Severity::Error, "catalog", error),
        }
    }
    for file in &catalog.files {
        let name = &file.name;
        let file_path = path.with_file_name(name);
        let users = Vec::from_iter(picked.iter().filter(|it| it.1 == file).map(|it| it.0));
        if let Err(error) = file.verify(&file_path) {
            // A device needs only its own file.
            let severity = match users.is_empty() {
                true => Severity::Warning,
                false => Severity::Error,
            };
            diagnosis.report_error(severity, "catalog", error);
            continue;
        }
        diagnosis.pass(format!("{name} matches the catalog's hash"));
        for user in &users {
            let user = user.map_or("this machine".into(), |chip| chip.to_string());
            diagnosis.pass(format!("{user} gets {name}"));
        }
        if let [first, others @ ..] = &users[..] {
            let options = DoctorOptions {
                soc: *first,
                other_socs: others.iter().flatten().copied().collect(),
                ..options.clone()
            };
            diagnosis.take_in(doctor(Some(&file_path), &options));
        }
    }
    diagnosis
}
