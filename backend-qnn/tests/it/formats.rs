//! Every generation of compile spec and blob wrapper. They are written here slot by slot, without
//! the crate's schema.

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset, field_index_to_field_offset};
use ptero_backend_qnn::{Error, Performance, SPEC_KEY, Soc, Spec, SpecLayout, Wrapper, describe};
use ptero_runtime::schema::CompileSpec;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub const LAYOUTS: [SpecLayout; 3] = [
    SpecLayout::GraphName,
    SpecLayout::GraphNames,
    SpecLayout::Current,
];
pub const WRAPPERS: [Wrapper; 4] = [
    Wrapper::Bare,
    Wrapper::FlatBuffer,
    Wrapper::ShortHeader,
    Wrapper::PaddedHeader,
];

const BUILD_ID: &str = "v2.37.0.250724175447_124859";

#[derive(Clone, Copy)]
enum Slot {
    Number(u32),
    Flag(bool),
    Child(WIPOffset<UnionWIPOffset>),
}
use Slot::{Child, Flag, Number};

fn table(builder: &mut FlatBufferBuilder, slots: &[Slot]) -> WIPOffset<UnionWIPOffset> {
    let start = builder.start_table();
    for (index, slot) in (0..).zip(slots) {
        let at = field_index_to_field_offset(index);
        match *slot {
            Number(number) => builder.push_slot(at, number, 0),
            Flag(flag) => builder.push_slot(at, flag, false),
            Child(child) => builder.push_slot_always(at, child),
        }
    }
    builder.end_table(start).as_union_value()
}

/// For SM8650 in power-saver mode, with a shared spill-fill buffer of 4096 bytes and shared buffers.
fn spec(layout: SpecLayout, log_level: u32, backend: u32, prepare_on_device: bool) -> Vec<u8> {
    let b = &mut FlatBufferBuilder::new();
    let text = |b: &mut FlatBufferBuilder, text| Child(b.create_string(text).as_union_value());
    let npu = table(b, &[Number(75), Number(8)]);
    let chip = table(b, &[Number(57), Child(npu)]);
    let mut htp = vec![Number(4096), Number(4), Number(0), Number(0)];
    if layout != SpecLayout::Current {
        htp.push(text(b, ""));
    }
    htp.extend([true, false, true, true, false].map(Flag));
    let htp = table(b, &htp);
    let backend = table(b, &[Number(backend), Child(htp)]);

    let mut root = vec![Child(chip), Child(backend)];
    let name = b.create_string("forward");
    match layout {
        SpecLayout::GraphName => root.push(Child(name.as_union_value())),
        SpecLayout::GraphNames => root.push(Child(b.create_vector(&[name]).as_union_value())),
        _ => {}
    }
    root.extend([
        text(b, ""),
        Number(log_level),
        Flag(prepare_on_device),
        Flag(false),
    ]);
    root.extend([Number(0), Flag(true), Flag(false), Flag(false)]);
    if layout != SpecLayout::GraphName {
        let list = b.create_vector::<u32>(&[]).as_union_value();
        root.extend([text(b, "saver_output"), Child(table(b, &[Child(list)]))]);
    }
    let root = table(b, &root);
    b.finish_minimal(root);
    b.finished_data().to_vec()
}

fn listed(value: Vec<u8>) -> Vec<CompileSpec> {
    vec![CompileSpec {
        key: SPEC_KEY.into(),
        value,
    }]
}

pub fn specs(layout: SpecLayout, log_level: u32) -> Vec<CompileSpec> {
    listed(spec(layout, log_level, 2, false))
}

/// The start of a context binary: its header, and metadata that ends with the build id.
fn binary() -> Vec<u8> {
    let len = (BUILD_ID.len() as u64).to_le_bytes();
    [
        &[0, 0, 0, 2, 0, 0, 0, 3][..],
        &[0; 8],
        &len,
        &[0; 16],
        BUILD_ID.as_bytes(),
    ]
    .concat()
}

fn header(len: usize, binary_bytes: u64) -> Vec<u8> {
    let mut header = [
        &[0xcd, 0xab, 0x78, 0x56][..],
        &[7; 8],
        &binary_bytes.to_le_bytes(),
    ]
    .concat();
    header.resize(len, 0);
    header
}

pub fn wrap(binary: &[u8], wrapper: Wrapper) -> Vec<u8> {
    match wrapper {
        Wrapper::ShortHeader => [&header(20, binary.len() as u64), binary].concat(),
        Wrapper::PaddedHeader => [&header(256, binary.len() as u64), binary].concat(),
        Wrapper::FlatBuffer => {
            let b = &mut FlatBufferBuilder::new();
            let slots = [
                b.create_string("signature").as_union_value(),
                b.create_vector(binary).as_union_value(),
            ];
            let root = table(b, &slots.map(Child));
            b.finish_minimal(root);
            b.finished_data().to_vec()
        }
        _ => binary.to_vec(),
    }
}

