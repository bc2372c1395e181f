//! The built-in text.

use std::collections::HashSet;

use ptero_datasets::Sample;
use ptero_export_llama::text;

#[test]
fn special_tokens_of_any_model_are_found_once() {
    let text = "<|eot_id|>a <| b |> [INST] x[1] <s><|eot_id|><｜User｜> a<b";
    let expected = ["<|eot_id|>", "[INST]", "<s>", "<｜User｜>"];
    assert_eq!(text::special_token_lookalikes(text), expected);
}

#[test]
fn the_verdicts_text_is_not_in_the_calibration_text() {
    let mut calibration = text::builtin_samples();
    let mut held_out = text::held_out_samples();
    held_out.extend(text::held_out_kinds().into_iter().flat_map(|kind| kind.1));
    for script in text::builtin_scripts() {
        calibration.extend(script.calibration);
        held_out.extend(script.held_out);
    }
    let lines = |samples: &[Sample]| -> HashSet<String> {
        let texts: Vec<_> = samples.iter().map(Sample::plain_text).collect();
        texts
            .iter()
            .flat_map(|text| text.lines())
            .filter(|line| line.len() > 30)
            .map(String::from)
            .collect()
    };
    assert!(lines(&calibration).is_disjoint(&lines(&held_out)));
    for samples in [&calibration[..8], &held_out] {
        assert!(samples.iter().any(|it| matches!(it, Sample::Text(_))));
        assert!(samples.iter().any(|it| matches!(it, Sample::Chat(_))));
    }
    let texts = calibration.iter().chain(&held_out).map(Sample::plain_text);
    for text in texts.chain(text::builtin_prompts().into_iter().map(String::from)) {
        assert!(
            !text.trim().is_empty() && text::special_token_lookalikes(&text).is_empty(),
            "{text}"
        );
    }
}
