//! The embedder, on a toy whose results can be counted. `tests/` has exported models.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use ptero_runner_llama::{
    DenseActivation, EmbedOptions, EmbedRequest, Embedder, Embeddings, EncoderBatch, EncoderConfig,
    EncoderHead, EncoderInput, EncoderStep, EncoderTask, Error, ErrorKind, LoadOptions, Manifest,
    Model, Pooling, Profiler, Role,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::toy::{END, START, Toy};
use crate::support::toy_encoder::{MAX_TOKENS, POSITIONS, SIZE, ToyEncoder};

fn load(toy: ToyEncoder, options: &LoadOptions) -> Result<Embedder, Error> {
    Embedder::load(toy.write(tempfile::tempdir().unwrap().path()), options)
}

fn open(toy: ToyEncoder) -> Embedder {
    load(toy, &LoadOptions::default()).unwrap()
}

fn ask(embedder: &mut Embedder, request: Value) -> Result<Embeddings, Error> {
    let request = EmbedRequest::from_json(serde_json::from_value(request).unwrap())?;
    request.run(embedder, |_| ControlFlow::Continue(()))
}

/// What the toy makes of a text by itself.
fn counted(text: &str) -> Vec<f32> {
    let mut sums = vec![0.0; SIZE];
    for letter in text.bytes().filter(u8::is_ascii_lowercase) {
        sums[usize::from(letter - b'a')] += 1.0;
    }
    sums[POSITIONS] = (0..text.len() + 2).sum::<usize>() as f32;
    sums
}

#[test]
fn neither_padding_nor_other_texts_change_an_embedding() {
    let mut embedder = open(ToyEncoder::embedder());
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for count in [0, 1, 2, 7, 60] {
        let text = |_| {
            let len = random.random_range(0..=MAX_TOKENS - 2) >> random.random_range(0..3);
            String::from_iter((0..len).map(|_| random.random_range('a'..='z')))
        };
        let texts = Vec::from_iter((0..count).map(text));
        let found = embedder.embed(&texts, &EmbedOptions::default()).unwrap();
        assert_eq!(
            found.embeddings,
            Vec::from_iter(texts.iter().map(|it| counted(it)))
        );
        assert_eq!(
            found.reading.prompt_tokens,
            texts.concat().len() + 2 * count
        );
        assert_eq!(found.reading.truncated, vec![0; count]);
    }
}

#[test]
fn a_call_takes_the_shortest_method_that_holds_its_texts() {
    let profiler = Profiler::new();
    let mut options = LoadOptions::default();
    options.profiler = Some(profiler.clone());
    let mut embedder = load(ToyEncoder::embedder(), &options).unwrap();
    for (lengths, method) in [
        (&[6][..], "encode_8"),
        (&[7], "encode_24"),
        (&[2, 2], "encode_8"),
        (&[30, 10, 18], "encode_64"),
    ] {
        profiler.take_events();
        let texts = Vec::from_iter(lengths.iter().map(|&len| "a".repeat(len)));
        embedder.embed(&texts, &EmbedOptions::default()).unwrap();
        let events = profiler.take_events();
        assert!(!events.is_empty() && events.iter().all(|it| &*it.method == method));
    }
}

#[test]
fn packing_places_each_text_once_and_overfills_no_call() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    for count in 0..60 {
        let lengths = Vec::from_iter((0..count).map(|_| random.random_range(1..50)));
        let calls = EncoderBatch::pack(&lengths, 40);
        let tokens = |call: &Vec<usize>| call.iter().map(|&it| lengths[it]).sum::<usize>();
        assert!(
            calls
                .iter()
                .all(|call| call.len() == 1 || tokens(call) <= 40)
        );
        assert!(calls.iter().filter(|call| tokens(call) <= 20).count() <= 1);
        let mut placed = calls.concat();
        placed.sort();
        assert_eq!(placed, Vec::from_iter(0..count));
    }
}

