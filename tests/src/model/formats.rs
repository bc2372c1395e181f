//! Writes weights as safetensors and as `torch.save` does.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::{Weight, Weights};

/// The type in which a file holds its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// 32 bits.
    F32,
    /// IEEE's 16 bits.
    F16,
    /// The high half of an `f32`.
    Bf16,
}

impl Dtype {
    /// The nearest value of this type.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).into(),
            Self::Bf16 => bf16::from_f32(value).into(),
        }
    }

    fn bytes(self, weight: &Weight) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &value in &weight.values {
            match self {
                Self::F32 => bytes.extend_from_slice(&value.to_le_bytes()),
                Self::F16 => bytes.extend_from_slice(&f16::from_f32(value).to_le_bytes()),
                Self::Bf16 => bytes.extend_from_slice(&bf16::from_f32(value).to_le_bytes()),
            }
        }
        bytes
    }
}

/// Writes a safetensors file.
pub fn write_safetensors(path: &Path, weights: &Weights, dtype: Dtype) {
    let stored = match dtype {
        Dtype::F32 => safetensors::Dtype::F32,
        Dtype::F16 => safetensors::Dtype::F16,
        Dtype::Bf16 => safetensors::Dtype::BF16,
    };
    let bytes: Vec<_> = weights.values().map(|it| dtype.bytes(it)).collect();
    let views = weights.iter().zip(&bytes).map(|((name, weight), bytes)| {
        (
            name,
            TensorView::new(stored, weight.shape.clone(), bytes).unwrap(),
        )
    });
    let metadata = [("format".into(), "pt".into())].into();
    safetensors::serialize_to_file(views, Some(metadata), path).unwrap();
}

/// Writes a PyTorch checkpoint, with zip64 fields as a large one has them.
pub fn write_torch(path: &Path, weights: &Weights, dtype: Dtype) {
    let mut zip = ZipWriter::new(BufWriter::new(File::create(path).unwrap()));
    let mut add = |name: &str, bytes: &[u8]| {
        let options = SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored)
            .large_file(true);
        zip.start_file(format!("archive/{name}"), options).unwrap();
        zip.write_all(bytes).unwrap();
    };
    add("data.pkl", &pickle(weights, dtype));
    add("byteorder", b"little");
    for (key, weight) in weights.values().enumerate() {
        add(&format!("data/{key}"), &dtype.bytes(weight));
    }
    add("version", b"3\n");
    zip.finish().unwrap().flush().unwrap();
}

/// `{name: _rebuild_tensor_v2(storage, 0, shape, strides, False, OrderedDict())}` in protocol 2.
fn pickle(weights: &Weights, dtype: Dtype) -> Vec<u8> {
    let int = |value: usize| [&b"J"[..], &(value as u32).to_le_bytes()].concat();
    let text = |it: &str| [&b"X"[..], &(it.len() as u32).to_le_bytes(), it.as_bytes()].concat();
    let tuple = |items: &[Vec<u8>]| [&b"("[..], &items.concat(), b"t"].concat();
    let sizes = |sizes: &[usize]| tuple(&sizes.iter().copied().map(int).collect::<Vec<_>>());
    let class = match dtype {
        Dtype::F32 => "ctorch\nFloatStorage\n",
        Dtype::F16 => "ctorch\nHalfStorage\n",
        Dtype::Bf16 => "ctorch\nBFloat16Storage\n",
    };
    let mut bytes = b"\x80\x02}(".to_vec();
    for (key, (name, Weight { shape, values })) in weights.iter().enumerate() {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
        let storage = tuple(&[
            text("storage"),
            class.into(),
            text(&key.to_string()),
            text("cpu"),
            int(values.len()),
        ]);
        bytes.extend(text(name));
        bytes.extend(b"ctorch._utils\n_rebuild_tensor_v2\n");
        bytes.extend(tuple(&[
            [storage, b"Q".into()].concat(),
            int(0),
            sizes(shape),
            sizes(&strides.collect::<Vec<_>>()),
            b"\x89ccollections\nOrderedDict\n)R".into(),
        ]));
        bytes.push(b'R');
    }
    bytes.extend(b"u.");
    bytes
}
