//! Building and writing a program.

mod encode;
mod segments;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use ptero_files::PendingFile;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use self::segments::{SEGMENT_ALIGNMENT, Segments};
use crate::header::{self, Header};
use crate::validate::validate;
use crate::{DataId, Error, ExecutionPlan, Payload, Program, Value, checksum};

/// Collects methods and data, and streams them out as a `.pte` file.
///
/// The same contents always give the same bytes. Cloning copies no payload.
#[derive(Clone, Debug, Default)]
pub struct ProgramBuilder {
    methods: Vec<ExecutionPlan>,
    data: Vec<Payload>,
    named_data: BTreeMap<String, Payload>,
}

impl ProgramBuilder {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts from an existing program, whose [`DataId`]s stay valid here.
    pub fn from_program(program: &Program) -> Self {
        let named = |key: &str| Some((key.to_owned(), program.named_data(key)?.into()));
        Self {
            methods: program.methods().to_vec(),
            data: program
                .data_ids()
                .map(|id| program.data(id).into())
                .collect(),
            named_data: program.named_data_keys().filter_map(named).collect(),
        }
    }

    /// Adds a delegate's blob, a constant or an initial state. It is written once however many
    /// methods use the id, and not at all if none does.
    pub fn add_data(&mut self, payload: impl Into<Payload>) -> DataId {
        self.data.push(payload.into());
        DataId(self.data.len() - 1)
    }

    /// Adds a method, or replaces the one of the same name. It is checked when it is written.
    pub fn add_method(&mut self, method: ExecutionPlan) -> &mut Self {
        match self
            .methods
            .iter_mut()
            .find(|earlier| earlier.name == method.name)
        {
            Some(earlier) => *earlier = method,
            None => self.methods.push(method),
        }
        self
    }

    /// The method of this name, if one was added.
    pub fn method(&self, name: &str) -> Option<&ExecutionPlan> {
        self.methods.iter().find(|method| method.name == name)
    }

    /// Adds a method that returns these constants, or replaces the one of the same name.
    pub fn add_metadata<V: Into<Value>>(
        &mut self,
        name: impl Into<String>,
        outputs: impl IntoIterator<Item = V>,
    ) -> &mut Self {
        let mut method = ExecutionPlan::new(name);
        method.values = outputs.into_iter().map(Into::into).collect();
        method.outputs = (0..method.values.len()).collect();
        self.add_method(method)
    }

    /// Adds or replaces named data. It starts at a multiple of 128 bytes in the file.
    pub fn add_named_data(
        &mut self,
        key: impl Into<String>,
        payload: impl Into<Payload>,
    ) -> &mut Self {
        self.named_data.insert(key.into(), payload.into());
        self
    }

    /// The length that the file will have.
    pub fn file_len(&self) -> Result<u64, Error> {
        let (program, segments) = self.lay_out()?;
        Ok(padded(program.len() as u64) + segments.total_len())
    }

    /// Writes the program to memory.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes)?;
        Ok(bytes)
    }

    /// Streams the program out in one pass, and returns its length.
    pub fn write_to(&self, writer: impl Write) -> Result<u64, Error> {
        self.stream(writer, "the program")
    }

    /// Writes the program beside `path`, syncs it and renames it into place, and returns its
    /// length. On failure nothing is left behind, and an earlier file at `path` is untouched.
    /// A file that is replaced keeps its permissions.
    pub fn write_to_path(&self, path: impl AsRef<Path>) -> Result<u64, Error> {
        let path = path.as_ref();
        let target = path.display().to_string();
        let failed = |cause| Error::Write {
            target: target.clone(),
            cause,
        };
        let mut file = PendingFile::create(path).map_err(failed)?;
        let len = self.stream(&mut file, &target)?;
        file.commit().map_err(failed)?;
        Ok(len)
    }

    /// Returns the header and flatbuffer, and the segments that follow them.
    fn lay_out(&self) -> Result<(Vec<u8>, Segments), Error> {
        for method in &self.methods {
            validate(method, &|id| self.data.get(id.0).map(Payload::len))?;
        }
        let segments = Segments::new(self);
        let flatbuffer = encode::encode(&self.methods, &segments);
        let program_len = (flatbuffer.len() + header::LEN) as u64;
        let header = Header {
            program_len,
            segment_base: padded(program_len),
            segment_bytes: segments.total_len(),
        };
        Ok((header.insert_into(&flatbuffer), segments))
    }

    fn stream(&self, writer: impl Write, target: &str) -> Result<u64, Error> {
        let (program, segments) = self.lay_out()?;
        let failed = |cause: io::Error| Error::Write {
            target: target.into(),
            cause,
        };
        let mut writer = BufWriter::new(writer);
        let padding = |len: u64| &[0; SEGMENT_ALIGNMENT as usize][..(padded(len) - len) as usize];

        writer.write_all(&program).map_err(failed)?;
        writer
            .write_all(padding(program.len() as u64))
            .map_err(failed)?;
        let mut hashes = vec![xxh3_64(&program)];
        for payload in &segments.payloads {
            let mut hasher = Xxh3Default::new();
            payload.for_each_chunk(&mut |chunk| {
                hasher.update(chunk);
                writer.write_all(chunk).map_err(failed)
            })?;
            writer.write_all(padding(payload.len())).map_err(failed)?;
            hashes.push(hasher.digest());
        }
        writer
            .write_all(&checksum::encode(&hashes))
            .map_err(failed)?;
        writer.flush().map_err(failed)?;
        Ok(padded(program.len() as u64) + segments.total_len())
    }
}

/// A length with the padding that aligns the next segment.
fn padded(len: u64) -> u64 {
    len.next_multiple_of(SEGMENT_ALIGNMENT)
}
