//! The names that people, phones and boards give to chips.

use super::{Arch, SOCS, Soc, UNKNOWN};
use crate::{Error, Result};

/// For a chip of the table, the names that it is sold under and other part numbers with its NPU.
#[rustfmt::skip]
static OTHER_NAMES: &[(&str, &[&str])] = &[
    ("SM8350", &["Snapdragon 888", "Snapdragon 888+"]),
    ("SM7325", &["Snapdragon 778G", "Snapdragon 778G+"]),
    ("QCM6490", &["QCS6490"]),
    ("SM8450", &["Snapdragon 8 Gen 1"]),
    ("SM8475", &["Snapdragon 8+ Gen 1"]),
    ("SM7475", &["Snapdragon 7+ Gen 2"]),
    ("SM7450", &["Snapdragon 7 Gen 1"]),
    ("SM8550", &["Snapdragon 8 Gen 2", "QCS8550", "QCM8550"]),
    ("SM8635", &["Snapdragon 8s Gen 3"]),
    ("SM8735", &["Snapdragon 8s Gen 4"]),
    ("SM7550", &["Snapdragon 7 Gen 3"]),
    ("SM7635", &["Snapdragon 7s Gen 3"]),
    ("SM7675", &["Snapdragon 7+ Gen 3"]),
    ("SM7750", &["Snapdragon 7 Gen 4"]),
    ("SM7435", &["Snapdragon 7s Gen 2"]),
    ("SM6450", &["Snapdragon 6 Gen 1"]),
    ("SM6475", &["Snapdragon 6 Gen 3"]),
    ("SM6650", &["Snapdragon 6 Gen 4"]),
    ("SA8255", &["SA8775P", "SA8650P"]),
    ("QCS9100", &["QCS9075"]),
    ("SC8380XP", &["Snapdragon X Elite", "Snapdragon X Plus", "SC8340XP",
        "X1E78100", "X1E80100", "X1E84100", "X1P42100", "X1P64100"]),
    ("SM8650", &["Snapdragon 8 Gen 3"]),
    ("QCS8275", &["QCS8300"]),
    ("SA7255P", &["SA8620P"]),
    ("SM8750", &["Snapdragon 8 Elite", "QCS8750"]),
    ("SM8850", &["Snapdragon 8 Elite Gen 5"]),
    ("SM8845", &["Snapdragon 8 Gen 5"]),
    ("SC8480XP", &["Snapdragon X2 Elite"]),
    ("SM8950", &["Snapdragon 8 Elite Gen 6"]),
    ("SM8975", &["Snapdragon 8 Elite Extreme Gen 6"]),
];

/// Words of a marketing name that do not tell chips apart.
const FILLER: [&str; 5] = ["QUALCOMM", "SNAPDRAGON", "MOBILE", "PLATFORM", "FORGALAXY"];
const PART_DIGITS: usize = 4;
/// Far above any chip's, and small enough that sizes in bytes fit 32 bits.
const MAX_VTCM_MB: u32 = 256;

impl Soc {
    /// Looks a chip up by part number (`SM8650`, `sm8650-ac`), by [another name](Self::other_names)
    /// (`Snapdragon 8 Gen 3`), or by QNN's id, generation and VTCM (`id57-v75-8mb`), which serves
    /// for chips that the table lacks. Case is ignored.
    pub fn named(name: &str) -> Result<Soc> {
        let (wanted, part) = (key(name), part_number(name));
        let is_named = |soc: &&Soc| {
            let mut names = soc.other_names().iter().chain([&soc.name]);
            names.any(|it| key(it) == wanted || (part.is_some() && part_number(it) == part))
        };
        match (SOCS.iter().find(is_named), description(name)) {
            (Some(soc), _) => Ok(*soc),
            (None, Some(described)) => checked(described),
            (None, None) => Err(Error::UnknownSoc {
                name: name.into(),
                near: mistyped_as(&wanted),
            }),
        }
    }

    /// The chips of a list with commas, each once, in the list's order.
    pub fn list(names: &str) -> Result<Vec<Soc>> {
        let mut chips = Vec::new();
        for name in names.split(',') {
            let chip = Self::named(name)?;
            if !chips.contains(&chip) {
                chips.push(chip);
            }
        }
        Ok(chips)
    }

    /// The names that the chip is sold under, and other part numbers with the same NPU.
    pub fn other_names(&self) -> &'static [&'static str] {
        let row = OTHER_NAMES.iter().find(|(name, _)| *name == self.name);
        row.map_or(&[], |(_, names)| names)
    }
}

fn key(name: &str) -> String {
    let mut key = name.to_ascii_uppercase().replace('+', "PLUS");
    key.retain(|c| !c.is_whitespace() && !"-_®™".contains(c));
    FILLER.iter().fold(key, |key, word| key.replace(word, ""))
}

/// The letters and digits that identify a part, if no more than a variant's suffix follows them.
fn part_number(name: &str) -> Option<String> {
    let name = name.trim();
    let end = name.find(|c: char| !c.is_ascii_alphabetic())? + PART_DIGITS;
    let (part, suffix) = (name.get(..end)?, name.get(end..)?.as_bytes());
    let is_number = |bytes: &[u8]| bytes.iter().all(u8::is_ascii_digit);
    let is_variant = (suffix.iter()).all(|c| c.is_ascii_alphanumeric() || b"-_".contains(c))
        && !suffix.first().is_some_and(u8::is_ascii_digit)
        && !suffix.windows(PART_DIGITS).any(is_number);
    (is_variant && is_number(&part.as_bytes()[end - PART_DIGITS..]))
        .then(|| part.to_ascii_uppercase())
}

