//! An archive of `torch.export`, which is imported.
//!
//! An input that starts like JSON is put into an archive as its program, so that no checksum is in
//! the way.

use std::io::{Cursor, Write};

use ptero_pt2::{Archive, Options, import};
use serde_json::{Map, Value, json};
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::accepted;

/// Whether the input holds a program that can be imported.
pub fn run(input: &[u8]) -> bool {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    match input {
        [b'{', ..] => file.write_all(&archive(input)).unwrap(),
        _ => file.write_all(input).unwrap(),
    }
    let imported = Archive::open(file.path()).and_then(|it| import(&it, &Options::default()));
    accepted(imported).is_some()
}

/// A convolution with a pool, as a program and as an archive.
pub fn seeds() -> Vec<Vec<u8>> {
    let program = program().to_string().into_bytes();
    vec![archive(&program), program]
}

fn meta(shape: &[usize]) -> Value {
    let sizes = Vec::from_iter(shape.iter().map(|size| json!({"as_int": size})));
    let stride = |axis: usize| json!({"as_int": shape[axis + 1..].iter().product::<usize>()});
    let strides = Vec::from_iter((0..shape.len()).map(stride));
    json!({"dtype": 7, "sizes": sizes, "strides": strides, "storage_offset": {"as_int": 0}})
}

fn program() -> Value {
    let tensor = |name: &str| json!({"as_tensor": {"name": name}});
    let ints = |values: &[i64]| json!({"as_ints": values});
    let steps = [
        (
            "conv2d",
            [1, 2, 4, 4],
            vec![("weight", tensor("w")), ("padding", ints(&[1, 1]))],
        ),
        (
            "max_pool2d",
            [1, 2, 2, 2],
            vec![("kernel_size", ints(&[2, 2]))],
        ),
        ("permute", [1, 2, 2, 2], vec![("dims", ints(&[0, 3, 1, 2]))]),
        (
            "slice",
            [1, 1, 2, 2],
            vec![
                ("dim", json!({"as_int": 1})),
                ("start", json!({"as_int": 1})),
            ],
        ),
        ("relu_", [1, 1, 2, 2], Vec::new()),
    ];
    let mut values = Map::from_iter([
        ("x".into(), meta(&[1, 1, 4, 4])),
        ("w".into(), meta(&[2, 1, 3, 3])),
    ]);
    let mut nodes = Vec::new();
    let mut last = "x";
    for (name, shape, arguments) in steps {
        let arguments = [("self", tensor(last))].into_iter().chain(arguments);
        let inputs = Vec::from_iter(arguments.map(|(name, arg)| json!({"name": name, "arg": arg})));
        let target = format!("torch.ops.aten.{name}.default");
        nodes.push(json!({"target": target, "inputs": inputs, "outputs": [tensor(name)]}));
        values.insert(name.into(), meta(&shape));
        last = name;
    }
    let weight = json!({"parameter": {"arg": {"name": "w"}, "parameter_name": "w"}});
    json!({
        "schema_version": {"major": 8},
        "graph_module": {
            "graph": {"inputs": [], "outputs": [tensor(last)], "nodes": nodes, "tensor_values": values},
            "signature": {
                "input_specs": [weight, {"user_input": {"arg": tensor("x")}}],
                "output_specs": [{"user_output": {}}],
            },
        },
    })
}

fn archive(program: &[u8]) -> Vec<u8> {
    let weight = json!({"path_name": "w", "use_pickle": false, "tensor_meta": meta(&[2, 1, 3, 3])});
    let weights = json!({"config": {"w": weight}}).to_string();
    let entries: [(&str, &[u8]); 6] = [
        ("archive_format", b"pt2"),
        ("archive_version", b"0"),
        ("models/model.json", program),
        ("data/weights/model_weights_config.json", weights.as_bytes()),
        ("data/weights/w", &[0x3c; 72]),
        (
            "data/constants/model_constants_config.json",
            br#"{"config": {}}"#,
        ),
    ];
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, bytes) in entries {
        zip.start_file(format!("m/{name}"), stored).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}
