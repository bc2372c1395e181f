//! What a check reports.

use std::fmt;

use serde::Serialize;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Worth knowing.
    Note,
    /// The model may fail, or not run as asked.
    Warning,
    /// The model cannot run.
    Error,
}

/// Something that a check found, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// The check's name, such as `chip` or `tokenizer`.
    pub check: &'static str,
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub mend: String,
}

/// The outcome of [`doctor`](crate::doctor).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Diagnosis {
    /// What was found, each thing once.
    pub findings: Vec<Finding>,
    /// What was checked and is in order.
    pub passed: Vec<String>,
}

impl Diagnosis {
    /// Whether no finding is an error.
    pub fn is_ok(&self) -> bool {
        (self.findings.iter()).all(|finding| finding.severity < Severity::Error)
    }

    pub(crate) fn pass(&mut self, fact: String) {
        if !self.passed.contains(&fact) {
            self.passed.push(fact);
        }
    }

    pub(crate) fn report(
        &mut self,
        severity: Severity,
        check: &'static str,
        cause: impl Into<String>,
        mend: impl Into<String>,
    ) {
        // A file with thousands of bad delegates needs no more than this to be refused.
        const MOST: usize = 64;
        let finding = Finding {
            severity,
            check,
            cause: cause.into(),
            mend: mend.into(),
        };
        let has_room = self.findings.len() < MOST || (severity == Severity::Error && self.is_ok());
        if has_room && !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Reports an error of one of ptero's crates, which give the mend after the cause.
    pub(crate) fn report_error(
        &mut self,
        severity: Severity,
        check: &'static str,
        error: impl fmt::Display,
    ) {
        let message = error.to_string();
        let parts = (message.split_once("; ")).or_else(|| message.split_once(". "));
        let (cause, mend) = parts.unwrap_or((&message, "check the path, and fetch the file again"));
        self.report(severity, check, cause, mend);
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.mend)
    }
}
