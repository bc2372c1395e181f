//! Tensors as NumPy's `.npy` files. The crates for them all build C, which the runner must not.

use ptero_runtime::ScalarType::{self, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use ptero_runtime::schema::limits::MAX_RANK;
use ptero_runtime::{OwnedTensor, TensorInfo};
use serde::Deserialize;

pub use crate::module::reals;

/// The first bytes of each file.
pub const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER_BYTES: usize = 4096;
const NOT_PLAIN: &str = "it holds no plain array; save floats, integers or booleans";

#[rustfmt::skip]
const TYPES: [(&str, ScalarType); 12] = [
    ("f2", F16), ("f4", F32), ("f8", F64), ("b1", Bool),
    ("i1", I8), ("i2", I16), ("i4", I32), ("i8", I64),
    ("u1", U8), ("u2", U16), ("u4", U32), ("u8", U64),
];

#[derive(Deserialize)]
struct Header {
    /// The byte order and the type, such as `<f4`.
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// The header is a dictionary in Python's notation, which for a plain array is nearly JSON.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut text = str::from_utf8(bytes).ok()?.to_owned();
        text.retain(|it| !it.is_whitespace());
        let marks = [
            ("'", "\""),
            (",)", ")"),
            (",}", "}"),
            ("(", "["),
            (")", "]"),
        ];
        for (python, json) in marks
            .into_iter()
            .chain([("True", "true"), ("False", "false")])
        {
            text = text.replace(python, json);
        }
        serde_json::from_str(&text).ok()
    }
}

/// Reads a file's bytes, or says what is wrong with them.
pub fn parse(file: &[u8]) -> Result<OwnedTensor, String> {
    let (len, rest) = match file.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([_, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        None if file.starts_with(b"PK") => {
            return Err(
                "it is an archive, such as a .npz file; save each array with `numpy.save`".into(),
            );
        }
        _ => return Err("it is no .npy file; save the array with `numpy.save`".into()),
    };
    let (header, data) = rest
        .split_at_checked(len as usize)
        .ok_or("it is cut short; save it again")?;
    let header = (header.len() <= MAX_HEADER_BYTES).then(|| Header::parse(header));
    let header = header
        .flatten()
        .filter(|it| it.shape.len() <= MAX_RANK)
        .ok_or(NOT_PLAIN)?;
    let name = header.descr.trim_start_matches(['<', '>', '|', '=']);
    let &(_, scalar_type) = TYPES
        .iter()
        .find(|(known, _)| *known == name)
        .ok_or(NOT_PLAIN)?;
    let info = TensorInfo::new(scalar_type, header.shape);
    if info.byte_len() != data.len() {
        return Err(format!(
            "its {} bytes are not those of {info}; save it again",
            data.len()
        ));
    }
    let mut bytes = match header.fortran_order {
        true => row_major(&info, data),
        false => data.to_vec(),
    };
    if header.descr.starts_with('>') {
        bytes
            .chunks_exact_mut(scalar_type.size())
            .for_each(<[u8]>::reverse);
    }
    OwnedTensor::from_bytes(info, &bytes).map_err(|error| error.to_string())
}

/// Reorders elements whose first index changes fastest.
fn row_major(info: &TensorInfo, data: &[u8]) -> Vec<u8> {
    let size = info.scalar_type.size();
    let elements = (0..data.len() / size).flat_map(|mut index| {
        let mut source = 0;
        for &extent in info.shape.iter().rev() {
            source = source * extent + index % extent;
            index /= extent;
        }
        &data[source * size..][..size]
    });
    elements.copied().collect()
}

/// `None` if NumPy lacks the tensor's type.
pub fn encode(tensor: &OwnedTensor) -> Option<Vec<u8>> {
    const ALIGNMENT: usize = 64;
    let TensorInfo {
        scalar_type, shape, ..
    } = tensor.info();
    let (name, _) = TYPES.iter().find(|(_, known)| known == scalar_type)?;
    let order = if scalar_type.size() == 1 { '|' } else { '<' };
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let header =
        format!("{{'descr': '{order}{name}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let start = MAGIC.len() + 4;
    let len = (start + header.len() + 1).next_multiple_of(ALIGNMENT) - start;
    let header = format!("{header:0$}\n", len - 1);
    Some(
        [
            MAGIC,
            &[1, 0],
            &(len as u16).to_le_bytes(),
            header.as_bytes(),
            tensor.bytes(),
        ]
        .concat(),
    )
}
