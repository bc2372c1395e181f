//! WordPiece and Unigram, and the inputs of encoders.

use std::path::PathBuf;

use ptero_tokenizer::SpecialTokens::{AsText, Recognize};
use ptero_tokenizer::Tokenizer;
use rand::Rng;
use serde_json::json;

use crate::fixtures::{load, unigram_json, wordpiece_json};
use crate::support::{assert_fails, oracle, rng, text};

const SPECIAL_TEXT: &[&str] = &[
    "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<mask>", "<think>",
];
const SENTENCES: &[&str] = &[
    "The ferry doesn't leave before 7:45, so we've time for coffee...",
    "Où est l'hôtel ? Ça coûte 12,50 € — très cher !",
    "Die Straßenbahnhaltestelle liegt GEGENÜBER.",
    "Tiếng Việt có nhiều dấu thanh.",
    "İstanbul'da ılık bir yağmur yağıyor.",
    "ΟΔΥΣΣΕΥΣ ταξίδεψε στη θάλασσα.",
    "Ёжик нашёл яблоко в лесу.",
    "הַסֵּפֶר עַל הַשֻּׁלְחָן",
    "ذَهَبَ الوَلَدُ إلى المدرسة ﷺ",
    "می‌خواهم کتاب بخوانم؟",
    "मैं कल दिल्ली जाऊँगा। क़िला",
    "আমি বাংলায় কথা বলি",
    "நான் தமிழ் படிக்கிறேன்",
    "วันนี้อากาศดีมาก น้ำ",
    "ខ្ញុំរៀនភាសា ሰላም ነው። გამარჯობა Բարեւ",
    "今天下午三点，我们在图书馆见面。",
    "ｶﾞｯｺｳへ行きます。ＡＢＣ①㍿",
    "내일 아침에 만나요.",
    "ﬁne ½ ™ 🇫🇷 👍🏽 1️⃣",
];

#[derive(serde::Deserialize)]
struct Expected {
    file: PathBuf,
    ids: Vec<Vec<u32>>,
    decoded: Option<Vec<String>>,
    inputs: Vec<(Vec<u32>, Vec<u32>)>,
}

fn check(suite: &str, more_texts: Vec<String>, expected_files: usize) {
    let mut rng = rng(1);
    let corpus: Vec<_> = (0..600).map(|_| text(&mut rng, 20, SENTENCES)).collect();
    let extra = [SENTENCES, SPECIAL_TEXT].concat();
    let mut texts: Vec<_> = (0..600).map(|_| text(&mut rng, 24, &extra)).collect();
    texts.extend(SENTENCES.iter().map(|it| it.to_string()));
    texts.extend([100, 101, 3000].map(|length| "é".repeat(length)));
    texts.extend(more_texts);
    let input = |pair: &[String]| {
        let second = rng.random_bool(0.8).then(|| pair[1].clone());
        (pair[0].clone(), second, rng.random_range(6..80))
    };
    let inputs: Vec<(_, _, usize)> = corpus.chunks(2).map(input).collect();

    let folder = tempfile::tempdir().unwrap();
    let request = json!({
        "suite": suite, "folder": folder.path(), "corpus": corpus, "texts": texts, "inputs": inputs,
    });
    let runs: Vec<Expected> = oracle("encoders.py", &request);
    assert_eq!(runs.len(), expected_files);
    for run in runs {
        let file = run.file.display();
        let tokenizer = Tokenizer::from_file(&run.file).unwrap();
        for (index, text) in texts.iter().enumerate() {
            let ids = tokenizer.encode(text, Recognize).unwrap();
            assert_eq!(ids, run.ids[index], "{file}: {text:?}");
            if let Some(decoded) = &run.decoded {
                assert_eq!(tokenizer.decode(&ids), decoded[index], "{file}: {text:?}");
            }
        }
        for ((first, second, max_len), expected) in inputs.iter().zip(run.inputs) {
            let ours = tokenizer.encode_input(first, second.as_deref(), Some(*max_len));
            let ours = ours.map(|it| (it.ids, it.type_ids)).unwrap();
            assert_eq!(ours, expected, "{file}: {first:?}, {second:?}, {max_len}");
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_supported_option_matches_on_trained_tokenizers() {
    check("trained", Vec::new(), 7);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and the Hugging Face hub"]
fn published_tokenizers_match_on_every_character() {
    let characters = ('\0'..'\u{20100}').chain('\u{2A600}'..'\u{2D000}');
    let characters: Vec<_> = (characters.chain('\u{2F700}'..'\u{2FB00}'))
        .chain('\u{E0000}'..'\u{E0200}')
        .collect();
    let line = |chunk: &[char]| chunk.iter().map(|it| format!("a{it} ")).collect();
    check("published", characters.chunks(32).map(line).collect(), 4);
}

#[test]
fn a_pair_has_type_ids_and_says_how_much_was_cut() {
    let tokenizer = load(&wordpiece_json()).unwrap();
    let ids = |text| tokenizer.encode_input(text, None, None).unwrap().ids;
    assert_eq!(ids("a [UNK] a"), [1, 3, 0, 3, 2]);
    assert_eq!(ids("a [SEP] a"), [1, 3, 0, 0, 0, 3, 2]);
    let whole = tokenizer.encode_input("Ább, x", Some("a"), None).unwrap();
    assert_eq!(whole.ids, [1, 4, 5, 6, 0, 2, 3, 2]);
    assert_eq!(whole.type_ids, [0, 0, 0, 0, 0, 0, 1, 1]);
    assert_eq!(whole.truncated, 0);
    let cut = tokenizer
        .encode_input("Ább, x", Some("a"), Some(6))
        .unwrap();
    assert_eq!((cut.ids, cut.truncated), (vec![1, 4, 5, 2, 3, 2], 2));
    assert_fails(
        tokenizer.encode_input("a", Some("a"), Some(2)),
        "limit of 2",
    );
}

#[test]
fn a_users_text_spells_no_special_token_although_it_is_a_piece() {
    let tokenizer = load(&unigram_json()).unwrap();
    assert_eq!(tokenizer.encode("<s>", Recognize).unwrap(), [1]);
    assert_eq!(tokenizer.encode("<s>", AsText).unwrap(), [2, 0]);
    assert_eq!(
        tokenizer.encode("AB aaa", AsText).unwrap(),
        [2, 3, 0, 2, 3, 4]
    );
}

#[test]
fn a_normalizer_cannot_blow_a_text_up() {
    let mut file = unigram_json();
    let step = json!({"type": "Replace", "pattern": {"Regex": "a"}, "content": "a".repeat(10)});
    file["normalizer"] = json!({"type": "Sequence", "normalizers": vec![step; 16]});
    assert_fails(load(&file).unwrap().encode("a", AsText), "limit of 32");
}
