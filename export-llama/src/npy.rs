//! NumPy's file format, for arrays of `f32`.

/// What comes before the values: version 1.0, padded so that they start at byte 128.
pub(crate) fn header(shape: &[usize]) -> Vec<u8> {
    let sizes: Vec<String> = shape.iter().map(usize::to_string).collect();
    let sizes = sizes.join(", ") + if shape.len() == 1 { "," } else { "" };
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({sizes}), }}");
    [
        b"\x93NUMPY\x01\x00\x76\x00",
        format!("{fields:117}\n").as_bytes(),
    ]
    .concat()
}
