//! The crate's errors.

use std::io;
use std::path::{Path, PathBuf};

use ptero_problem::{Explain, Problem, problem};

/// Why an archive could not be imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum Error {
    /// The file could not be read.
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file is damaged, of another kind or version, or beyond a limit.
    Archive {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: Problem,
    },
    /// A shape that was asked for does not suit the program.
    Shape(Problem),
    /// The program does things that ptero cannot. Every one is listed.
    Unsupported(Vec<Unsupported>),
}

/// An operator that cannot be imported, or a use of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsupported {
    /// Its name, such as `aten.sort.default`.
    pub operator: String,
    /// Why not.
    pub reason: String,
    /// The module of its first use, such as `encoder.layers.0`. It is empty for the model itself.
    pub module: String,
    /// The file and line of that use, if the archive has them.
    pub source: Option<String>,
    /// How often the program uses it so.
    pub uses: usize,
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Io { path, cause } => problem!("cannot read ", path.display(), ": {cause}"),
            Self::Archive { path, problem } => problem.clone().within(path.display()),
            Self::Shape(problem) => problem.clone(),
            Self::Unsupported(all) => {
                let lines: String = all
                    .iter()
                    .map(|it| format!("\n  - {}", it.line()))
                    .collect();
                problem!(
                    "the program does what ptero cannot run:{lines}\nNothing was exported";
                    "move these steps out of the model, or write them with other operators. ",
                    "Exporting `program.run_decompositions()` replaces some rare operators"
                )
            }
        }
    }
}

impl Unsupported {
    fn line(&self) -> String {
        let mut line = format!("{}: {}", self.operator, self.reason);
        let module = (!self.module.is_empty()).then(|| format!("in `{}`", self.module));
        let source = self.source.as_ref().map(|source| format!("at {source}"));
        let more = (self.uses > 1).then(|| format!("{} uses", self.uses));
        let place = Vec::from_iter([module, source, more].into_iter().flatten());
        if !place.is_empty() {
            line += &format!(" ({})", place.join(", "));
        }
        line.replace(char::is_control, "\u{FFFD}")
    }
}

impl Error {
    pub(crate) fn archive(path: &Path, problem: Problem) -> Self {
        let path = path.to_owned();
        Self::Archive { path, problem }
    }

    pub(crate) fn damaged(path: &Path, how: impl std::fmt::Display) -> Self {
        let how = how.to_string().replace(char::is_control, "\u{FFFD}");
        let problem = problem!(
            "the archive is damaged ({how:.300})"; "copy it again, or save it again with torch.export.save"
        );
        Self::archive(path, problem)
    }
}

/// Why one node cannot be imported.
#[derive(Debug)]
pub(crate) struct Refusal(pub String);

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

impl From<ptero_exir::Error> for Refusal {
    fn from(error: ptero_exir::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<&str> for Refusal {
    fn from(reason: &str) -> Self {
        Self(reason.into())
    }
}

pub(crate) fn require(condition: bool, otherwise: &str) -> Result<()> {
    condition.then_some(()).ok_or_else(|| otherwise.into())
}

/// What only a damaged archive can hold, as PyTorch checks its programs.
pub(crate) const MISFIT: &str = "its arguments do not fit together";
