//! The run loop, on every form of the static contract.

use ptero_runner_llama::{Decoder, Error, Manifest, MethodRoles, Role};
use ptero_runtime::Program;
use ptero_runtime::ScalarType::{F16, F32, I64, U8, U16};
use ptero_runtime::schema::{ProgramBuilder, Value};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::digest::{Digest, POISON, expected_logits};
use crate::support::layout::Layout;
use crate::support::{SMALL, assert_contains};

fn load(layout: Layout) -> (Decoder, Digest) {
    let backend = Digest::new(layout);
    (
        Decoder::load(&layout.program(), &[&backend]).unwrap(),
        backend,
    )
}

/// Feeds, rewinds and resets at random, and checks every logit.
fn exercise(layout: Layout, seed: u64) {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let (mut decoder, _) = load(layout);
    assert_eq!(decoder.context_len(), layout.context);
    let mut tokens = Vec::new();
    for _ in 0..12 {
        if tokens.len() == layout.context || rng.random_bool(0.2) {
            tokens.truncate(rng.random_range(0..tokens.len().max(1)));
            decoder.rewind(tokens.len());
        }
        let (start, room) = (tokens.len(), layout.context - tokens.len());
        let count = [1, rng.random_range(1..=room), room][rng.random_range(0..3)];
        tokens.extend((0..count).map(|_| rng.random_range(0..POISON)));
        let expected = expected_logits(&layout, &tokens);
        decoder.set_decode_only(rng.random_bool(0.1));
        if rng.random() {
            let logits = decoder.feed(&tokens[start..]).unwrap().to_vec();
            assert_eq!(Some(&logits), expected.last(), "{layout:?}");
        } else {
            let mut all = Vec::new();
            let fed = decoder.feed_each(&tokens[start..], |index, logits| {
                all.insert(index, logits.to_vec())
            });
            fed.unwrap();
            assert_eq!(all, expected[start..], "{layout:?}");
        }
        assert_eq!(decoder.tokens(), tokens);
    }
}

#[test]
fn each_trait_of_the_contract_is_read_apart_from_the_others() {
    for bits in 0..32 {
        let [per_head, wide, flat_mask, declares_f32, old_name] =
            [0, 1, 2, 3, 4].map(|bit| bits >> bit & 1 == 1);
        let layout = Layout {
            per_head,
            cache: if wide { U16 } else { U8 },
            mask_rank: if flat_mask { 3 } else { 4 },
            declares_f32,
            decode: Some(if old_name { "forward" } else { "kv_forward" }),
            ..SMALL
        };
        exercise(layout, bits);
    }
}

#[test]
fn every_mode_and_type_gives_the_logits_of_the_whole_sequence() {
    let layouts = [
        Layout {
            prefill: None,
            ..SMALL
        },
        Layout {
            decode: None,
            ..SMALL
        },
        Layout {
            prefill: Some(SMALL.context),
            ..SMALL
        },
        Layout {
            prefill: Some(SMALL.context),
            decode: None,
            ..SMALL
        },
        Layout {
            prefill: Some(SMALL.context - 1),
            ..SMALL
        },
        Layout {
            window: Some(5),
            ..SMALL
        },
        Layout {
            tokens: I64,
            ..SMALL
        },
        Layout {
            activations: U8,
            ..SMALL
        },
        Layout {
            activations: F16,
            cache: F16,
            ..SMALL
        },
        Layout {
            activations: F32,
            cache: F32,
            ..SMALL
        },
    ];
    for layout in layouts {
        (0..3).for_each(|seed| exercise(layout, seed));
    }
}

const LADDER: Layout = Layout {
    others: &[(8, 1), (8, 6), (13, 1), (13, 3), (20, 3)],
    ..SMALL
};

#[test]
fn several_lengths_give_the_logits_of_one() {
    for window in [None, Some(5)] {
        (0..10).for_each(|seed| exercise(Layout { window, ..LADDER }, seed));
    }
}

#[test]
fn each_call_takes_the_shortest_length_and_the_narrowest_method_that_fit() {
    let (mut decoder, backend) = load(LADDER);
    for count in [6, 1, 1, 1, 3, 3, 1] {
        decoder.feed(&vec![1; count]).unwrap();
    }
    let widths = backend.take_calls().into_iter().map(|call| call.0);
    let calls: Vec<_> = backend
        .contexts
        .lock()
        .unwrap()
        .drain(..)
        .zip(widths)
        .collect();
    assert_eq!(
        calls,
        [(8, 6), (8, 1), (8, 1), (13, 1), (13, 3), (20, 3), (20, 1)]
    );
}

