//! A checkpoint: torch's pickle, the zip archive around it, or a safetensors file.
//!
//! An input that starts like a pickle is put into an archive, so that no checksum is in the way.

use std::fs;
use std::io::{Cursor, Write};

use ptero_checkpoint::{ModelSource, SourceOptions};
use serde_json::{Map, json};
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::accepted;

const PARAMS: &str = r#"{"dim": 2, "hidden_dim": 2, "n_heads": 1, "n_layers": 1, "vocab_size": 2, "norm_eps": 1e-5}"#;
const NORMS: [&str; 3] = ["norm", "layers.0.attention_norm", "layers.0.ffn_norm"];
const MATRICES: [&str; 8] = [
    "tok_embeddings",
    "layers.0.attention.wq",
    "layers.0.attention.wk",
    "layers.0.attention.wv",
    "layers.0.attention.wo",
    "layers.0.feed_forward.w1",
    "layers.0.feed_forward.w2",
    "layers.0.feed_forward.w3",
];

/// Whether the input holds the weights of a tiny model.
pub fn run(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("consolidated.00.pth");
    fs::write(folder.path().join("params.json"), PARAMS).unwrap();
    match input {
        [0x80, ..] => fs::write(&file, archive(input)).unwrap(),
        _ => fs::write(&file, input).unwrap(),
    }
    let source = ModelSource::resolve(&file, &SourceOptions::default(), &|_, _, _| {});
    let Some(store) = accepted(source.and_then(|source| source.open(&|_, _, _| {}))) else {
        return false;
    };
    let weights: [(_, &[usize]); 4] = [
        ("model.embed_tokens.weight", &[2, 2]),
        ("model.norm.weight", &[2]),
        ("model.layers.0.self_attn.k_proj.weight", &[2, 2]),
        ("model.layers.0.mlp.down_proj.weight", &[2, 2]),
    ];
    let is_read = |(name, shape)| {
        accepted(store.get(name, shape)).is_some_and(|it| accepted(it.load()).is_some())
    };
    accepted(store.fingerprint()).is_some() && weights.into_iter().all(is_read)
}

/// The model as a pickle, as an archive and as safetensors.
pub fn seeds() -> Vec<Vec<u8>> {
    vec![pickle(), archive(&pickle()), safetensors()]
}

fn tensors() -> impl Iterator<Item = (String, &'static [u8])> {
    let shaped = |shape: &'static [u8]| move |name| (format!("{name}.weight"), shape);
    (NORMS.map(shaped(&[2])).into_iter()).chain(MATRICES.map(shaped(&[2, 2])))
}

fn archive(pickle: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, bytes) in [("m/data.pkl", pickle), ("m/data/0", &[0x3c; 16])] {
        zip.start_file(name, stored).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn pickle() -> Vec<u8> {
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let tuple = |items: &[u8]| {
        let items = items.iter().flat_map(|&item| [b'K', item]);
        [b'('].into_iter().chain(items).chain([b't']).collect()
    };
    // Memo 0 is the function, 1 the storage and 2 the class of the hooks.
    let mut pickle = [
        &b"\x80\x04ctorch._utils\n_rebuild_tensor_v2\nq\x00("[..],
        &text("storage"),
        b"ctorch\nFloatStorage\n",
        &text("0"),
        &text("cpu"),
        b"K\x04tQq\x01ccollections\nOrderedDict\nq\x02)R(",
    ]
    .concat();
    for (name, shape) in tensors() {
        let strides = tuple(&[2, 1][2 - shape.len()..]);
        let (start, end) = (b"h\x00(h\x01K\x00".into(), b"\x89h\x02)RtR".into());
        pickle.extend([text(&name), start, tuple(shape), strides, end].concat());
    }
    [pickle, b"u.".into()].concat()
}

fn safetensors() -> Vec<u8> {
    let mut end = 0;
    let entry = |(name, shape): (String, &[u8])| {
        let start = end;
        end += 2 << shape.len();
        let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
        (name, entry)
    };
    let header = json!(tensors().map(entry).collect::<Map<_, _>>()).to_string();
    let len = (header.len() as u64).to_le_bytes();
    [&len[..], header.as_bytes(), &vec![0x3c; end]].concat()
}