#[test]
fn a_mask_keeps_to_its_text_its_direction_and_its_window() {
    let texts = [3, 1].map(|len| EncoderInput::from_ids(vec![0; len]));
    let draw = |causal, window| {
        let batch = EncoderBatch {
            texts: &texts.each_ref(),
            len: 5,
            causal,
        };
        let rows = batch.mask(window, '#', '.');
        Vec::from_iter(rows.chunks(5).map(String::from_iter)).join(" ")
    };
    assert_eq!(draw(false, None), "###.. ###.. ###.. ...#. ....#");
    assert_eq!(draw(true, None), "#.... ##... ###.. ...#. ....#");
    assert_eq!(draw(false, Some(2)), "##... ###.. .##.. ...#. ....#");
    assert_eq!(draw(true, Some(2)), "#.... ##... .##.. ...#. ....#");
}

#[test]
fn the_head_pools_in_each_way_and_applies_its_steps() {
    use Pooling::*;
    let ways = vec![Cls, Max, Mean, MeanSqrtLen, WeightedMean, LastToken];
    let config = EncoderConfig::new(EncoderTask::Embed, 8, 1, ways);
    let head = EncoderHead::new(&config, |_| Vec::new()).unwrap();
    assert_eq!(
        head.apply(&[8.0, 1.0, 4.0, 2.0], 0),
        [8.0, 8.0, 3.75, 7.5, 3.0, 2.0]
    );
    assert_eq!(head.apply(&[9.0, 1.0, 6.0], 1)[1..3], [6.0, 3.5]);

    let mut config = EncoderConfig::new(EncoderTask::Embed, 8, 2, vec![Mean]);
    let dense = EncoderStep::Dense {
        inputs: 2,
        outputs: 3,
        bias: true,
        activation: DenseActivation::Relu,
    };
    config.steps = vec![dense, EncoderStep::Normalize];
    let weights = vec![1.0, 0.0, 0.0, 1.0, -1.0, -1.0, 2.0, 2.0, 1.0];
    let head = EncoderHead::new(&config, |_| weights.clone()).unwrap();
    assert_eq!(head.apply(&[1.0, 2.0], 0), [0.6, 0.8, 0.0]);
}

#[test]
fn a_long_text_is_refused_or_cut_and_the_answer_says_so() {
    let mut embedder = open(ToyEncoder::embedder());
    let long = "a".repeat(MAX_TOKENS - 2) + "bbb";
    let error = ask(&mut embedder, json!({"input": ["ok", long]})).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Context);
    assert_contains(
        &error.to_string(),
        &["index 1", "51 tokens", "takes 48", "`truncate`"],
    );

    let ids = [vec![START], vec![97; MAX_TOKENS + 1], vec![END]].concat();
    let cut = ask(
        &mut embedder,
        json!({"input": ["ok", long, ids], "truncate": true}),
    )
    .unwrap();
    let kept = counted(&long[..MAX_TOKENS - 2]);
    assert_eq!(cut.embeddings[1..], [kept.clone(), kept]);
    assert_eq!(cut.reading.truncated, [0, 3, 3]);
    assert_contains(&cut.reading.notes.concat(), &["2 of 3 texts were cut"]);
}