fn description(name: &str) -> Option<Soc> {
    let name = name.trim().to_ascii_lowercase();
    let (id, rest) = name.strip_prefix("id")?.split_once("-v")?;
    let (arch, vtcm_mb) = rest.strip_suffix("mb")?.split_once('-')?;
    Some(Soc {
        name: UNKNOWN,
        id: id.parse().ok()?,
        arch: Arch(arch.parse().ok()?),
        vtcm_mb: vtcm_mb.parse().ok()?,
    })
}

/// The compiler goes by the id, so a file would misstate a generation that disagrees with it.
fn checked(soc: Soc) -> Result<Soc> {
    let reason = match SOCS.iter().find(|known| known.id == soc.id) {
        Some(known) if (known.arch, known.vtcm_mb) == (soc.arch, soc.vtcm_mb) => return Ok(*known),
        Some(known) if known.arch != soc.arch || known.vtcm_mb < soc.vtcm_mb => format!(
            "that id is {known}, which has a {} NPU with {} MB",
            known.arch, known.vtcm_mb
        ),
        _ if soc.arch < Arch::V68 => "NPUs before v68 cannot run these models".into(),
        _ if !(1..=MAX_VTCM_MB).contains(&soc.vtcm_mb) => {
            format!("VTCM is from 1 to {MAX_VTCM_MB} MB")
        }
        _ => return Ok(soc),
    };
    let name = soc.to_string();
    Err(Error::ImpossibleSoc { name, reason })
}

/// A part number that differs in one digit is usually a real chip of another generation, so only
/// slips that give no real part number count: a last digit dropped, or the middle two swapped.
fn mistyped_as(typed: &str) -> Vec<&'static str> {
    let is_slip = |soc: &&Soc| {
        part_number(soc.name).is_some_and(|part| {
            let (last, mut swapped) = (part.len() - 1, part.clone().into_bytes());
            swapped.swap(last - 2, last - 1);
            typed == &part[..last] || typed.as_bytes() == swapped
        })
    };
    let near: Vec<_> = SOCS.iter().filter(is_slip).collect();
    match near.iter().all(|soc| soc.arch == near[0].arch) {
        true => near.iter().map(|soc| soc.name).collect(),
        false => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_found_by_each_of_its_names_and_by_its_id() {
        for soc in Soc::all() {
            let described = format!("id{}-{}-{}mb", soc.id, soc.arch, soc.vtcm_mb);
            for name in soc.other_names().iter().chain(&[soc.name, &described]) {
                assert_eq!(Soc::named(name).unwrap(), *soc, "{name}");
            }
            assert_eq!(Soc::reported(soc.id, soc.arch, soc.vtcm_mb), *soc);
        }
        for (name, _) in OTHER_NAMES {
            assert_eq!(Soc::named(name).unwrap().name, *name);
        }
    }

    #[test]
    fn case_suffixes_and_filler_are_ignored() {
        for (typed, name) in [
            ("sm8650-AC", "SM8650"),
            (" SM8750P\n", "SM8750"),
            ("SM8750-3-AB", "SM8750"),
            ("sa8295p", "SA8295"),
            ("SXR2230", "SXR2230P"),
            ("qcs6490-rb3gen2", "QCM6490"),
            ("X1E-80-100", "SC8380XP"),
            ("8gen3", "SM8650"),
            ("snapdragon 8 plus gen 1", "SM8475"),
            ("Snapdragon® 8 Elite Mobile Platform for Galaxy", "SM8750"),
        ] {
            assert_eq!(Soc::named(typed).unwrap().name, name);
        }
    }

    #[test]
    fn a_second_chip_is_never_taken_for_a_suffix() {
        for separator in [",", " ", "-", "+", ";", "/", ""] {
            assert!(Soc::named(&format!("SM8650{separator}SM8550")).is_err());
        }
        let chips = Soc::list("SM8650, 8 gen 2,sm8650").unwrap();
        assert_eq!(
            Vec::from_iter(chips.iter().map(|it| it.name)),
            ["SM8650", "SM8550"]
        );
        assert!(Soc::list("SM8650,").is_err());
    }

    #[test]
    fn only_a_slip_of_the_hand_draws_a_suggestion() {
        let message = |name| Soc::named(name).unwrap_err().to_string();
        assert!(message("SM8560").contains("did you mean SM8650?"));
        assert!(message("sm865").contains("did you mean SM8650?"));
        for name in [
            "SM8250",
            "SM6375",
            "SM7850",
            "SM86500",
            "Snapdragon 8",
            "тензор",
            "",
            "SM8é",
        ] {
            let message = message(name).replace(&format!("`{name}`"), "");
            assert!(message.contains("generation"), "{message}");
            assert!(
                !SOCS.iter().any(|it| message.contains(it.name)),
                "{message}"
            );
        }
    }

    #[test]
    fn a_chip_that_the_table_lacks_is_described_and_printed_alike() {
        for text in ["id200-v81-6mb", "id57-v75-4mb"] {
            assert_eq!(Soc::named(text).unwrap().to_string(), text);
        }
        assert!(!Soc::named("id68-v73-2mb").unwrap().supports_fp16());
        for (text, expected) in [
            ("id57-v73-8mb", "SM8650, which has a v75"),
            ("id57-v75-16mb", "with 8 MB"),
            ("id21-v66-1mb", "before v68"),
            ("id200-v81-0mb", "from 1 to"),
        ] {
            let message = Soc::named(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