#[test]
fn stated_roles_are_held_against_the_tensors() {
    let program = LADDER.program();
    let load_with = |change: fn(&mut MethodRoles)| {
        let mut manifest = Manifest::of(&program).unwrap().unwrap();
        change(&mut manifest.methods[0]);
        let mut builder = ProgramBuilder::from_program(&program);
        builder.add_named_data(Manifest::KEY, manifest.to_bytes());
        let changed = Program::from_bytes(builder.to_vec().unwrap()).unwrap();
        Decoder::load(&changed, &[&Digest::new(LADDER)])
    };
    let wrong: [fn(&mut MethodRoles); 5] = [
        |it| it.name = "absent".into(),
        |it| it.inputs.swap(0, 1),
        |it| it.inputs[3] = it.inputs[4],
        |it| it.inputs[1] = Role::Mask { window: Some(0) },
        |it| it.outputs.truncate(2),
    ];
    for change in wrong {
        assert!(matches!(load_with(change), Err(Error::Contract { .. })));
    }
    let mut without = load_with(|it| it.inputs[2] = Role::Unknown).unwrap();
    let logits = without.feed(&[1]).unwrap().to_vec();
    assert_eq!(logits, expected_logits(&LADDER, &[1])[0]);
}

#[test]
fn roles_are_not_guessed_when_the_manifest_cannot_be_read() {
    let mut builder = ProgramBuilder::from_program(&SMALL.program());
    builder.add_named_data(Manifest::KEY, br#"{"format_version": 99}"#.to_vec());
    let program = Program::from_bytes(builder.to_vec().unwrap()).unwrap();
    let loaded = Decoder::load(&program, &[&Digest::new(SMALL)]);
    assert!(matches!(loaded, Err(Error::Manifest(_))));
}

#[test]
fn a_prompt_asks_for_one_row_of_logits() {
    let (mut decoder, backend) = load(SMALL);
    decoder.feed(&[1; 15]).unwrap();
    assert_eq!(
        backend.take_calls(),
        [(6, 6, 0..0), (6, 6, 0..0), (6, 3, 2..3)]
    );
    // The prefill method's cache has 14 slots, so the rest goes through decode steps.
    decoder.feed(&[1; 2]).unwrap();
    assert_eq!(backend.take_calls(), [(1, 1, 0..0), (1, 1, 0..1)]);
}

#[test]
fn a_failure_leaves_the_cache_usable() {
    let (mut decoder, backend) = load(SMALL);
    decoder.feed(&[1, 2, 3]).unwrap();
    backend.take_calls();
    assert!(matches!(decoder.feed(&[]), Err(Error::EmptyPrompt)));
    assert!(matches!(
        decoder.feed(&[1, 8]),
        Err(Error::UnknownToken { id: 8, vocab: 8 })
    ));
    assert!(matches!(
        decoder.feed(&[1; 18]),
        Err(Error::ContextExceeded {
            tokens: 21,
            context: 20
        })
    ));
    assert_eq!(backend.take_calls(), []);
    let error = decoder.feed(&[4, POISON]).unwrap_err().to_string();
    assert_contains(&error, &["prefill_forward", "the token is poisoned"]);

    let logits = decoder.feed(&[4]).unwrap().to_vec();
    assert_eq!(logits, expected_logits(&SMALL, &[1, 2, 3, 4])[3]);
}

#[test]
fn a_signature_with_any_size_changed_is_refused() {
    let program = SMALL.program();
    for plan in program.methods().iter().filter(|plan| !plan.is_metadata()) {
        for &index in plan.inputs.iter().chain(&plan.outputs) {
            let rank = plan.tensor(index).unwrap().shape.len();
            for (axis, size) in (0..rank).flat_map(|axis| [0, 5, 1 << 30].map(|size| (axis, size)))
            {
                let mut plan = plan.clone();
                let Value::Tensor(tensor) = &mut plan.values[index] else {
                    unreachable!()
                };
                tensor.shape[axis] = size;
                let bytes = ProgramBuilder::from_program(&program)
                    .add_method(plan)
                    .to_vec();
                let changed = Program::from_bytes(bytes.unwrap()).unwrap();
                let loaded = Decoder::load(&changed, &[&Digest::new(SMALL)]);
                assert!(
                    matches!(loaded, Err(Error::Contract { .. })),
                    "value {index}, axis {axis}, size {size}"
                );
            }
        }
    }
}
