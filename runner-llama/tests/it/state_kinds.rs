//! State that cannot be cut, and cached prefixes, at the level of ids and logits.

use std::sync::atomic::Ordering::Relaxed;

use ptero_runner_llama::{Decoder, Error, MethodRoles, Role, ShortRope};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::hybrid::{Controls, Hybrid, VOCAB};

const LADDER: Hybrid = Hybrid {
    has_full: true,
    window: Some(7),
    has_fixed: true,
    short_rope: None,
    methods: &[
        ("kv_forward", 90, 1),
        ("prefill_forward", 90, 11),
        ("draft", 90, 4),
        ("short_decode", 20, 1),
        ("short_prefill", 20, 11),
        ("shortest", 6, 4),
    ],
};

const LONG: Hybrid = Hybrid {
    methods: &[("kv_forward", 500, 1), ("prefill_forward", 500, 8)],
    has_full: false,
    ..LADDER
};

const FULL: Hybrid = Hybrid {
    window: None,
    has_fixed: false,
    ..LADDER
};

/// Does random things to a decoder, and holds every logit against a fresh run's.
struct Exercise<'a> {
    model: Hybrid,
    decoder: Decoder,
    controls: &'a Controls,
    random: ChaCha8Rng,
    /// Earlier texts with their owners, and earlier saved states.
    texts: Vec<(&'static str, Vec<u32>)>,
    saved: Vec<(Vec<u32>, Vec<u8>)>,
}

impl Exercise<'_> {
    fn new_tokens(&mut self, most: usize) -> Vec<u32> {
        let room = self.model.context() - self.decoder.tokens().len();
        let count = self.random.random_range(1..=most).min(room);
        (0..count)
            .map(|_| self.random.random_range(0..VOCAB as u32))
            .collect()
    }

    fn feed(&mut self, new: &[u32]) {
        let all = [self.decoder.tokens(), new].concat();
        assert_eq!(
            self.decoder.feed(new).unwrap().to_vec(),
            self.model.expected(&all)
        );
        assert_eq!(self.decoder.tokens(), all);
    }

    fn draft(&mut self, most: usize) {
        let draft = self.new_tokens(most);
        let accepted = self.random.random_range(1..=draft.len());
        let held = self.decoder.tokens().len();
        let all = [self.decoder.tokens(), &draft].concat();
        let kept = self.decoder.feed_draft(&draft, |index, logits| {
            assert_eq!(logits.to_vec(), self.model.expected(&all[..=held + index]));
            index + 1 < accepted
        });
        assert_eq!(kept.unwrap(), accepted);
        assert_eq!(self.decoder.tokens(), &all[..held + accepted]);
    }

    fn rewind(&mut self) {
        let before = self.decoder.tokens().to_vec();
        let distance = *[1, 5, 30, 90].choose(&mut self.random).unwrap();
        let len = before
            .len()
            .saturating_sub(self.random.random_range(1..=distance));
        let kept = self.decoder.rewind(len);
        assert!(kept == len || kept < len && (self.model.has_fixed || self.model.window.is_some()));
        assert_eq!(self.decoder.tokens(), &before[..kept]);
    }

    /// Feeds tokens with a call that fails or cancels, and then feeds the rest.
    fn interrupt(&mut self) {
        let new = self.new_tokens(40);
        let all = [self.decoder.tokens(), &new].concat();
        let call = self.controls.calls.load(Relaxed) + self.random.random_range(1..4);
        let trap = match self.random.random() {
            true => &self.controls.failing_call,
            false => &self.controls.cancelling_call,
        };
        trap.store(call, Relaxed);
        let outcome = self.decoder.feed_unless(&new, &self.controls.cancel);
        let is_done = matches!(outcome, Ok(Some(_)));
        trap.store(0, Relaxed);
        self.controls.cancel.clear();
        assert!(all.starts_with(self.decoder.tokens()));
        if !is_done && self.random.random() {
            self.feed(&all[self.decoder.tokens().len()..]);
        }
    }

    fn save(&mut self) {
        let tokens = self.decoder.saved_tokens().to_vec();
        let mut bytes = Vec::new();
        self.decoder.write_cache(&mut bytes).unwrap();
        if !tokens.is_empty() {
            let (mut fresh, _) = self.model.load();
            fresh.feed(&tokens).unwrap();
            let mut fresh_bytes = Vec::new();
            fresh.write_cache(&mut fresh_bytes).unwrap();
            assert_eq!(bytes, fresh_bytes);
        }
        self.saved.push((tokens, bytes));
    }

    fn load(&mut self) {
        if let Some((tokens, bytes)) = self.saved.choose(&mut self.random) {
            let mut rest = &bytes[..];
            self.decoder.read_cache(tokens, &mut rest).unwrap();
            assert_eq!((self.decoder.tokens(), rest), (&tokens[..], &[][..]));
        }
    }

    /// Goes on from a beginning of an earlier text, as its owner.
    fn resume(&mut self) {
        let (owner, mut text) = self.texts.choose(&mut self.random).unwrap().clone();
        let cut = *[0, 0, 3, 40].choose(&mut self.random).unwrap();
        text.truncate(text.len().saturating_sub(cut));
        text.extend((0..self.random.random_range(1..25)).map(|it| it % VOCAB as u32));
        text.truncate(self.model.context());
        let kept = self.decoder.resume(owner, &text);
        assert_eq!(self.decoder.tokens(), &text[..kept]);
        self.feed(&text[kept..]);
        self.texts.push((owner, text));
    }

    fn step(&mut self) {
        let is_full = self.decoder.tokens().len() == self.model.context();
        match self
            .random
            .random_range(if is_full { 7..14 } else { 0..14 })
        {
            choice @ 0..=2 => {
                let new = self.new_tokens([1, 1, 60][choice]);
                self.feed(&new);
            }
            3 | 4 => self.draft(4),
            5 => self.draft(25),
            6 => self.interrupt(),
            7 | 8 => self.rewind(),
            9 => self.save(),
            10 => self.load(),
            11 | 12 => self.resume(),
            _ => {
                self.decoder.checkpoint();
                self.decoder.set_decode_only(self.random.random_bool(0.2));
            }
        }
    }
}

