//! What a check reports.

use std::fmt;

use ptero_problem::{Explain, Problem, Text};
use serde::{Serialize, Serializer};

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
    #[serde(serialize_with = "as_string")]
    pub cause: Text,
    /// What to do about it.
    #[serde(serialize_with = "as_string")]
    pub mend: Text,
}

fn as_string<S: Serializer>(text: &Text, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(text)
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

    /// Adds what the checks of another file found.
    pub(super) fn take_in(&mut self, other: Self) {
        other.passed.into_iter().for_each(|fact| self.pass(fact));
        for finding in other.findings {
            self.report(finding.severity, finding.check, finding.cause, finding.mend);
        }
    }

    pub(crate) fn report(
        &mut self,
        severity: Severity,
        check: &'static str,
        cause: impl Into<Text>,
        fix: impl Into<Text>,
    ) {
        // A file with thousands of bad delegates needs no more than this to be refused.
        const MOST: usize = 64;
        let finding = Finding {
            severity,
            check,
            cause: cause.into(),
            mend: fix.into(),
        };
        let has_room = self.findings.len() < MOST || (severity == Severity::Error && self.is_ok());
        if has_room && !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Reports an error. One that knows no fix comes from a file that cannot be used.
    pub(crate) fn report_error(
        &mut self,
        severity: Severity,
        check: &'static str,
        error: impl Explain,
    ) {
        let Problem { cause, fix, .. } = error.problem();
        let fix = fix.unwrap_or_else(|| "check the path, and fetch the file again".into());
        self.report(severity, check, cause, fix);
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

impl Explain for Finding {
    fn problem(&self) -> Problem {
        Problem::new(&self.cause).with_fix(&self.mend)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem().fmt(f)
    }
}
