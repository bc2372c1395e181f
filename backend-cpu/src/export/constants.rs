//! Packs constants into a file, one at a time, so that a model never has to fit in memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use ptero_exir::{Constant, Data, Element, Error, QuantizedWeight, WeightCodes, WeightFormat};
use ptero_runtime::schema::Payload;

use crate::net::{ALIGNMENT, Node};
use crate::simd::dot::PANEL;
use crate::weights::{Channel, Layout, Packing};

pub struct ConstantFile {
    path: PathBuf,
    file: BufWriter<File>,
    len: usize,
    offsets: HashMap<String, usize>,
}

fn write_failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io {
        action: "write",
        path: path.to_owned(),
        cause,
    }
}

impl ConstantFile {
    pub fn create(path: PathBuf) -> Result<Self, Error> {
        let file = File::create(&path).map_err(write_failed(&path))?;
        Ok(Self {
            path,
            file: BufWriter::with_capacity(1 << 20, file),
            len: 0,
            offsets: HashMap::new(),
        })
    }

    /// Writes the data of `node`, unless a constant of that name is there, and returns its offset.
    pub fn add(&mut self, name: &str, constant: &Constant, node: &Node) -> Result<usize, Error> {
        if let Some(&offset) = self.offsets.get(name) {
            return Ok(offset);
        }
        let (offset, file) = (self.len, &mut self.file);
        self.len += node.bytes().next_multiple_of(ALIGNMENT);
        let padding = &[0; ALIGNMENT][..self.len - offset - node.bytes()];
        let element = constant.ty().element;
        match constant.load()?.data() {
            Data::F32(values) => file.write_all(bytemuck::cast_slice(values)),
            Data::I32(values) => file.write_all(bytemuck::cast_slice(values)),
            Data::U8(codes) => file.write_all(codes),
            Data::U16(codes) => file.write_all(bytemuck::cast_slice(codes)),
            Data::Weight(weight) => write_weight(file, node.layout(), element, weight),
        }
        .and_then(|()| file.write_all(padding))
        .map_err(write_failed(&self.path))?;
        self.offsets.insert(name.to_owned(), offset);
        Ok(offset)
    }

    pub fn finish(mut self) -> Result<Payload, Error> {
        self.file.flush().map_err(write_failed(&self.path))?;
        Payload::from_file(&self.path).map_err(Error::external)
    }
}

fn write_weight(
    file: &mut impl Write,
    layout: Layout,
    element: Element,
    weight: &QuantizedWeight,
) -> io::Result<()> {
    let multipliers = &weight.block_multipliers;
    match (&weight.codes, element) {
        (WeightCodes::I8(codes), Element::Weight(WeightFormat::Lattice(lattice))) => {
            let padded = layout.depth + layout.depth / lattice.group();
            write_panels(
                file,
                layout,
                &lattice.split(codes, layout.depth, padded),
                weight,
            )
        }
        (WeightCodes::I8(codes), _)
            if layout.packing == Packing::Bytes && !multipliers.is_empty() =>
        {
            let blocks = codes
                .chunks(codes.len() / multipliers.len())
                .zip(multipliers);
            let products =
                blocks.flat_map(|(block, &m)| block.iter().map(move |&code| code * m as i8));
            write_panels(file, layout, &products.collect::<Vec<_>>(), weight)
        }
        (WeightCodes::I8(codes), _) => write_panels(file, layout, codes, weight),
        (WeightCodes::I16(codes), _) => write_panels(file, layout, codes, weight),
    }
}

fn write_panels<T: Copy + Default + Into<i32>>(
    file: &mut impl Write,
    layout: Layout,
    values: &[T],
    weight: &QuantizedWeight,
) -> io::Result<()> {
    let (inputs, blocks) = (
        values.len() / layout.channels,
        weight.block_multipliers.len() / layout.channels,
    );
    let mut channels = (0..layout.channels).map(|channel| Channel {
        values: &values[channel * inputs..][..inputs],
        multipliers: &weight.block_multipliers[channel * blocks..][..blocks],
        scale: weight.channel_scales[channel],
    });
    let mut panel = vec![0; layout.stride];
    (0..layout.panels()).try_for_each(|_| {
        layout.pack(channels.by_ref().take(PANEL), &mut panel);
        file.write_all(&panel)
    })
}