fn exercise(model: Hybrid, seed: u64) {
    let (mut decoder, controls) = model.load();
    assert_eq!(decoder.context_len(), model.context());
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let [checkpoints, prefixes] =
        [[0, 110, 1 << 20], [0, 2000, 1 << 20]].map(|it| it[random.random_range(0..3)]);
    decoder.set_checkpoint_budget(checkpoints);
    decoder.set_prefix_budget(prefixes);
    let mut exercise = Exercise {
        model,
        decoder,
        controls: &controls,
        random,
        texts: vec![("a", vec![1]), ("a", vec![2]), ("b", vec![1])],
        saved: Vec::new(),
    };
    for _ in 0..40 {
        exercise.step();
        assert!(exercise.decoder.checkpoint_bytes() <= checkpoints);
        assert!(exercise.decoder.prefix_bytes() <= prefixes);
    }
}

#[test]
fn any_sequence_of_operations_gives_the_logits_of_a_fresh_run() {
    let short_rope = Some(ShortRope {
        tokens: 30,
        offset: 100,
    });
    let models = [
        LADDER,
        FULL,
        Hybrid {
            short_rope,
            ..LADDER
        },
        Hybrid { short_rope, ..FULL },
        Hybrid {
            window: None,
            ..LADDER
        },
        Hybrid {
            has_fixed: false,
            ..LADDER
        },
        Hybrid {
            has_fixed: false,
            window: Some(40),
            ..LADDER
        },
        Hybrid {
            window: Some(2),
            ..LADDER
        },
        Hybrid {
            window: Some(200),
            ..LADDER
        },
        Hybrid {
            has_full: false,
            has_fixed: false,
            ..LADDER
        },
        Hybrid {
            has_full: false,
            window: None,
            ..LADDER
        },
        Hybrid {
            methods: &[("prefill_forward", 50, 11)],
            ..LADDER
        },
        Hybrid {
            methods: &[("kv_forward", 50, 1)],
            ..LADDER
        },
    ];
    for (model, index) in models.into_iter().zip(0..) {
        for seed in (0..6).map(|it| 100 * index + it) {
            println!("seed {seed}: {model:?}");
            exercise(model, seed);
        }
    }
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len)
        .map(|_| random.random_range(0..VOCAB as u32))
        .collect()
}

