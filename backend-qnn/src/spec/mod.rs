//! The compile spec: the options that travel with a QNN delegate.

#[rustfmt::skip]
#[allow(warnings, missing_docs, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "compile_spec_generated.rs"]
mod wire;

use flatbuffers::{Follow, Verifiable, VerifierOptions};

use crate::{Arch, Error, Performance, Result, Soc};

/// The key of the compile spec among a delegate's specs.
pub const SPEC_KEY: &str = "qnn_compile_spec";
/// The key of a graph's name, for a method that runs the graph of another.
pub(crate) const GRAPH_KEY: &str = "ptero_graph";

const HTP_BACKEND: u32 = 2;

/// ExecuTorch has moved the spec's fields twice, without a version number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpecLayout {
    /// ExecuTorch 0.4 to 0.6: with one graph name.
    GraphName,
    /// ExecuTorch 0.7 to 1.0: with a list of graph names.
    GraphNames,
    /// ExecuTorch 1.1 and later: with no graph name.
    Current,
}

/// The contents of a compile spec.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Spec {
    /// The layout that it was read from.
    pub layout: SpecLayout,
    /// The chip that the binary was compiled for.
    pub soc: Soc,
    /// The clocks that the exporter asks for.
    pub performance: Performance,
    /// Whether float operators run in 16 bits.
    pub fp16: bool,
    /// Whether the NPU is to be opened in a signed process domain.
    pub signed_process: bool,
    /// Whether bandwidth compression was on.
    pub dlbc: bool,
    /// Whether the binary's graphs share their weights.
    pub weight_sharing: bool,
    /// Whether the file's contexts share one spill-fill buffer.
    pub multi_contexts: bool,
    /// The size of that buffer.
    pub spill_fill_bytes: u64,
    /// Whether ExecuTorch's runtime may use buffers shared with the NPU.
    pub shared_buffer: bool,
    /// Whether the blob is a graph to be compiled on the device.
    pub prepare_on_device: bool,
    /// Whether the binary came from another tool, and so lacks ExecuTorch's tensor names.
    pub from_context_binary: bool,
    /// Whether the graphs need custom operator packages.
    pub operator_packages: bool,
}

/// Reads either table of options: their accessors have the same names.
macro_rules! read_options {
    ($options:expr, $layout:expr) => {{
        let options = $options;
        let missing = |what| Error::BadSpec(format!("it names no {what}"));
        let backend = options.backend().ok_or_else(|| missing("backend"))?;
        if backend.kind() != HTP_BACKEND {
            return Err(Error::UnsupportedFile(
                "a QNN backend other than the NPU (GPU, DSP or LPAI)",
            ));
        }
        let htp = backend.htp().ok_or_else(|| missing("HTP options"))?;
        let chip = options.chip().ok_or_else(|| missing("chip"))?;
        let npu = chip.htp().ok_or_else(|| missing("NPU"))?;
        Spec {
            layout: $layout,
            soc: Soc::reported(chip.id(), Arch(npu.arch()), npu.vtcm_mb()),
            performance: Performance::ALL
                .get(htp.performance() as usize)
                .map_or_else(Default::default, |mode| mode.0),
            fp16: htp.precision() == 1,
            signed_process: htp.process_domain() == 1,
            dlbc: htp.dlbc(),
            weight_sharing: htp.weight_sharing(),
            multi_contexts: htp.multi_contexts(),
            spill_fill_bytes: htp.spill_fill_bytes().into(),
            shared_buffer: options.shared_buffer(),
            prepare_on_device: options.prepare_on_device(),
            from_context_binary: options.from_context_binary(),
            operator_packages: options
                .packages()
                .and_then(|all| all.list())
                .is_some_and(|list| !list.is_empty()),
        }
    }};
}