#[test]
fn prompts_dimensions_and_normalization_are_honoured_or_refused() {
    let mut embedder = open(ToyEncoder::embedder().with(|config| {
        config.default_prompt_name = Some("query".into());
    }));
    let mut embed = |request| ask(&mut embedder, request).map(|it| it.embeddings.concat());
    assert_eq!(embed(json!({"input": "ab"})).unwrap(), counted("q: ab"));
    assert_eq!(
        embed(json!({"input": "ab", "prompt": ""})).unwrap(),
        counted("ab")
    );
    assert_eq!(
        embed(json!({"input": "<|end|>", "prompt": "z"})).unwrap(),
        counted("z<|end|>")
    );
    assert_eq!(
        embed(json!({"input": [START, 97, END]})).unwrap(),
        counted("a")
    );
    let request = json!({"input": "aaabbbbc", "dimensions": 2, "normalize": true});
    assert_eq!(embed(request).unwrap(), [0.6, 0.8]);
    for (request, words) in [
        (
            json!({"input": "a", "prompt_name": "passage"}),
            "one of query",
        ),
        (
            json!({"input": "a", "prompt_name": "query", "prompt": ""}),
            "combined",
        ),
        (
            json!({"input": [1], "prompt_name": "query"}),
            "take no prompt",
        ),
        (json!({"input": [258]}), "vocabulary"),
        (json!({"input": [[]]}), "no tokens"),
        (json!({"input": [-1]}), "`input`"),
        (json!({}), "`input`"),
        (json!({"input": "a", "dimensions": 29}), "28 numbers"),
        (json!({"input": "a", "dimensions": 0}), "`dimensions`"),
        (json!({"input": "a", "temperature": 0}), "`temperature`"),
    ] {
        let error = embed(request).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Option, "{error}");
        assert_contains(&error.to_string(), &[words]);
    }

    let normalizing = ToyEncoder::embedder().with(|it| it.steps.push(EncoderStep::Normalize));
    let mut options = EmbedOptions::default();
    options.dimensions = NonZeroUsize::new(2);
    options.normalize = Some(false);
    let found = open(normalizing).embed(&["ac"], &options).unwrap();
    assert_eq!(found.embeddings, [[1.0, 0.0]]);
    assert_contains(
        &found.reading.notes.concat(),
        &["`normalize` has no effect"],
    );
}

#[test]
fn a_reranker_scores_pairs_and_puts_the_best_first() {
    let mut reranker = open(ToyEncoder::reranker());
    let ranking = reranker.rerank("xyz", &["b", "aab", "c", "a"], &EmbedOptions::default());
    let results = ranking.unwrap().results;
    let results = Vec::from_iter(results.iter().map(|it| (it.index, it.score)));
    assert_eq!(results, [(1, 196.0), (3, 98.0), (0, -2.0), (2, -2.0)]);
}

#[test]
fn progress_is_told_and_can_stop_the_work() {
    let mut embedder = open(ToyEncoder::embedder());
    let fields = json!({"input": vec!["a".repeat(38); 3]});
    let request = EmbedRequest::from_json(serde_json::from_value(fields).unwrap()).unwrap();
    let mut told = Vec::new();
    let stopped = request.run(&mut embedder, |progress| {
        told.push((progress.done, progress.total));
        match progress.done {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        }
    });
    assert!(matches!(stopped, Err(Error::Cancelled)));
    assert_eq!(told, [(0, 120), (40, 120)]);
}

#[test]
fn the_wrong_kind_of_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let options = EmbedOptions::default();
    let mut embedder = open(ToyEncoder::embedder());
    let mut reranker = open(ToyEncoder::reranker());
    for (error, words) in [
        (
            Model::open(ToyEncoder::embedder().write(folder.path())).err(),
            "an embedding model",
        ),
        (
            Embedder::open(Toy::default().write(folder.path())).err(),
            "a language model",
        ),
        (
            embedder.rerank("a", &["b"], &options).err(),
            "an embedding model",
        ),
        (reranker.embed(&["a"], &options).err(), "a reranker"),
    ] {
        let error = error.unwrap();
        assert_eq!(error.kind(), ErrorKind::File);
        assert_contains(&error.to_string(), &[&format!("the file holds {words}")]);
    }
}

#[test]
fn a_manifest_that_does_not_fit_its_file_is_refused() {
    let damages: [fn(&mut Manifest); 9] = [
        |it| it.methods.clear(),
        |it| it.methods[0].name = "absent".into(),
        |it| it.methods[0].inputs.swap(0, 3),
        |it| it.methods[0].inputs[1] = Role::Unknown,
        |it| it.encoder.as_mut().unwrap().max_tokens = 65,
        |it| it.encoder.as_mut().unwrap().hidden_size = usize::MAX,
        |it| it.encoder.as_mut().unwrap().pooling.push(Pooling::Max),
        |it| it.encoder.as_mut().unwrap().steps.clear(),
        |it| it.vocab_size = 0,
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let mut toy = ToyEncoder::reranker();
        damage(&mut toy.0);
        assert!(load(toy, &LoadOptions::default()).is_err(), "{index}");
    }
}