/// Answers as a server would, and returns the cached tokens.
fn ask(decoder: &mut Decoder, owner: &str, prompt: &[u32]) -> usize {
    let kept = decoder.resume(owner, prompt);
    decoder.feed(&prompt[kept..]).unwrap();
    kept
}

#[test]
fn a_rewind_goes_back_to_a_near_checkpoint_and_says_so() {
    let (mut decoder, _) = LONG.load();
    decoder.feed(&text(0, 205)).unwrap();
    decoder.checkpoint();
    for token in text(1, 200) {
        decoder.feed(&[token]).unwrap();
    }
    assert!((370..400).contains(&decoder.rewind(400)));
    assert_eq!(decoder.rewind(206), 205);
    // The end of a prompt has a checkpoint just before it.
    assert!((205 - 24..200).contains(&decoder.rewind(200)));
}

#[test]
fn a_rejected_draft_costs_no_further_call() {
    let (mut decoder, controls) = LONG.load();
    decoder.feed(&text(0, 8)).unwrap();
    for _ in 0..20 {
        decoder
            .feed_draft(&[1, 2, 3], |index, _| index == 0)
            .unwrap();
        decoder.feed(&[0]).unwrap();
    }
    assert_eq!(controls.calls.load(Relaxed), 1 + 2 * 20);
}

#[test]
fn a_conversation_keeps_its_cache_through_side_requests() {
    let full = Hybrid {
        methods: LONG.methods,
        ..FULL
    };
    for model in [full, LONG] {
        let (mut decoder, _) = model.load();
        let mut conversation = text(0, 300);
        ask(&mut decoder, "", &conversation);
        for turn in 1..4 {
            for side in [&conversation[..10], &conversation[..250]] {
                ask(&mut decoder, "", &[side, &text(turn, 20)].concat());
            }
            // The template lays out the end of the last prompt anew.
            conversation.truncate(conversation.len() - 3);
            conversation.extend(text(10 + turn, 10));
            let cached = ask(&mut decoder, "", &conversation);
            assert!(cached * 10 >= conversation.len() * 9, "{cached}, {model:?}");
        }
    }
}

#[test]
fn side_requests_do_not_push_a_conversation_out_of_a_small_budget() {
    let (mut decoder, _) = FULL.load();
    decoder.set_prefix_budget(1000);
    let conversation = text(0, 70);
    ask(&mut decoder, "", &conversation[..50]);
    ask(&mut decoder, "", &conversation[..60]);
    for side in 1..5 {
        ask(&mut decoder, "", &text(side, 60));
    }
    assert_eq!(ask(&mut decoder, "", &conversation), 60);
}

#[test]
fn one_owner_takes_the_same_calls_whatever_another_has_sent() {
    let secret = text(0, 60);
    let outcomes = [&secret, &text(1, 60)].map(|other| {
        let (mut decoder, controls) = FULL.load();
        ask(&mut decoder, "a", other);
        let cached = ask(&mut decoder, "b", &secret);
        let calls = controls.calls.load(Relaxed);
        assert_eq!(ask(&mut decoder, "c", &secret), 0);
        assert_eq!(ask(&mut decoder, "a", other), 59);
        (cached, calls)
    });
    assert_eq!(outcomes, [(0, 6 + 6); 2]);
}

#[test]
fn state_that_cannot_be_driven_is_refused() {
    type Change = fn(&mut MethodRoles);
    let changes: [(Change, &str); 4] = [
        (|it| it.inputs[2] = Role::Positions, "marks the padding"),
        (
            |it| it.outputs[1] = Role::State { layer: 9, index: 0 },
            "no state that fits",
        ),
        (
            |it| it.inputs[6] = Role::Mask { window: Some(8) },
            "cannot serve",
        ),
        (|it| it.outputs[1] = Role::Data, "does not know"),
    ];
    for (change, cause) in changes {
        let error = LADDER.load_with(change).err().unwrap();
        assert!(matches!(error, Error::Contract { .. }), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
}