impl Spec {
    /// Verifies and reads a spec in any layout.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let probe = verified::<wire::Probe>(bytes)?;
        let has = |slot| probe._tab.vtable().get(slot) != 0;
        // Slot 3 holds a log level of 0 to 5 today, and once held an offset. Only 4 can be either,
        // and then the current layout gives itself away by its list of packages.
        let is_current = match probe.slot_3() {
            4 => {
                has(wire::Options::VT_PACKAGES) && !has(wire::OldOptions::VT_PACKAGES)
                    || verified::<wire::OldOptions>(bytes).is_err()
            }
            level => level <= 5,
        };
        Ok(if is_current {
            read_options!(verified::<wire::Options>(bytes)?, SpecLayout::Current)
        } else if has(wire::OldOptions::VT_PACKAGES) {
            read_options!(verified::<wire::OldOptions>(bytes)?, SpecLayout::GraphNames)
        } else {
            read_options!(verified::<wire::OldOptions>(bytes)?, SpecLayout::GraphName)
        })
    }

    /// The options of a plain quantized binary for `soc`.
    pub fn new(soc: Soc) -> Self {
        Self {
            layout: SpecLayout::Current,
            soc,
            performance: Performance::Burst,
            fp16: false,
            signed_process: false,
            dlbc: false,
            weight_sharing: false,
            multi_contexts: false,
            spill_fill_bytes: 0,
            shared_buffer: false,
            prepare_on_device: false,
            from_context_binary: false,
            operator_packages: false,
        }
    }

    /// The spec in the current layout, with no operator packages.
    pub fn to_bytes(&self) -> Vec<u8> {
        const LOG_ERRORS: u32 = 1;
        let builder = &mut flatbuffers::FlatBufferBuilder::new();
        let npu = wire::Htp::create(
            builder,
            &wire::HtpArgs {
                arch: self.soc.arch.0,
                vtcm_mb: self.soc.vtcm_mb,
            },
        );
        let chip = wire::Chip::create(
            builder,
            &wire::ChipArgs {
                id: self.soc.id,
                htp: Some(npu),
            },
        );
        // ExecuTorch reads the size as an i32. Without one, each context gets a buffer of its own.
        let spill_fill_bytes = i32::try_from(self.spill_fill_bytes).map_or(0, i32::cast_unsigned);
        let htp = wire::HtpOptionsArgs {
            spill_fill_bytes,
            performance: self.performance as u32,
            precision: self.fp16.into(),
            process_domain: self.signed_process.into(),
            short_convolutions_on_hmx: true,
            dlbc: self.dlbc,
            fold_relu: true,
            multi_contexts: self.multi_contexts,
            weight_sharing: self.weight_sharing,
        };
        let htp = wire::HtpOptions::create(builder, &htp);
        let backend = wire::Backend::create(
            builder,
            &wire::BackendArgs {
                kind: HTP_BACKEND,
                htp: Some(htp),
            },
        );
        // ExecuTorch dereferences the strings and the list without looking, so they must be there.
        let empty = builder.create_string("");
        let list = builder.create_vector::<flatbuffers::WIPOffset<wire::Package>>(&[]);
        let packages = wire::Packages::create(builder, &wire::PackagesArgs { list: Some(list) });
        let options = wire::OptionsArgs {
            chip: Some(chip),
            backend: Some(backend),
            library_path: Some(empty),
            log_level: LOG_ERRORS,
            prepare_on_device: self.prepare_on_device,
            shared_buffer: self.shared_buffer,
            from_context_binary: self.from_context_binary,
            saver_folder: Some(empty),
            packages: Some(packages),
        };
        let options = wire::Options::create(builder, &options);
        builder.finish_minimal(options);
        builder.finished_data().to_vec()
    }
}

fn verified<'a, T: Follow<'a> + Verifiable + 'a>(bytes: &'a [u8]) -> Result<T::Inner> {
    let limits = VerifierOptions {
        max_tables: 1000,
        ..Default::default()
    };
    flatbuffers::root_with_opts::<T>(&limits, bytes).map_err(|error| {
        Error::BadSpec(
            error
                .to_string()
                .lines()
                .next()
                .unwrap_or_default()
                .trim_end_matches('.')
                .into(),
        )
    })
}
