//! What a compilation leaves behind, and how shards are joined into one program.

use std::path::PathBuf;

use ptero_exir::{DelegateMethod, Preprocessed};
use ptero_runtime::schema::{CompileSpec, Payload};
use serde::{Deserialize, Serialize};

use crate::spec::GRAPH_KEY;
use crate::{BACKEND_ID, Result, SPEC_KEY, SdkVersion, Soc, Spec};

/// One compiled shard. It can be serialized, to come back from a child process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compiled {
    /// The file with the delegate's blob.
    pub blob: PathBuf,
    /// Its size.
    pub blob_bytes: u64,
    /// The chip that it is for.
    pub soc: Soc,
    /// The compiler's release, which is also the oldest that loads the binary.
    pub sdk_version: Option<SdkVersion>,
    /// Whether it computes in floats.
    pub fp16: bool,
    /// Whether its graphs share their weights, which the emulator refuses.
    pub weight_sharing: bool,
    /// The scratch memory that it needs on the device.
    pub spill_fill_bytes: u64,
    /// One entry for each graph, in the order in which they were given.
    pub methods: Vec<CompiledMethod>,
}

/// One graph of a compiled shard. The byte counts are the compiler's, for one call; they are `None`
/// if it does not report them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompiledMethod {
    /// The method's name, which as a rule is the graph's.
    pub name: String,
    /// The other method whose graph this one runs, as it has none of its own in the binary. Only
    /// ptero's runtime follows this.
    #[serde(default)]
    pub same_as: Option<String>,
    /// The binary's output `i` is the graph's output `output_order[i]`.
    pub output_order: Vec<usize>,
    /// Read from main memory, `fill_bytes` included.
    pub ddr_read_bytes: Option<u64>,
    /// Written to main memory, `spill_bytes` included.
    pub ddr_write_bytes: Option<u64>,
    /// Moved out of on-chip memory for lack of room.
    pub spill_bytes: Option<u64>,
    /// Moved back.
    pub fill_bytes: Option<u64>,
}

/// Gives the shards of one program their compile specs, ready to be emitted. Several shards share
/// one spill-fill buffer, of the largest size that any of them needs. Needs no SDK.
pub fn link(shards: &[Compiled]) -> Result<Vec<Preprocessed>> {
    let largest = shards
        .iter()
        .map(|shard| shard.spill_fill_bytes)
        .max()
        .unwrap_or(0);
    let preprocessed = |shard: &Compiled| {
        let spec = Spec {
            fp16: shard.fp16,
            weight_sharing: shard.weight_sharing,
            multi_contexts: shards.len() > 1,
            spill_fill_bytes: largest,
            // Without it, ExecuTorch's runners copy the whole cache to the NPU for each token.
            shared_buffer: true,
            ..Spec::new(shard.soc)
        };
        let specs = [CompileSpec {
            key: SPEC_KEY.into(),
            value: spec.to_bytes(),
        }];
        let methods = shard.methods.iter().map(|method| {
            let graph = method.same_as.iter().map(|name| graph_spec(name));
            let specs = specs.iter().cloned().chain(graph).collect();
            DelegateMethod::new(specs, method.output_order.clone())
        });
        let blob = Payload::from_file(&shard.blob).map_err(ptero_exir::Error::external)?;
        Ok(Preprocessed::new(BACKEND_ID, blob, methods.collect()))
    };
    shards.iter().map(preprocessed).collect()
}

/// Serializes a type as the text that `$parse` reads.
/// Makes a delegate run the graph of the method `owner`. Only ptero's runner follows it.
pub fn graph_spec(owner: &str) -> CompileSpec {
    CompileSpec {
        key: GRAPH_KEY.into(),
        value: owner.into(),
    }
}

macro_rules! serde_as_text {
    ($type:ty, $parse:expr) => {
        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    };
}

serde_as_text!(Soc, Soc::named);
serde_as_text!(SdkVersion, |text| SdkVersion::parse(text)
    .ok_or("no SDK version"));
