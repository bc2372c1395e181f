//! What a QNN delegate is, read from the file alone.

use ptero_runtime::schema::CompileSpec;

use crate::blob::Blob;
use crate::{Error, Result, SPEC_KEY, SdkVersion, Spec, SpecLayout, Wrapper};

/// What a QNN delegate holds and needs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The compile spec: the chip, weight sharing, the spill-fill size and the other options.
    pub spec: Spec,
    /// What is around the context binary.
    pub wrapper: Wrapper,
    /// Whether it holds a DLC in place of a context binary: a graph that is prepared on the device,
    /// for whichever chip that has.
    pub is_dlc: bool,
    /// The size of the context binary or the DLC, without its wrapper.
    pub binary_bytes: u64,
    /// The compiler's build id, such as `v2.37.0.250724175447_124859`.
    pub sdk_build: Option<String>,
    /// The compiler's release, which is also the oldest that loads the binary.
    pub sdk_version: Option<SdkVersion>,
}

impl Description {
    /// The ExecuTorch releases that write this spec layout and this wrapper together.
    pub fn executorch_releases(&self) -> &'static str {
        match (self.spec.layout, self.wrapper) {
            (SpecLayout::GraphName, Wrapper::Bare) => "0.4",
            (SpecLayout::GraphName, Wrapper::FlatBuffer) => "0.5",
            (SpecLayout::GraphName, _) => "0.6",
            (SpecLayout::GraphNames, _) => "0.7 to 1.0",
            (SpecLayout::Current, Wrapper::ShortHeader) => "1.1",
            (SpecLayout::Current, Wrapper::PaddedHeader) => "1.2 and later",
            (SpecLayout::Current, _) => "1.1 and later",
        }
    }
}

/// Describes a delegate from its blob and its compile specs. Needs no SDK, and touches only a few
/// pages of the blob.
pub fn describe(blob: &[u8], specs: &[CompileSpec]) -> Result<Description> {
    let spec = find_spec(specs)?;
    let blob = Blob::open(blob, &spec)?;
    let build = blob.build_id();
    Ok(Description {
        spec,
        wrapper: blob.wrapper,
        is_dlc: blob.is_dlc(),
        binary_bytes: blob.binary.len() as u64,
        sdk_build: build.map(Into::into),
        sdk_version: build.and_then(SdkVersion::parse),
    })
}

pub(crate) fn find_spec(specs: &[CompileSpec]) -> Result<Spec> {
    let spec = specs.iter().find(|spec| spec.key == SPEC_KEY);
    Spec::parse(
        &spec
            .ok_or_else(|| Error::BadSpec(format!("the delegate has no `{SPEC_KEY}`")))?
            .value,
    )
}
