//! Finds out what kind of model the user named, and hands it to that kind's export.

mod encoder;
mod graph;
mod language;
mod request;
mod vision;

use std::path::{Path, PathBuf};

use ptero_checkpoint::{ModelFiles, ModelKind};
use ptero_pipeline::{Listener, Pipeline, Quantized, Report, Stage};
use ptero_problem::problem;

use self::encoder::EncoderExport;
pub use self::encoder::open_encoder;
use self::graph::GraphExport;
use self::language::LanguageExport;
use self::request::Request;
use crate::calibration::Calibration;
use crate::check::DecoderCalls;
use crate::error::Error;
use crate::events::downloads;
use crate::options::ExportOptions;

/// An export that has passed every check that needs no weight.
///
/// [`run`](Self::run) does the rest. For a language model its steps are also there one by one, for
/// a caller with calibration tokens or a pass of its own: [`calibration`](Self::calibration),
/// [`quantize`](Self::quantize), [`finish`](Self::finish).
pub struct Export<'a>(Box<dyn Planned<'a> + 'a>);

/// The export of one kind of model.
trait Planned<'a> {
    fn pipeline(&self) -> &Pipeline<'a>;

    /// Calibrates, quantizes, checks, compiles and writes.
    fn run(&self) -> Result<Report, Error>;

    fn as_language(&self) -> Option<&LanguageExport<'a>> {
        None
    }
}

impl<'a> Export<'a> {
    /// Finds `model`, which is a Hugging Face id, a folder, a checkpoint or a `.pt2` file, and checks it and
    /// `options` against each other. Weights are fetched only after that.
    pub fn plan(
        model: impl AsRef<Path>,
        options: ExportOptions,
        listener: Listener<'a>,
    ) -> Result<Self, Error> {
        let request = Request::new(model.as_ref(), options, listener)?;
        if ptero_pt2::is_archive(request.model) {
            return Ok(Self(Box::new(GraphExport::plan(request)?)));
        }
        let source = &request.options.source;
        let (kind, files) = request.log.time(Stage::Read, || {
            let files = ModelFiles::locate(request.model, &source.hub)?;
            Ok::<_, Error>((files.kind(source, &downloads(listener))?, files))
        })?;
        Ok(Self(match kind {
            ModelKind::Decoder => Box::new(LanguageExport::plan(request, files)?),
            ModelKind::Encoder => Box::new(EncoderExport::plan(request, files)?),
        }))
    }

    /// The path that the program will have.
    pub fn output(&self) -> &Path {
        self.0.pipeline().output()
    }

    /// The path that the report's page will have, if the export is `accepted` or if it is not.
    pub fn report_page(&self, accepted: bool) -> PathBuf {
        self.0.pipeline().report_page(accepted)
    }

    /// Calibrates, quantizes, checks, compiles and writes.
    ///
    /// # Errors
    /// [`Error::Rejected`] if it fails the quality check. Then only `X.rejected.report.*` are written.
    pub fn run(self) -> Result<Report, Error> {
        self.0.run()
    }

    /// The user's calibration text and the built-in one, as tokens.
    pub fn calibration(&self) -> Result<Calibration, Error> {
        self.language()?.calibration()
    }

    /// Quantizes the model, or takes the result of an earlier export from the cache.
    pub fn quantize(&self, calibration: &Calibration) -> Result<Quantized, Error> {
        self.language()?.quantize(calibration)
    }

    /// Checks the quality of `quantized`, compiles it and writes the files. It fails as
    /// [`run`](Self::run) does.
    pub fn finish(self, quantized: &Quantized) -> Result<Report, Error> {
        self.language()?.finish(quantized)
    }

    /// Only compiles `quantized`. The report has the compiler's counts of bytes, and no file is written.
    pub fn count_traffic(&self, quantized: &Quantized) -> Result<Report, Error> {
        self.language()?.count_traffic(quantized)
    }

    fn language(&self) -> Result<&LanguageExport<'a>, Error> {
        self.0.as_language().ok_or_else(|| {
            Error::Mismatch(problem!(
                "only a language model is exported step by step"; "call `Export::run`"
            ))
        })
    }
}

/// Does one job for the export that started this process as its
/// [worker](ptero_pipeline::Options::worker). The job comes on stdin, and the process exits at once
/// if the export ends first.
pub fn serve_as_worker() -> Result<(), Error> {
    Ok(ptero_pipeline::serve_as_worker::<DecoderCalls>()?)
}
