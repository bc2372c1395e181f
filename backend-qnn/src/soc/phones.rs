//! Which chips to compile for, so that few files serve many phones.

use super::{Arch, SOCS, Soc};

impl Soc {
    /// Whether phones are built on it.
    pub fn is_in_phones(&self) -> bool {
        self.name.starts_with("SM")
    }

    /// Such as `Snapdragon 8 Gen 3 (SM8650)`, or the part number alone if it has no other name.
    pub fn with_marketing_name(&self) -> String {
        match self.other_names().first() {
            Some(name) => format!("{name} ({self})"),
            None => self.to_string(),
        }
    }

    /// The fewest chips whose files serve every phone with a v69 NPU or a later one, the newest
    /// first. A v68 would need a quantization of its own, and a worse one.
    ///
    /// With `in_fp16`, they serve those of the phones that compute in floats.
    pub fn for_phones(in_fp16: bool) -> Vec<Soc> {
        let is_served = |soc: &&Soc| {
            soc.is_in_phones() && soc.arch >= Arch::V69 && (!in_fp16 || soc.supports_fp16())
        };
        let mut phones: Vec<_> = SOCS.iter().filter(is_served).copied().collect();
        // In this order, a chip's file can serve only the chips that follow it.
        phones.sort_by_key(|soc| (soc.arch, soc.vtcm_mb));
        let mut chosen: Vec<Soc> = Vec::new();
        for phone in phones {
            if !chosen.iter().any(|file| file.runs_on(&phone).is_ok()) {
                chosen.insert(0, phone);
            }
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_phone_from_v69_on_has_exactly_one_file() {
        let files = Soc::for_phones(false);
        let names = Vec::from_iter(files.iter().map(|it| it.name));
        assert_eq!(names, ["SM7550", "SM7450"]);
        for phone in SOCS.iter().filter(|it| it.is_in_phones()) {
            let fitting = files.iter().filter(|it| it.runs_on(phone).is_ok());
            let expected = usize::from(phone.arch >= Arch::V69);
            assert_eq!(fitting.count(), expected, "{phone}");
        }
        assert!(Soc::for_phones(true).iter().all(Soc::supports_fp16));
    }
}