#[test]
fn each_layout_and_wrapper_is_recognized_whatever_the_other_is() {
    let mut expected = Spec::new(Soc::named("SM8650").unwrap());
    (expected.performance, expected.spill_fill_bytes) = (Performance::PowerSaver, 4096);
    (expected.multi_contexts, expected.shared_buffer) = (true, true);
    for layout in LAYOUTS {
        expected.layout = layout;
        for (wrapper, log_level) in WRAPPERS
            .into_iter()
            .flat_map(|it| (0..=5).map(move |n| (it, n)))
        {
            let found = describe(&wrap(&binary(), wrapper), &specs(layout, log_level)).unwrap();
            assert_eq!(
                (&found.spec, found.wrapper),
                (&expected, wrapper),
                "log level {log_level}"
            );
            assert_eq!(found.binary_bytes, binary().len() as u64);
            assert_eq!(found.sdk_build.as_deref(), Some(BUILD_ID));
        }
    }
}

#[test]
fn the_releases_follow_from_both() {
    let releases = |layout, wrapper| {
        describe(&wrap(&binary(), wrapper), &specs(layout, 1))
            .unwrap()
            .executorch_releases()
    };
    assert_eq!(releases(SpecLayout::GraphName, Wrapper::Bare), "0.4");
    assert_eq!(releases(SpecLayout::GraphName, Wrapper::FlatBuffer), "0.5");
    assert_eq!(releases(SpecLayout::GraphName, Wrapper::ShortHeader), "0.6");
}

#[test]
fn a_written_spec_reads_back() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    for (soc, (performance, _)) in Soc::all().iter().zip(Performance::ALL.iter().cycle()) {
        let mut spec = Spec::new(*soc);
        (spec.performance, spec.spill_fill_bytes) = (*performance, rng.random_range(0..1 << 31));
        [
            spec.fp16,
            spec.dlbc,
            spec.signed_process,
            spec.weight_sharing,
            spec.multi_contexts,
        ] = rng.random();
        [
            spec.shared_buffer,
            spec.prepare_on_device,
            spec.from_context_binary,
        ] = rng.random();
        assert_eq!(Spec::parse(&spec.to_bytes()).unwrap(), spec);
    }
}

#[test]
fn blobs_over_2_and_4_gib_have_their_true_size() {
    for (header_len, size) in [(20, 2_453_370_424_u64), (256, (4 << 30) + 12_345)] {
        // Untouched zeros take no memory.
        let mut blob = vec![0; header_len + size as usize];
        let start = [header(header_len, size), binary()].concat();
        blob[..start.len()].copy_from_slice(&start);
        let specs = specs(SpecLayout::GraphNames, 1);
        let found = describe(&blob, &specs).unwrap();
        assert_eq!(
            (found.binary_bytes, found.sdk_build.as_deref()),
            (size, Some(BUILD_ID))
        );

        let error = describe(&blob[..1 << 20], &specs).unwrap_err().to_string();
        assert!(
            error.contains(&format!("announces {size} bytes")),
            "{error}"
        );
    }
}

#[test]
fn what_cannot_run_is_named() {
    let refusal =
        |blob: &[u8], specs: &[CompileSpec]| describe(blob, specs).unwrap_err().to_string();
    let plain = specs(SpecLayout::Current, 1);
    for layout in LAYOUTS {
        assert!(refusal(&binary(), &listed(spec(layout, 1, 1, false))).contains("GPU"));
        let expected = match layout {
            SpecLayout::GraphName => "qcir",
            _ => "damaged",
        };
        assert!(refusal(b"a graph", &listed(spec(layout, 1, 2, true))).contains(expected));
    }
    assert!(refusal(b"PK\x03\x04....", &plain).contains("DLC is cut short"));
    assert!(refusal(&0x1234_abcd_u32.to_le_bytes(), &plain).contains("qcir"));
    assert!(refusal(b"<html>", &plain).contains("does not start like a context binary"));
    assert!(refusal(&binary(), &[]).contains(SPEC_KEY));
}

#[test]
fn a_truncated_blob_is_refused() {
    let specs = specs(SpecLayout::Current, 1);
    for wrapper in WRAPPERS {
        let blob = wrap(&binary(), wrapper);
        let end = memchr::memmem::find(&blob, BUILD_ID.as_bytes()).unwrap() + BUILD_ID.len();
        for len in 0..end {
            let result = describe(&blob[..len], &specs);
            assert!(
                matches!(result, Err(Error::BadBlob(_))),
                "{wrapper:?}, {len} bytes: {result:?}"
            );
        }
    }
}

#[test]
fn mutations_are_read_or_refused() {
    let rng = &mut ChaCha8Rng::seed_from_u64(2);
    let mut refused = 0;
    const ROUNDS: usize = 12_000;
    for round in 0..ROUNDS {
        let mut blob = wrap(&binary(), WRAPPERS[round % 4]);
        let mut specs = specs(LAYOUTS[round % 3], 4);
        let bytes = if rng.random() {
            &mut blob
        } else {
            &mut specs[0].value
        };
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..bytes.len());
            bytes[at] = [0, 4, 0x7f, 0xff, rng.random()][rng.random_range(0..5)];
        }
        if rng.random_bool(0.1) {
            bytes.truncate(rng.random_range(0..bytes.len()));
        }
        match describe(&blob, &specs) {
            Ok(found) => assert!(found.binary_bytes <= blob.len() as u64),
            Err(_) => refused += 1,
        }
    }
    assert!(
        (ROUNDS / 10..ROUNDS * 9 / 10).contains(&refused),
        "{refused}"
    );
}
